"""Measure what a step holds in memory: by the allocator on a GPU, and tensor by tensor anywhere else."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from megafp8.engine.step import Engine
from megafp8.kernels.attention.definition import AttentionBackward


@dataclass
class MemoryUse:
    """Bytes of tensors on one rank. The peak's remainder is temporaries."""

    peak_bytes: int = 0
    parameter_bytes: int = 0  # With the FP8 weight cache.
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    activation_bytes: int = 0  # The most that is held after a forward pass.

    @property
    def resident_bytes(self) -> int:
        return self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes


@contextmanager
def measured(engine: Engine, tracker: "Tracker | None" = None) -> Iterator[MemoryUse]:
    """Measure the engine's first step, taken inside the block. The result is complete when the block ends."""
    use = _resident(engine)
    resident, weights = use.resident_bytes, use.parameter_bytes

    on_gpu = engine.runtime.device.type == "cuda"
    watch = _allocator(resident) if on_gpu else _live_tensors(engine, tracker or Tracker())
    with watch as (live_bytes, peak_bytes):

        def after_forward() -> None:
            use.activation_bytes = max(use.activation_bytes, live_bytes() - cache_bytes(engine))

        engine.pipeline.after_forward = after_forward
        try:
            yield use
        finally:
            engine.pipeline.after_forward = lambda: None
        use.parameter_bytes, use.peak_bytes = weights + cache_bytes(engine), resident + peak_bytes()


def cache_bytes(engine: Engine) -> int:
    casts = (parameter.memo.cached for parameter in engine.model.parameters)
    return sum(cast.data.nbytes for cast in casts if cast)


def _resident(engine: Engine) -> MemoryUse:
    use = MemoryUse()
    for bucket in engine.optimizer.buckets:
        use.parameter_bytes += _bytes([bucket.weights, bucket.scales])
        use.gradient_bytes += bucket.grads.nbytes
        own_weights = bucket.held_weights if bucket.storage.fp8_weights else None
        use.optimizer_bytes += _bytes([bucket.extra, own_weights])
        use.optimizer_bytes += sum(_bytes(moment) for moment in bucket.state.values())
    return use


def _bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


Gauges = tuple[Callable[[], int], Callable[[], int]]  # Bytes beyond the resident ones: now, and at the peak.


@contextmanager
def _allocator(resident: int) -> Iterator[Gauges]:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    yield lambda: torch.cuda.memory_allocated() - before, lambda: torch.cuda.max_memory_allocated() - resident


@contextmanager
def _live_tensors(engine: Engine, tracker: "Tracker") -> Iterator[Gauges]:
    """A kernel's private scratch is left out. It is bounded, and differs from one backend to the next."""
    runtime = engine.runtime
    attention, bodies = runtime.attention, dict(vars(runtime.kernels))

    def attend(*args: Any) -> tuple[Tensor, AttentionBackward]:
        out, backward = _unwatched(attention)(*args)
        tracker.add(out)
        held = [*args[:3], out]  # What a GPU's backends hold, whichever this one is.

        def watched_backward(grad: Tensor) -> Sequence[Tensor]:
            gradients = _unwatched(backward)(grad)
            for gradient in gradients:
                tracker.add(gradient)
            held.clear()
            return gradients

        return out, watched_backward

    if runtime.device.type != "meta":  # There the bodies do nothing.
        vars(runtime.kernels).update(vars(runtime.kernels.wrapped(lambda name, body: _unwatched(body))))
    runtime.attention = attend  # type: ignore[assignment]
    try:
        with tracker:
            yield lambda: tracker.live, lambda: tracker.peak
    finally:
        vars(runtime.kernels).update(bodies)
        runtime.attention = attention


def _unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _disable_current_modes():
            return function(*args)

    return call


class Tracker(TorchDispatchMode):
    """Counts each storage that an operation makes, from then until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and importing the compiler takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.compute(func, args, kwargs or {})
        for out in result if isinstance(result, tuple | list) else [result]:
            if is_new(out, func, args):
                self.add(out)
        return result

    def compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._sizes[weakref.ref(storage, self._remove)] = size = storage.nbytes()
        self.live += size
        self.peak = max(self.peak, self.live)

    def _remove(self, storage: "weakref.ref[torch.UntypedStorage]") -> None:
        self.live -= self._sizes.pop(storage)


def is_new(out: object, func: Any, args: Any) -> bool:
    """Whether an operation's result is a tensor with storage of its own."""
    if not (_may_allocate(func) and isinstance(out, Tensor)):
        return False
    storage = out.untyped_storage()
    return not any(isinstance(arg, Tensor) and arg.untyped_storage() is storage for arg in args)


@functools.cache
def _may_allocate(func: Any) -> bool:
    return func.namespace == "aten" and not any(value.alias_info for value in func._schema.returns)
