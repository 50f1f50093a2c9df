"""Measure what a step holds in memory: by the allocator on a GPU, and tensor by tensor anywhere else."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from megafp8.engine.observer import Observer
from megafp8.engine.step import Engine
from megafp8.kernels.arguments import Kernel
from megafp8.kernels.attention.definition import Attention, AttentionBackward, Mask


@dataclass
class MemoryUse:
    """Bytes of tensors on one rank. The peak's remainder is temporaries, and the blocks that are passing through."""

    peak_bytes: int = 0
    parameter_bytes: int = 0  # With the FP8 weight cache.
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    activation_bytes: int = 0  # The most that is held after a forward pass.
    host_bytes: int = 0  # What is offloaded. It is no part of the others.

    @property
    def resident_bytes(self) -> int:
        return self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes


@contextmanager
def measured(engine: Engine, tracker: "Tracker | None" = None) -> Iterator[MemoryUse]:
    """Measure the engine's first step, taken inside the block. The result is complete when the block ends."""
    use = _resident(engine)
    resident, weights = use.resident_bytes, use.parameter_bytes
    gauge: _AllocatorGauge | _TensorGauge
    if engine.runtime.device.type == "cuda":
        gauge = _AllocatorGauge(engine, resident)
    else:
        gauge = _TensorGauge(engine, tracker or Tracker())
    with engine.observed_by(gauge), gauge.counting():
        yield use
    use.activation_bytes = gauge.activation_bytes
    use.parameter_bytes = weights + cache_bytes(engine)
    use.host_bytes = engine.runtime.link.host_bytes
    use.peak_bytes = resident + gauge.peak_bytes()


@contextmanager
def measured_too(engine: Engine, use: MemoryUse | None, tracker: "Tracker | None" = None) -> Iterator[None]:
    """Raise the peak of a measured step, if there is one, to that of its update, which offloading may make higher."""
    if use is None:
        yield
        return
    with measured(engine, tracker) as update:
        yield
    use.peak_bytes = max(use.peak_bytes, update.peak_bytes)


def cache_bytes(engine: Engine) -> int:
    casts = (parameter.memo.cached for parameter in engine.model.parameters)
    return sum(cast.data.nbytes for cast in casts if cast)


def _resident(engine: Engine) -> MemoryUse:
    def on_device(*tensors: Tensor | None) -> int:
        return sum(each.nbytes for each in tensors if each is not None and not engine.runtime.link.holds(each))

    use = MemoryUse()
    for bucket in engine.optimizer.buckets:
        held_weights, *state = bucket.held.updated()
        use.parameter_bytes += on_device(bucket.weights.working, bucket.weights.scales)
        use.gradient_bytes += on_device(bucket.gradients.kept if bucket.gradients else None)
        use.optimizer_bytes += on_device(held_weights if bucket.storage.fp8_weights else None, *state)
    return use


class _Gauge(Observer, ABC):
    """Counts the bytes beyond the resident ones."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.activation_bytes = 0

    @abstractmethod
    def counting(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def live_bytes(self) -> int: ...

    @abstractmethod
    def peak_bytes(self) -> int: ...

    def after_forward(self) -> None:
        self.activation_bytes = max(self.activation_bytes, self.live_bytes() - cache_bytes(self._engine))


class _AllocatorGauge(_Gauge):
    def __init__(self, engine: Engine, resident_bytes: int) -> None:
        super().__init__(engine)
        self._resident_bytes = resident_bytes
        self._before = torch.cuda.memory_allocated()

    @contextmanager
    def counting(self) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats()
        yield

    def live_bytes(self) -> int:
        return torch.cuda.memory_allocated() - self._before

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() - self._resident_bytes


class _TensorGauge(_Gauge):
    """A kernel's private scratch is left out. It is bounded, and differs from one backend to the next."""

    def __init__(self, engine: Engine, tracker: "Tracker") -> None:
        super().__init__(engine)
        self._tracker = tracker

    def counting(self) -> "Tracker":
        return self._tracker

    def live_bytes(self) -> int:
        return self._tracker.live

    def peak_bytes(self) -> int:
        return self._tracker.peak

    def resized(self, storage: torch.UntypedStorage) -> None:
        self._tracker.resized(storage)

    def kernel(self, name: str, kernel: Kernel) -> Kernel:
        return kernel if self._engine.runtime.device.type == "meta" else _unwatched(kernel)  # There it does nothing.

    def attention(self, attention: Attention) -> Attention:
        return _CountedAttention(attention, self._tracker)


class _CountedAttention:
    """Counts what a GPU's backends hold and return, whichever backend it wraps."""

    def __init__(self, attention: Attention, tracker: "Tracker") -> None:
        self.name = attention.name
        self._attention = attention
        self._tracker = tracker

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float, key: int, training: bool
    ) -> tuple[Tensor, AttentionBackward]:
        out, backward = _unwatched(self._attention)(q, k, v, mask, dropout, key, training)
        self._tracker.add(out)
        held = [q, k, v, out]

        def counted_backward(grad: Tensor) -> Sequence[Tensor]:
            gradients = _unwatched(backward)(grad)
            for gradient in gradients:
                self._tracker.add(gradient)
            held.clear()
            return gradients

        return out, counted_backward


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

    def resized(self, storage: torch.UntypedStorage) -> None:
        if (key := weakref.ref(storage)) in self._sizes:
            self.live += storage.nbytes() - self._sizes[key]
            self._sizes[key] = storage.nbytes()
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
