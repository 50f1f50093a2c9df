"""A mixture of experts resumes exactly, and at any other layout with the same state."""

import json
import sys

import pytest
import torch

from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.kernels.definitions.state import decode_moment
from megafp8.optim.adamw import MOMENTS
from tests import engines
from tests.checkpoint.models import command, save
from tests.checkpoint.test_resharding import TYPES, of_kind
from tests.model.experts.mixtures import BIASED, SHARED
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, LLAMA, assert_identical, layout, relative_error, stored_state, train
from tests.training.faults import nan_gradient, resumable, steps, train_with

SMALL = "--num-layers 1 --global-batch-size 8"
WITH_BIAS = f"{SHARED} {SMALL} --moe-router-score-function sigmoid --moe-router-enable-expert-bias"
FP8_MOMENTS = f"--bf16 {TYPES.format('fp8')}"


def live_state(run):
    """From the ranks' buffers, by no code of the checkpoints'."""
    state = engines.masters(run)
    for slot in MOMENTS:
        moments = engines._whole(run, lambda segment, slot=slot: decode_moment(segment.state[slot]), trained=True)
        state |= {f"{slot}/{name}": tensor for name, tensor in moments.items()}
    return state


def saved_and_resumed(flags, folder, first, *others):
    """At each layout, the state at the save and a step later. The `first` saves."""
    results = []
    for arrangement in first, *others:
        run = engines.build(*flags, arrangement, *(("--load", folder) if results else ()))
        if not results:
            engines.step(run), engines.step(run)
            save(run, folder)
        before = live_state(run)
        engines.step(run)
        results.append((before, live_state(run)))
    return results


@pytest.mark.slow
def test_another_layout_has_the_same_state_and_takes_the_same_step(corpus, tmp_path):
    flags = BIASED, SMALL, corpus, "--adam-eps 1e-4"
    others = layout(ep=4), f"{layout(tp=2, sp=True, etp=4)} --use-megatron-fsdp", layout(sharded=True)
    (state, after), *resumed = run_ranks(4, saved_and_resumed, flags, tmp_path, layout(ep=2, etp=2), *others)[0]
    assert_identical(stored_state(tmp_path), state)
    assert_identical(live_state(engines.build(*flags, "--load", tmp_path)), state)
    for ours, ours_after in resumed:
        assert_identical(ours, state)
        assert all(relative_error(of_kind(ours_after, kind), of_kind(after, kind)) < 1e-5 for kind in ("", *MOMENTS))


@pytest.mark.slow
def test_fp8_moments_are_copied_where_the_experts_are_cut_alike_and_encoded_anew_elsewhere(corpus, tmp_path, capsys):
    first = layout(ep=2, sharded=True)
    others = first, f"{layout(ep=2)} {EVERYTHING}", layout(ep=4), layout(ep=2, etp=2), layout(etp=2)
    found = run_ranks(4, saved_and_resumed, (WITH_BIAS, corpus, FP8_MOMENTS), tmp_path, first, *others)[0]
    (state, after), same, unsharded, *recut = found
    assert state["layers.0.router.expert_bias"].any()
    assert_identical(stored_state(tmp_path), state)
    assert_identical(same[1], after)
    assert_identical(unsharded[0], state)
    for ours, _ in recut:
        assert_identical(of_kind(ours, ""), of_kind(state, ""))
        assert max(relative_error(ours[name], state[name]) for name in state) < 0.1  # One more rounding to a byte.

    names = open_checkpoint(str(tmp_path)).manifest["tensors"]
    assert {"exp_avg/layers.0.experts.down.weight/ep1-etp0/codes", "exp_avg/layers.0.qkv.weight/tp0/codes"} < set(names)
    capsys.readouterr()
    command("inspect", tmp_path, "--json --verify")
    facts = json.loads(capsys.readouterr().out)
    assert facts["saved_at"] == "TP 1, CP 1, PP 1, DP 4, EP 2, ETP 1" and "--num-experts 4" in facts["flags"]


def test_a_change_of_frozen_experts_keeps_the_others_fp8_moments(corpus, tmp_path):
    flags = SHARED, SMALL, corpus, FP8_MOMENTS
    train(*flags, r"--freeze experts\.3\. --exit-interval 2 --save", tmp_path)
    ours = live_state(engines.build(*flags, r"--freeze experts\.[03]\. --load", tmp_path))
    stored = stored_state(tmp_path)
    assert "exp_avg/layers.0.experts.2.up.weight" in ours
    assert max(relative_error(ours[name], stored[name]) for name in ours) < 0.1


def rolled_back_and_straight(corpus, folder):
    flags = WITH_BIAS, corpus, FP8_MOMENTS, "--fp8-format hybrid --moe-ffn-hidden-size 32 --ffn-hidden-size 32"
    flags += "--moe-shared-expert-intermediate-size 32 --train-iters 11 --lr-decay-style constant", layout(ep=2)
    guarded = "--spike-action rollback --save-interval 2 --async-save"
    train_with({(4, 5, 6): nan_gradient}, *flags, guarded, *resumable(folder / "faulty"))
    train(*flags, "--iterations-to-skip", *range(3, 11), "--save", folder / "straight")


@pytest.mark.slow
def test_a_rollback_to_a_save_in_the_background_leaves_no_trace_of_the_fault(corpus, tmp_path):
    run_ranks(2, rolled_back_and_straight, corpus, tmp_path)
    assert steps(tmp_path / "faulty", "rollback") == [6]
    assert_identical(stored_state(tmp_path / "faulty"), stored_state(tmp_path / "straight"))


def test_a_mean_has_every_expert_and_the_bias(corpus, tmp_path):
    train(WITH_BIAS, corpus, "--bf16 --save-interval 2 --save", tmp_path / "run")
    command("average", tmp_path / "run/iter_0000002", tmp_path / "run/iter_0000004", "--output", tmp_path / "mean")
    first, second = (stored_state(tmp_path / "run", step, moments=False) for step in (2, 4))
    expected = {name: ((first[name].double() + second[name].double()) / 2).float() for name in first}
    assert_identical(stored_state(tmp_path / "mean"), expected)
    assert not torch.equal(first["layers.0.router.expert_bias"], second["layers.0.router.expert_bias"])


def test_a_dense_model_and_a_mixture_are_not_taken_for_each_other(corpus, tmp_path):
    for name, model in ("dense", LLAMA), ("mixture", SHARED):
        save(engines.build(model, corpus), tmp_path / name)
    assert list(open_checkpoint(str(tmp_path / "dense")).manifest["layout"]) == ["tp", "cp", "pp", "dp"]
    for flag in "", "--use-checkpoint-args", "--finetune":
        with pytest.raises(UserError, match="holds a dense model, and the flags ask for --num-experts 4"):
            engines.build(SHARED, corpus, flag, "--load", tmp_path / "dense")
    with pytest.raises(UserError, match="holds a mixture of 4 experts, and the flags describe a dense model"):
        engines.build(LLAMA, corpus, "--load", tmp_path / "mixture")
    assert engines.build(LLAMA, corpus, "--use-checkpoint-args --load", tmp_path / "mixture").config.model.num_experts


def calls_of_a_save_and_a_load(experts, corpus, folder):
    flags = SHARED, SMALL, corpus, FP8_MOMENTS, "--moe-ffn-hidden-size 8 --num-experts", experts
    run, calls = engines.build(*flags), 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        save(run, folder)
        engines.build(*flags, "--load", folder)
    finally:
        sys.setprofile(None)
    return calls


def test_the_work_of_saving_and_loading_is_linear_in_the_tensors(corpus, tmp_path, monkeypatch):
    """Chunks of one expert's matrix, so that there are as many segments as pieces."""
    for module in "contents", "restore":
        monkeypatch.setattr(f"megafp8.checkpoint.{module}.CHUNK", 256)
    monkeypatch.setattr("megafp8.checkpoint.restore.READERS", 1)
    few, more, most = (calls_of_a_save_and_a_load(count, corpus, tmp_path / str(count)) for count in (8, 40, 72))
    assert most - more < 1.1 * (more - few)


@pytest.mark.slow
def test_interleaved_stages_step_as_one_process_does_and_resume_exactly(corpus, tmp_path):
    """Only the second pipeline rank has experts, in both its stages."""
    flags = WITH_BIAS, corpus, "--num-layers 4 --moe-layer-freq [0,1,0,1] --adam-eps 1e-4 --moe-aux-loss-coeff 0.1"
    first = layout(pp=2, virtual=2, sharded=True)
    others = first, f"{layout(pp=2, virtual=2, ep=2)} {EVERYTHING}"
    (state, after), same, other = run_ranks(4, saved_and_resumed, flags, tmp_path / "ranks", first, *others)[0]
    assert_identical(same[1], after)
    assert_identical(other[0], state)
    ((_, alone),) = saved_and_resumed(flags, tmp_path / "alone", "")
    for ours in after, other[1]:
        assert all(relative_error(of_kind(ours, kind), of_kind(alone, kind)) < 1e-5 for kind in ("", *MOMENTS))
