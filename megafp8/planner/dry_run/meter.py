"""Kernels that compute nothing, and add up how long the real ones would take on a GPU."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megafp8.hardware import Gpu
from megafp8.kernels import Fp8Tensor, Kernels
from megafp8.kernels.arguments import Kernel, tensors_in
from megafp8.kernels.attention.definition import AttentionBackward, DryAttention, Mask
from megafp8.kernels.definitions.grouped import GROUPED
from megafp8.parallel import Traffic
from megafp8.planner.dry_run.waits import Event, Route

# Shares of the nominal rates. Those of GEMMs are 90% of the best that an H100 has been measured to reach.
GEMM_SHARE, FP8_GEMM_SHARE, ATTENTION_SHARE, BANDWIDTH_SHARE = 0.72, 0.64, 0.5, 0.8
GROUPED_SHARE = 0.8  # An assumption: of a GEMM's rate, what the experts' grouped products reach with their ragged runs.
KERNEL_SECONDS = 4e-6  # For the device to start a kernel and to drain it.
LAUNCH_SECONDS = 25e-6  # For Python to issue one. The host runs ahead, so this counts only when it is the slower.

# The arguments that a kernel both reads and writes, by position.
_UPDATED = {"adam": (0, 1, 3, 4), "rope": (0,), "loss_gradient": (0,), "add_stochastically": (1,), "norm_forward": (1,)}
# One call from Python to these queues so many kernels on the device. See csrc/cuda/sorting.cu and routing.cu.
_QUEUED = {"sort_pairs": 4, "sinkhorn": 65}


@dataclass(frozen=True)
class Work:
    """What a rank did over some stretch of a step."""

    flops: int
    moved_bytes: int  # To and from the device's memory.
    device_seconds: float
    launches: int
    sent_bytes: Counter[Route]
    collectives: Counter[Route]

    def __sub__(self, other: "Work") -> "Work":
        return Work(
            self.flops - other.flops,
            self.moved_bytes - other.moved_bytes,
            self.device_seconds - other.device_seconds,
            self.launches - other.launches,
            self.sent_bytes - other.sent_bytes,
            self.collectives - other.collectives,
        )

    @property
    def seconds(self) -> float:
        """Without the traffic, whose speed depends on where the ranks are."""
        return max(self.device_seconds, (self.launches + self.collectives.total()) * LAUNCH_SECONDS)


class Meter:
    """A roofline: each call takes as long as its arithmetic or its memory traffic, whichever is slower.

    It is also the attention backend.
    """

    name = "none"

    def __init__(self, gpu: Gpu, has_fp8_gemm: bool, traffic: Traffic) -> None:
        self.kernels = Kernels(lambda definition: self._kernel(definition.__name__), self.name, has_fp8_gemm)
        self._gpu, self._traffic = gpu, traffic
        self._flops, self._moved_bytes, self._seconds, self._launches = 0, 0, 0.0, 0
        self._counts_pytorch = False
        self.events: list[Event] = []
        traffic.observe = self._transfer

    def reading(self) -> Work:
        sent_bytes, calls = self._traffic.sent_bytes.copy(), self._traffic.calls.copy()
        return Work(self._flops, self._moved_bytes, self._seconds, self._launches, sent_bytes, calls)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float, key: int, training: bool
    ) -> tuple[Tensor, AttentionBackward]:
        out, gradients_of = DryAttention()(q, k, v, mask, dropout, key, training)
        batch, length, heads, size = q.shape
        seen = length if mask.window is None else min(length, mask.window + 1)
        product = batch * heads * size * seen * (2 * length - seen)  # One GEMM over the visible scores.
        rate, moved = self._rate(q.dtype) * ATTENTION_SHARE, 2 * (q.nbytes + k.nbytes)
        self._add(2 * product, rate, moved)

        def backward(grad: Tensor) -> Sequence[Tensor]:
            self._add(5 * product, rate, 2 * moved)  # Four products, and the scores once more.
            return gradients_of(grad)

        return out, backward

    @contextmanager
    def counting_pytorch(self) -> Iterator[None]:
        """Within this block, each of PyTorch's operations counts as a kernel. Blocks may nest."""
        was_counting, self._counts_pytorch = self._counts_pytorch, True
        try:
            with nullcontext() if was_counting else _Operations(self._add_operation):
                yield
        finally:
            self._counts_pytorch = was_counting

    def _add_operation(self, flops: int, dtype: torch.dtype, moved_bytes: int) -> None:
        self._add(flops, self._rate(dtype if dtype.itemsize == 2 else torch.float32) * GEMM_SHARE, moved_bytes)

    def _kernel(self, name: str) -> Kernel:
        updated = _UPDATED.get(name, ())

        def stream(*arguments: Any) -> None:
            self._add(0, 1.0, _bytes((arguments, *(arguments[index] for index in updated))))
            self._seconds += (_QUEUED.get(name, 1) - 1) * KERNEL_SECONDS

        def normalise(*arguments: Any) -> None:
            stream(*arguments)
            x, sink = arguments[0], arguments[6]
            if sink.transposed:  # The rows' statistics then take a kernel of their own.
                self._add(0, 1.0, _bytes((x,)))

        def multiply(a: Any, b: Any, out: Tensor, bias: Tensor | None, accumulate: bool, *fast: bool) -> None:
            dtype, operand_bytes = next(tensors_in(a)).dtype, _bytes((a, b))
            if isinstance(a, Fp8Tensor) and a.block_rows and not self._gpu.block_scales:
                dtype, operand_bytes = torch.bfloat16, 2 * (a.data.nbytes + b.data.nbytes)
                for operand in a, b:  # Each is decoded first.
                    self._add(0, 1.0, _bytes(operand) + 2 * operand.data.nbytes)
            rate = self._rate(dtype) * (FP8_GEMM_SHARE if dtype.itemsize == 1 else GEMM_SHARE)
            moved = operand_bytes + _bytes((out, bias)) + accumulate * out.nbytes
            self._add(2 * math.prod(out.shape) * a.shape[1], rate, moved)

        def multiply_groups(a: Any, b: Any, ends: Tensor, out: Tensor, *fast: bool) -> None:
            dtype = next(tensors_in(a)).dtype
            rate = self._rate(dtype) * (FP8_GEMM_SHARE if dtype.itemsize == 1 else GEMM_SHARE) * GROUPED_SHARE
            self._add(2 * math.prod(a.shape) * out.shape[-1], rate, _bytes((a, b, out)))

        if name in GROUPED:
            return multiply_groups
        if name.startswith("gemm"):
            return multiply
        return normalise if name == "norm_forward" else stream

    def _transfer(self, route: Route, sent_bytes: int) -> Callable[[], None]:
        transfer = len(self.events)

        def note(waits: bool) -> None:
            issued = (self._launches + self._traffic.calls.total()) * LAUNCH_SECONDS
            self.events.append(Event(self._seconds, transfer, route, sent_bytes, waits, issued))

        note(waits=False)
        return lambda: note(waits=True)

    def _rate(self, dtype: torch.dtype) -> float:
        gpu = self._gpu
        return 1e12 * {1: gpu.fp8_tflops or gpu.bf16_tflops, 2: gpu.bf16_tflops, 4: gpu.fp32_tflops}[dtype.itemsize]

    def _add(self, flops: int, rate: float, moved_bytes: int) -> None:
        bandwidth = self._gpu.memory_gb_per_second * 1e9 * BANDWIDTH_SHARE
        self._flops += flops
        self._moved_bytes += moved_bytes
        self._seconds += KERNEL_SECONDS + max(flops / rate, moved_bytes / bandwidth)
        self._launches += 1


class _Operations(TorchDispatchMode):
    def __init__(self, add: Callable[[int, torch.dtype, int], None]) -> None:
        super().__init__()
        self._add = add

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and importing the compiler takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result = func(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor) and each.is_meta]
        if tensors and not func.is_view and "empty" not in func.__name__:
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **(kwargs or {}), out_val=result) if count else 0
            self._add(flops, tensors[-1].dtype, sum(tensor.nbytes for tensor in tensors))
        return result


def _bytes(arguments: tuple[Any, ...]) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(arguments))
