"""A resume may change the layout, the precision, the FP8 recipe and the moments' types."""

import pytest
import torch

from megafp8.kernels.definitions.state import decode_moment
from megafp8.optim.adamw import MOMENTS
from tests import engines
from tests.checkpoint.models import save
from tests.ranks import run_ranks
from tests.runs import GPT, LLAMA, assert_identical, layout, relative_error, stored_state

pytestmark = pytest.mark.slow

TYPES = "--use-precision-aware-optimizer --exp-avg-dtype {0} --exp-avg-sq-dtype {0}"
SMALL = "--num-layers 1 --global-batch-size 4"
BATCH = "--global-batch-size 12 --hidden-dropout 0.1 --kernels reference"


def live_state(run):
    """From the ranks' buffers, by no code of the checkpoints'."""
    first = engines._whole(run, lambda segment: decode_moment(segment.state["exp_avg"]))
    second = engines._whole(run, lambda segment: decode_moment(segment.state["exp_avg_sq"]))
    moments = zip(MOMENTS, (first, second), strict=True)
    return engines.masters(run) | {f"{kind}/{name}": t for kind, tensors in moments for name, t in tensors.items()}


def legs(jobs):
    """For each job: take some steps, perhaps save, and give the state then, the next loss, and the state after it."""
    results = []
    for flags, steps, folder in jobs:
        run = engines.build(*flags)
        for _ in range(steps):
            engines.step(run)
        if folder:
            save(run, folder)
        results.append((live_state(run), engines.step(run).loss, live_state(run)))
    return results


def on_ranks(count, *jobs):
    return legs(jobs) if count == 1 else run_ranks(count, legs, jobs)[0]


def of_kind(state, kind):
    return {name: tensor for name, tensor in state.items() if name.rpartition("/")[0] == kind}


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (GPT, {1: "", 4: layout(pp=2, cp=2, sharded=True)}),
        (f"{LLAMA} --num-layers 1", {3: f"{layout(sharded=True)} --ddp-bucket-size 1000", 4: layout(tp=4, sp=True)}),
    ],
    ids=["gpt", "llama"],
)
def test_another_layout_has_the_same_state_and_takes_the_same_step(model, layouts, corpus, tmp_path):
    flags = model, corpus, BATCH
    ((state, loss, after),) = on_ranks(4, ((*flags, layout(tp=2, sharded=True)), 2, tmp_path))
    assert_identical(stored_state(tmp_path), state)
    for ranks, arrangement in layouts.items():
        (ours,) = on_ranks(ranks, ((*flags, arrangement, "--load", tmp_path), 0, None))
        assert_identical(ours[0], state)
        assert ours[1] == pytest.approx(loss, rel=1e-6)
        assert all(relative_error(of_kind(ours[2], kind), of_kind(after, kind)) < 1e-4 for kind in ("", *MOMENTS))


def test_every_type_of_moment_saved_at_dp_2_loads_at_dp_1_bit_for_bit(corpus, tmp_path):
    cases = [(dtype, steps) for dtype in ("fp32", "bf16", "fp8") for steps in (0, 1)]
    jobs = [
        ((LLAMA, corpus, BATCH, SMALL, "--bf16", TYPES.format(dtype)), steps, tmp_path / f"{dtype}{steps}")
        for dtype, steps in cases
    ]
    saved = on_ranks(2, *(((*flags, layout(sharded=True)), steps, folder) for flags, steps, folder in jobs))
    for (flags, _, folder), (state, _, _) in zip(jobs, saved, strict=True):
        assert_identical(live_state(engines.build(*flags, "--load", folder)), state)


# A value moves by at most a step of its new type: 2^-8 in BF16, and some percent in one byte.
CHANGES = [
    ("", "--bf16 --fp8-format hybrid --fp8-recipe delayed", 0),
    ("--bf16 --fp8-format hybrid --fp8-recipe delayed", "--fp16 --loss-scale 128", 0),
    ("--fp16 --loss-scale 128", "--bf16 --fp8-format e4m3 --fp8-recipe blockwise", 0),
    (f"--bf16 {TYPES.format('fp8')}", "", 0),
    ("--bf16 --fp8-format hybrid --fp8-param-gather", f"--bf16 {TYPES.format('bf16')}", 2**-8),
    (f"--bf16 {TYPES.format('bf16')}", f"--bf16 {TYPES.format('fp8')}", 0.05),
    (f"--bf16 {TYPES.format('fp8')}", f"--bf16 {TYPES.format('fp8')}", 0.05),
]


def test_precision_recipe_and_moment_types_change_with_the_layout(corpus, tmp_path):
    flags = LLAMA, corpus, BATCH, SMALL
    saves = [((*flags, layout(sharded=True), old), 2, tmp_path / str(n)) for n, (old, _, _) in enumerate(CHANGES)]
    loads = [
        ((*flags, layout(tp=2), new, "--load", tmp_path / str(n)), 0, None) for n, (_, new, _) in enumerate(CHANGES)
    ]
    results = on_ranks(2, *saves, *loads)
    for (*change, step), theirs, ours in zip(CHANGES, results[: len(saves)], results[len(saves) :], strict=True):
        assert_identical(of_kind(ours[0], ""), of_kind(theirs[0], ""))
        for kind in MOMENTS:
            assert relative_error(of_kind(ours[0], kind), of_kind(theirs[0], kind)) <= step, change
        assert ours[1] == pytest.approx(theirs[1], rel=0.01), change
        assert all(torch.isfinite(tensor).all() for tensor in ours[2].values())
