"""An operation's arguments as a tree: tensors, plain values, and named tuples of those."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

Arguments = tuple[Any, ...]
Kernel = Callable[..., None]  # An implementation of one operation. It is called like the operation's definition.


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same tree with each tensor changed, in the order of `tensors_in`."""
    if isinstance(value, tuple):
        rebuild = getattr(value, "_make", tuple)  # A named tuple keeps its type.
        return rebuild([map_tensors(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def signature(arguments: Arguments, ignored: int = 0) -> Hashable:
    """Everything about a call but its tensors' contents, and the arguments whose bits are set in `ignored`."""
    return tuple([_described(value) for index, value in enumerate(arguments) if not ignored >> index & 1])


def misalignment(x: Tensor) -> int:
    """Bytes past a multiple of 16. A tensor on `meta` has an address too: its offset in its storage."""
    return x.data_ptr() % 16


def _described(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), value.device, misalignment(value)
    return signature(value) if isinstance(value, tuple) else value
