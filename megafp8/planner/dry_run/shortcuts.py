"""Remember the shapes that operations give on `meta`, where PyTorch works most of them out slowly, in Python."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from megafp8.engine.memory import Tracker, is_new

_results: dict[Hashable, Callable[[], Tensor] | None] = {}  # None for an operation that works in place.


class MetaTracker(Tracker):
    """Each distinct call goes through PyTorch once."""

    def compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        key = func, _described(args), _described(tuple(kwargs.items()))
        if key in _results:
            return make() if (make := _results[key]) else args[0]
        out = func(*args, **kwargs)
        if isinstance(out, Tensor) and out.is_meta:
            if args and out is args[0] and torch.Tag.inplace_view not in func.tags:
                _results[key] = None
            elif is_new(out, func, args):
                shape = out.shape, out.stride()
                _results[key] = functools.partial(torch.empty_strided, *shape, dtype=out.dtype, device=out.device)
        return out


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_described, value)) if isinstance(value, tuple | list) else (type(value), value)
