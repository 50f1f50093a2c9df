"""A layout changes nothing but rounding. Each starts from the seed alone, and is compared with one process.

`engines.gradients` and `engines.masters` also demand that all replicas of an element hold the same bits.
"""

import functools

import pytest
import torch

from tests import engines
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import GPT, LLAMA, assert_identical, layout, relative_error, rows, train
from tests.strict import strict_transfers

# Five layers, 67 tokens, uneven masks, dropout and clipping. Adam's epsilon is raised to the size of a small gradient:
# at 1e-8 an element whose gradient is only rounding noise takes a full step, in a random direction.
HARD = """--num-layers 5 --global-batch-size 12 --hidden-dropout 0.2 --eod-mask-loss --reset-attention-mask
    --reset-position-ids --clip-grad 0.5 --adam-eps 1e-4 --qk-layernorm"""
MODELS = {"gpt": f"{GPT} {HARD}", "llama": f"{LLAMA} {HARD} --calculate-per-token-loss"}
LAYOUTS = {
    "DP 2": (2, ""),
    "DP 3 sharded": (3, layout(sharded=True)),
    "TP 2": (2, layout(tp=2)),
    "TP 2 SP": (2, layout(tp=2, sp=True)),
    "TP 4 SP, more ranks than K/V heads": (4, layout(tp=4, sp=True)),
    "CP 2": (2, layout(cp=2)),
    "CP 4 sharded": (4, layout(cp=4, sharded=True)),
    "PP 2": (2, layout(pp=2)),
    "PP 2 interleaved": (2, layout(pp=2, virtual=2)),
    "PP 3, bare ends": (
        3,
        f"{layout(pp=3)} --decoder-first-pipeline-num-layers 0 --decoder-last-pipeline-num-layers 0",
    ),
    "PP 3, embedding counted": (3, f"{layout(pp=3)} --account-for-embedding-in-pipeline-split"),
    "PP 2 DP 2 sharded": (4, layout(pp=2, sharded=True)),
    "TP 2 SP CP 2": (4, layout(tp=2, sp=True, cp=2)),
    "TP 2 PP 2 DP 2": (8, layout(tp=2, sp=True, pp=2, virtual=2, sharded=True)),
}
one_process = functools.cache(engines.trajectory)


def strict_trajectories(*runs):
    with strict_transfers() as open_transfers:
        results = [engines.trajectory(*flags) for flags in runs]
    assert not open_transfers
    return results


def assert_same_numbers(ours, theirs):
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-5)
    assert ours.norms == pytest.approx(theirs.norms, rel=1e-5)
    assert_tensors_close(ours.gradients, theirs.gradients)
    assert_tensors_close(ours.weights, theirs.weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_fp32_matches_one_process(name, corpus):
    ranks, flags = LAYOUTS[name]
    results = run_ranks(ranks, strict_trajectories, *((model, corpus, flags) for model in MODELS.values()))
    for index, model in enumerate(MODELS.values()):
        assert_same_numbers(results[0][index], one_process(model, corpus))
        assert all(theirs[index][:2] == results[0][index][:2] for theirs in results), "ranks see different losses"


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "virtual"), [(4, 1), (2, 2)])
def test_a_pipeline_takes_any_number_of_microbatches(ranks, virtual, corpus):
    runs = [(MODELS["gpt"], corpus, f"--global-batch-size {2 * count}") for count in (1, 2, 5)]
    results = run_ranks(ranks, strict_trajectories, *((*run, layout(pp=ranks, virtual=virtual)) for run in runs))
    for run, result in zip(runs, results[0], strict=True):
        assert_same_numbers(result, one_process(*run))


PRECISIONS = {
    "--bf16": 2**-9,
    "--bf16 --grad-reduce-in-bf16": 2**-9,
    "--bf16 --grad-reduce-in-bf16 --grad-reduce-method reduce-scatter": 2**-9,
    "--fp16 --loss-scale 1024": 2**-12,
    "--bf16 --fp8-format hybrid": 2**-4,
    "--bf16 --fp8-format hybrid --fp8-recipe delayed --recompute-granularity full": 2**-4,
    "--bf16 --fp8-format e4m3 --fp8-recipe blockwise --recompute-granularity selective": 2**-4,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TP 2", "CP 2", "TP 2 PP 2 DP 2"])
def test_narrow_types_are_as_close_to_fp32_as_in_one_process(name, corpus):
    """Two roundings of a gradient differ about as much as each does from the truth, so each is held to the truth.

    A layout adds a rounding to each sum over ranks. A quarter more error allows that, and no wrong scale or sum.
    """
    (ranks, flags), model = LAYOUTS[name], f"{MODELS['llama']} --num-layers 4"
    truth = one_process(model, corpus)
    results = run_ranks(ranks, strict_trajectories, *((model, corpus, flags, precision) for precision in PRECISIONS))
    for (precision, rounding), result in zip(PRECISIONS.items(), results[0], strict=True):
        alone = one_process(model, corpus, precision)
        assert relative_error(result.gradients, truth.gradients) < 1.25 * relative_error(
            alone.gradients, truth.gradients
        )
        assert result.losses == pytest.approx(truth.losses, rel=rounding / 4)
        assert result.norms == pytest.approx(truth.norms, rel=4 * rounding)


@pytest.mark.slow
def test_a_pipeline_changes_no_bit_of_an_fp8_gradient(corpus):
    """With uneven stages, so that a scale collective between stages would hang."""
    runs = [(MODELS["llama"], corpus, precision) for precision in PRECISIONS if "fp8" in precision]
    results = run_ranks(2, strict_trajectories, *((*run, layout(pp=2, virtual=2)) for run in runs))
    for run, result in zip(runs, results[0], strict=True):
        assert_identical(result.gradients, one_process(*run).gradients)


def initial_weights(*flags):
    return engines.masters(engines.build(*flags))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TP 2", "PP 2 interleaved", "DP 3 sharded"])
def test_initial_weights_do_not_depend_on_the_layout(name):
    model = f"{MODELS['gpt']} --mock-data --vocab-size 301 --ffn-hidden-size 2200"  # Several tiles each way.
    assert_identical(run_ranks(LAYOUTS[name][0], initial_weights, model, LAYOUTS[name][1])[0], initial_weights(model))


def disturbed_trajectory(*flags):
    if torch.distributed.get_rank() == 0:
        torch.rand(1)
    return engines.trajectory(*flags)


@pytest.mark.slow
@pytest.mark.parametrize("sp", [False, True])
def test_dropout_ignores_the_global_generator_and_repeats_in_recomputation(sp, corpus):
    flags = GPT, corpus, layout(tp=2, sp=sp), "--hidden-dropout 0.5 --attention-dropout 0.5"
    plain = run_ranks(2, engines.trajectory, *flags)[0]
    disturbed = run_ranks(2, disturbed_trajectory, *flags, "--recompute-granularity full")[0]
    assert_identical(disturbed.weights, plain.weights)


@pytest.mark.parametrize("flags", ["", layout(pp=2, virtual=2), layout(cp=2), layout(tp=2, sp=True)])
def test_evaluation_matches_one_process_when_ranks_run_out_of_samples_unevenly(flags, corpus, tmp_path):
    sizes = "--split 98,1,1 --seq-length 18 --global-batch-size 4"
    run = MODELS["gpt"], corpus, sizes, "--full-validation --eval-iters 2 --skip-train"
    assert engines.build(*run).streams.valid.pass_length == 5
    train(*run, "--metrics-file", tmp_path / "one")
    train(*run, flags, "--metrics-file", tmp_path / "two", ranks=2)
    for kind in ("valid", "test"):
        (one,), (two,) = rows(tmp_path / "one", kind), rows(tmp_path / "two", kind)
        assert two["lm_loss"] == pytest.approx(one["lm_loss"], rel=1e-6)
