"""What a user's code runs within: its own random numbers, its device, and what it takes to run on `meta`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def surroundings(key: int, device: torch.device, deterministic: bool = False) -> Iterator[None]:
    """Random numbers follow from `key`, and tensors that name no device are made on this one."""
    with ExitStack() as stack:
        stack.enter_context(_seeded(key, device))
        stack.enter_context(device)
        if device.type == "meta":
            stack.enter_context(_autocast_ignored())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        elif deterministic and not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield


@contextmanager
def _seeded(key: int, device: torch.device) -> Iterator[None]:
    """Afterwards PyTorch's own generators are as they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(key)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def _autocast_ignored() -> Iterator[None]:
    """`torch.autocast(x.device.type, ...)` is common in layers, and PyTorch refuses it for `meta`."""
    initialise = torch.autocast.__init__

    def disabled(self: torch.autocast, *arguments: Any, **options: Any) -> None:
        initialise(self, "cpu", enabled=False)

    torch.autocast.__init__ = disabled  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.autocast.__init__ = initialise  # type: ignore[method-assign]
