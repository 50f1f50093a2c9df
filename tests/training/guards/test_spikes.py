"""The spike guard: what it takes for a spike, and what each `--spike-action` then does."""

import json
from pathlib import Path

import numpy as np
import pytest

from megafp8.checkpoint.folder import saved_steps
from megafp8.errors import RunFailed, UserError
from megafp8.training.guards.skips import read_rollbacks
from megafp8.training.guards.spikes import SpikeGuard
from tests.ranks import run_ranks
from tests.runs import assert_identical, layout, rows, stored_state, train
from tests.training.faults import TINY, events, long_update, nan_gradient, noise, resumable, steps, train_with

RUN = f"{TINY} --micro-batch-size 4 --lr 2e-2 --train-iters 60"  # By step 30 the loss is far below that of noise.
ROLLBACK = "--spike-action rollback --save-interval 10 --keep-checkpoints 1"


def spikes(losses, norms):
    guard = SpikeGuard()
    return [step for step, figures in enumerate(zip(losses, norms, strict=True)) if guard.judge(*figures, 8.0)]


def curves(seed=0, length=600):
    random = np.random.default_rng(seed)
    return 3 + 7 * np.exp(-np.arange(length) / 40) + random.normal(0, 0.1, length), random.lognormal(0, 0.2, length)


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_falling_curve_has_no_spike(seed):
    assert spikes(*curves(seed)) == []


def test_a_rise_of_either_figure_is_a_spike_and_a_fall_is_not():
    losses, norms = curves()
    losses[[150, 151, 400]] += 2
    norms[300] *= 20
    losses[500], norms[501] = 0.1, 0.0
    assert spikes(losses, norms) == [150, 151, 300, 400]


def test_a_harmless_rise_of_a_very_steady_loss_is_no_spike():
    assert spikes([2.0] * 50 + [2.1, 2.3], [1.0] * 50 + [3.0, 1.0]) == [51]


def test_a_lasting_change_becomes_the_new_level():
    losses, norms = curves()
    losses[400:] += 2
    found = spikes(losses, norms)
    assert found[0] == 400 and found[-1] < 470


def passing_over(skipped, corpus, folder, *flags, ranks=1):
    """The end of a run that met no fault, and was told to leave those steps out."""
    train(RUN, corpus, *flags, "--iterations-to-skip", *skipped, "--save", folder / "reference", ranks=ranks)
    return stored_state(folder / "reference")


def test_by_default_a_spike_is_named_and_applied(corpus, tmp_path, capsys):
    train_with({40: noise}, RUN, corpus, *resumable(tmp_path), "--exit-interval 41")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "iteration 40: a spike, with loss" in warning and "megafp8 samples --start 156 --count 4" in warning
    assert [row["iteration"] for row in rows(tmp_path / "metrics", "warning")] == [40]
    assert events(tmp_path, "skip") == []


def test_a_higher_threshold_lets_that_spike_pass(corpus, tmp_path):
    train_with({40: noise}, RUN, corpus, *resumable(tmp_path), "--exit-interval 41 --spike-threshold 10000")
    assert len(rows(tmp_path / "metrics")) == 41 and rows(tmp_path / "metrics", "warning") == []


@pytest.mark.parametrize(("action", "noisy"), [("skip", (40, 41, 42, 43)), ("rollback", (40, 41, 43))])
def test_an_outlier_is_dropped_even_just_after_a_restart(action, noisy, corpus, tmp_path):
    for limit in ("--exit-interval 39", ""):
        train_with({noisy: noise}, RUN, corpus, *resumable(tmp_path), "--spike-action", action, limit)
    assert steps(tmp_path, "skip") == list(noisy) and events(tmp_path, "rollback") == []
    assert_identical(stored_state(tmp_path), passing_over(noisy, corpus, tmp_path))


def ask_for_a_save(engine, _):
    Path(engine.config.checkpoint.save, "SAVE").touch()


@pytest.mark.parametrize(
    "faults", [{(41, 42, 43): noise}, {40: long_update, 42: ask_for_a_save}, {(41, 42, 43): nan_gradient}]
)
def test_a_rollback_ends_as_a_run_that_never_met_the_fault(faults, corpus, tmp_path):
    """Step 40 is saved before anything shows it to be bad, so pruning must have spared step 30."""
    validated = "--eval-interval 7 --eval-iters 1"
    train_with(faults, RUN, corpus, ROLLBACK, validated, *resumable(tmp_path))
    ((step, reason),) = events(tmp_path, "rollback")
    assert step == 43 and "back to step 30" in reason and "samples --start 156 --count 32" in reason
    assert saved_steps(tmp_path) == [60]
    reference = "--metrics-file", tmp_path / "reference.jsonl"
    assert_identical(stored_state(tmp_path), passing_over(range(40, 48), corpus, tmp_path, validated, *reference))
    assert rows(tmp_path / "metrics", "valid")[-4:] == rows(reference[1], "valid")[-4:]


@pytest.mark.slow
def test_so_does_one_in_fp8_on_two_ranks_with_saves_in_the_background(corpus, tmp_path):
    flags = (
        "--bf16 --fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 4 --micro-batch-size 2 "
        f"--train-iters 42 {layout(sharded=True)} --overlap-grad-reduce --overlap-param-gather"
    )
    run_ranks(2, train_with, {(32, 33, 34): noise}, RUN, corpus, flags, ROLLBACK, "--async-save", *resumable(tmp_path))
    assert steps(tmp_path, "rollback") == [34]
    assert_identical(stored_state(tmp_path), passing_over(range(31, 39), corpus, tmp_path, flags, ranks=2))


def crash(*_):
    raise SystemExit


def test_a_run_that_dies_just_after_a_rollback_remembers_it(corpus, tmp_path):
    def crash_in_the_replay(*_):
        if read_rollbacks(tmp_path):
            crash()

    flags = RUN, corpus, ROLLBACK, *resumable(tmp_path)
    with pytest.raises(SystemExit):
        train_with({40: long_update, 33: crash_in_the_replay}, *flags)
    assert saved_steps(tmp_path) == [30]
    train_with({40: crash}, *flags)
    assert_identical(stored_state(tmp_path), passing_over(range(40, 48), corpus, tmp_path))


def test_each_retry_passes_over_more_until_the_limit(corpus, tmp_path):
    flags, pocket = (RUN, corpus, ROLLBACK, *resumable(tmp_path), "--train-iters 90"), {range(35, 62): noise}
    with pytest.raises(RunFailed, match="still spikes at step 55 after 2 rollbacks"):
        train_with(pocket, *flags, "--max-rollbacks 2")
    train_with(pocket, *flags, "--max-rollbacks 3")
    assert [(each.first_step, each.last_step) for each in read_rollbacks(tmp_path)] == [(34, 41), (32, 52), (31, 71)]
    assert (tmp_path / "DONE").exists()


def test_a_rollback_passes_a_damaged_checkpoint(corpus, tmp_path, capsys):
    def damage(*_):
        (path,) = tmp_path.glob("iter_0000030/*.safetensors")
        path.write_bytes(path.read_bytes()[:-1])

    faults = {39: lambda *_: None if read_rollbacks(tmp_path) else damage(), 40: long_update}
    train_with(faults, RUN, corpus, ROLLBACK, "--keep-checkpoints 3", *resumable(tmp_path))
    assert "Trying another checkpoint" in capsys.readouterr().err
    assert [each.to_step for each in read_rollbacks(tmp_path)] == [20]


@pytest.mark.parametrize(("text", "message"), [("{", "Cannot read"), (json.dumps({"version": 2}), "has version 2")])
def test_an_unreadable_record_of_rollbacks_is_refused(text, message, tmp_path):
    (tmp_path / "rollbacks.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_rollbacks(tmp_path)
