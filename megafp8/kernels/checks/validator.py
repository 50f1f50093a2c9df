"""Hold every call to its operation's rules, once for each signature, and make strided tensors contiguous.

A call's signature is all that its rules can depend on: types, shapes, strides, alignment and plain values. The rules
are slow, and a run repeats the same few signatures at every step. So the first call with a signature is examined, and
the later ones only look up what to run.
"""

import inspect
from collections.abc import Callable, Hashable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from megafp8.kernels.arguments import Arguments, Kernel, map_tensors, signature, tensors_in

Shape = tuple[int | EllipsisType, ...]  # `...` is any size.
Types = torch.dtype | tuple[torch.dtype, ...]
Learn = Callable[[Hashable, Arguments], Kernel]
Checker = Callable[[dict[Hashable, Kernel], Learn, int], Kernel]  # `python_checker`, or the extension's quicker twin.

CHANGING = ("key", "step")  # Arguments that differ at every step, and that no rule looks at.
MAX_SIGNATURES = 4096  # Of one operation. Generation meets a new length at every token.


class Call:
    """One call under examination. A broken rule is a bug in the caller, so it is a plain ValueError."""

    def __init__(self, operation: str, named: dict[str, Any]) -> None:
        self.operation = operation
        self.names = {id(x): name for name, value in named.items() for x in tensors_in(value)}
        self.copies: dict[int, bool] = {}  # For each tensor that needs a contiguous copy, whether it is written.

    def require(self, holds: object, rule: str) -> None:
        if not holds:
            raise ValueError(f"{self.operation}: {rule}")

    def require_of(self, x: Tensor, holds: object, rule: str) -> None:
        found = f"{x.dtype} {list(x.shape)} with strides {list(x.stride())}"
        self.require(holds, f"`{self.names[id(x)]}` {rule}, but is {found}")

    def strided(self, x: Tensor, types: Types, shape: Shape) -> tuple[int, ...]:
        """A tensor that kernels take with any strides. Returns its shape."""
        self.require(isinstance(x, Tensor), f"a tensor was expected, not {type(x).__name__}")
        types = types if isinstance(types, tuple) else (types,)
        fits = x.dim() == len(shape) and all(want in (..., size) for want, size in zip(shape, x.shape, strict=True))
        type_names = " or ".join(map(str, types))
        self.require_of(x, fits and x.dtype in types, f"must be {type_names} {list(shape)}")
        self.require_of(x, x.dim() == 1 or x.shape[1] < 2**31, "must have under 2^31 columns")
        return tuple(x.shape)

    def reads(self, x: Tensor, types: Types, shape: Shape) -> tuple[int, ...]:
        found = self.strided(x, types, shape)
        if x.stride(-1) != 1 and found[-1] > 1:
            self.copies[id(x)] = False
        return found

    def writes(self, x: Tensor, types: Types, shape: Shape) -> tuple[int, ...]:
        found = self.reads(x, types, shape)
        self.require_apart(x)
        if id(x) in self.copies:
            self.copies[id(x)] = True
        return found

    def may_read(self, x: Tensor | None, types: Types, shape: Shape) -> None:
        if x is not None:
            self.reads(x, types, shape)

    def may_write(self, x: Tensor | None, types: Types, shape: Shape) -> None:
        if x is not None:
            self.writes(x, types, shape)

    def require_apart(self, x: Tensor) -> None:
        """No two elements share an address: each axis steps past all that the axes with smaller strides reach."""
        extent = 1
        for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
            self.require_of(x, size <= 1 or stride >= extent or not x.numel(), "must not overlap itself")
            extent += stride * (size - 1)


def python_checker(known: dict[Hashable, Kernel], learn: Learn, ignored: int) -> Kernel:
    """A function that runs what is `known` for a call's signature, or else what `learn` gives for it.

    The arguments whose bits are set in `ignored` are no part of the signature.
    """

    def checked(*arguments: Any) -> None:
        key = signature(arguments, ignored)
        run = known.get(key) or learn(key, arguments)
        run(*arguments)

    return checked


def validated(kernel: Kernel, rule: Kernel, definition: Kernel, device: torch.device, checker: Checker) -> Kernel:
    """`kernel`, refusing any call that breaks `rule` or has a tensor that is not on `device`."""
    names = list(inspect.signature(definition).parameters)
    ignored = sum(1 << index for index, name in enumerate(names) if name in CHANGING)
    known: dict[Hashable, Kernel] = {}

    def examine(arguments: Arguments) -> Kernel:
        arguments = map_tensors(Tensor.detach, arguments)  # So that a tensor passed twice has two identities.
        call = Call(definition.__name__, dict(zip(names, arguments, strict=True)))
        for x in tensors_in(arguments):
            call.require(x.device == device, f"`{call.names[id(x)]}` is on {x.device}, not on {device}")
        rule(call, *arguments)
        if not call.copies:
            return kernel
        return _on_copies(kernel, written=[call.copies.get(id(x)) for x in tensors_in(arguments)])

    def learn(key: Hashable, arguments: Arguments) -> Kernel:
        if len(known) >= MAX_SIGNATURES:
            known.clear()
        known[key] = examine(arguments)
        return known[key]

    return checker(known, learn, ignored)


def _on_copies(kernel: Kernel, written: list[bool | None]) -> Kernel:
    """`written` has an entry for each tensor, which is None unless the kernel needs a copy of it."""

    def run(*arguments: Any) -> None:
        plan = iter(written)
        copies = map_tensors(lambda x: x if next(plan) is None else x.contiguous(), arguments)
        kernel(*copies)
        for x, copy, changed in zip(tensors_in(arguments), tensors_in(copies), written, strict=True):
            if changed:
                x.copy_(copy)

    return run
