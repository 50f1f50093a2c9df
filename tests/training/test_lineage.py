"""A restart or a rollback takes up only the state of its own job, and of its own line of steps."""

import re

import pytest

from megafp8.checkpoint.folder import saved_steps
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from tests.runs import assert_identical, stored_state, train
from tests.training.faults import events, long_update, noise, resumable, train_with
from tests.training.guards.test_spikes import ROLLBACK, RUN, crash, passing_over


def test_a_restart_is_refused_another_runs_folder_as_the_first_attempt_was(corpus, tmp_path, monkeypatch):
    for name in "ab":
        train(RUN, corpus, "--train-iters 4 --save-interval 2 --save", tmp_path / name)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    with pytest.raises(UserError, match="which this run would overwrite"):
        train(RUN, corpus, "--keep-checkpoints 1 --finetune --load", tmp_path / "a", "--save", tmp_path / "b")
    assert saved_steps(tmp_path / "b") == [2, 4]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["--finetune", "--no-load-optim", "--ckpt-step 2"])
def test_a_restart_goes_on_from_the_jobs_own_save_whatever_it_started_from(start, corpus, tmp_path, monkeypatch):
    train(RUN, corpus, "--train-iters 4 --save-interval 2 --save", tmp_path / "a")
    flags = RUN, corpus, start, "--train-iters 9 --save-interval 6 --load", tmp_path / "a", "--save"
    train(*flags, tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        train_with({8: crash}, *flags, tmp_path / "b")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    train_with({5: crash}, *flags, tmp_path / "b")
    assert_identical(stored_state(tmp_path / "b"), stored_state(tmp_path / "unbroken"))


def test_steps_past_the_resumed_one_are_kept_under_another_name_and_never_rolled_back_to(corpus, tmp_path, capsys):
    flags = RUN, corpus, ROLLBACK, "--keep-checkpoints 9", *resumable(tmp_path)
    train(*flags, "--exit-interval 33")
    abandoned = stored_state(tmp_path, 33)
    train_with({(36, 37, 38): noise}, *flags, "--ckpt-step 30 --lr 1e-3 --override-opt-param-scheduler")
    ((_, reason),), (kept,) = events(tmp_path, "rollback"), tmp_path.glob("iter_0000033*")
    assert "back to step 30" in reason and str(kept) in capsys.readouterr().err
    assert_identical(stored_state(kept), abandoned)


def test_a_rollback_keeps_the_moments_under_no_load_optim(corpus, tmp_path):
    train_with({40: long_update}, RUN, corpus, ROLLBACK, "--no-load-optim", *resumable(tmp_path))
    assert_identical(stored_state(tmp_path), passing_over(range(40, 48), corpus, tmp_path))


def test_a_rollback_does_not_cross_a_change_of_batch_size(corpus, tmp_path):
    length = re.sub(r"--train-iters \d+", "--train-samples 320", RUN)
    flags = length, corpus, ROLLBACK, "--keep-checkpoints 9", *resumable(tmp_path)
    train(*flags, "--exit-interval 40")
    train_with({(41, 42, 43): noise}, *flags, "--global-batch-size 8")
    ((_, reason),) = events(tmp_path, "rollback")
    assert "back to step 40" in reason and "--start 160 --count 56" in reason
    assert open_checkpoint(str(tmp_path)).progress.consumed_samples == 320
