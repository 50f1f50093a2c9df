"""Make one model's routers repeat another's choices, so that an audit compares two roundings of the same function.

Left to themselves, they would part on the few tokens whose best experts are nearly level. Neither choice is wrong, but
each moves a whole token from one expert's gradient to another's, which would drown the errors of rounding.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from megafp8.model.experts.layer import ExpertLayer
from megafp8.model.experts.router import Choice, Router
from megafp8.model.gpt import GPT


@contextmanager
def noted_choices(model: GPT) -> Iterator[dict[str, Choice]]:
    """By router, those of its first pass within the block. In a step, that is its first microbatch's."""
    choices: dict[str, Choice] = {}
    for router in (routers := _routers(model)):
        router.on_choice = partial(choices.setdefault, router.name)
    try:
        yield choices
    finally:
        for router in routers:
            router.on_choice = None


@contextmanager
def given_choices(model: GPT, choices: Mapping[str, Choice]) -> Iterator[None]:
    for router in (routers := _routers(model)):
        router.given = choices[router.name]
    try:
        yield
    finally:
        for router in routers:
            router.given = None


def _routers(model: GPT) -> list[Router]:
    blocks = (block for stage in model.stages for span in stage.spans for block in span.blocks)
    return [layer.router for block in blocks for layer in block.layers if isinstance(layer, ExpertLayer)]
