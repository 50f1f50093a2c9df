"""Steps with experts on `meta` tensors: what they read, launch and send."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from megafp8.kernels.definitions.grouped import GROUPED
from megafp8.parallel.group import UNEVEN
from tests.engine.test_on_meta import RECIPES, engine_on_meta, reads_in_two_steps_and_an_evaluation
from tests.model.experts.mixtures import BIASED, GATED, experts
from tests.runs import EVERYTHING, layout

E4M3 = "--bf16 --fp8-format e4m3"


class Counter(TorchDispatchMode):
    """Of PyTorch's operations, but for views, which launch nothing."""

    calls = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += not func.is_view
        return func(*args, **(kwargs or {}))


def as_on_hopper(flags, world_size=1):
    engine = engine_on_meta(f"{flags} --num-layers 1 --moe-ffn-hidden-size 32", world_size, rank=world_size - 1)
    engine.runtime.kernels.sources = dict.fromkeys(GROUPED, "a card")
    return engine


def launches(flags, world_size):
    engine, kernels = as_on_hopper(flags, world_size), []
    table = engine.runtime.kernels
    vars(table).update(vars(table.wrapped(lambda name, kernel: lambda *arguments: kernels.append(name))))
    with Counter() as counter:
        assert reads_in_two_steps_and_an_evaluation(engine, microbatches=1) == 3
    return kernels, counter.calls


@pytest.mark.parametrize(
    ("flags", "world_size"), [(f"{GATED} --bf16", 1), (f"{BIASED} {E4M3}", 1), (f"{GATED} {E4M3} {experts(2, 2)}", 4)]
)
def test_launches_do_not_grow_with_the_experts(flags, world_size):
    few, many = (launches(f"{flags} --global-batch-size 8 --num-experts {count}", world_size) for count in (4, 64))
    assert few == many and "sort_pairs" in few[0]


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_every_tensor_stays_on_the_device_in_any_layout(recipe):
    flags = f"{GATED} {RECIPES[recipe]} {experts(2, 2)} {layout(tp=2, sp=True)} {EVERYTHING}"
    assert reads_in_two_steps_and_an_evaluation(as_on_hopper(flags, 4), microbatches=1) == 3


@pytest.mark.parametrize(
    ("precision", "out_bytes"), [("--bf16", 2), (E4M3, 1), (f"{E4M3} --fp8-recipe blockwise", 2)], ids=str
)
def test_rows_go_out_in_fp8_if_they_have_one_scale(precision, out_bytes):
    """In training, tokens go out twice and gradients once, and outputs and gradients come back in 16 bits."""
    engine = as_on_hopper(f"{GATED} {precision} {experts(2)}", 2)
    reads_in_two_steps_and_an_evaluation(engine, microbatches=1)
    leaving = 32 * 2 * 32 // 2  # Tokens, choices and width. Half of the rows stay.
    training, evaluation = 3 * out_bytes + 2 * 2, out_bytes + 2
    assert engine.grid.world.traffic.sent_bytes["experts", UNEVEN] == leaving * (2 * training + evaluation)
