"""A relaunch or a rollback takes up only the state of its own command, and of its own line of steps."""

import re
import weakref

import pytest

from megafp8.checkpoint.folder import saved_steps
from megafp8.data.loader import build_streams
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from tests.runs import assert_identical, stored_state, train
from tests.training.faults import events, long_update, nan_gradient, noise, resumable, train_with
from tests.training.guards.test_spikes import ROLLBACK, RUN, crash, passing_over


def test_a_branch_is_refused_another_runs_folder(corpus, tmp_path):
    for name in "ab":
        train(RUN, corpus, "--train-iters 4 --save-interval 2 --save", tmp_path / name)
    with pytest.raises(UserError, match="which this run would overwrite"):
        train(RUN, corpus, "--keep-checkpoints 1 --finetune --load", tmp_path / "a", "--save", tmp_path / "b")
    assert saved_steps(tmp_path / "b") == [2, 4]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["--finetune", "--no-load-optim", "--ckpt-step 2"])
def test_a_relaunch_goes_on_from_its_own_save_whatever_it_started_from(start, corpus, tmp_path):
    train(RUN, corpus, "--train-iters 4 --save-interval 2 --save", tmp_path / "a")
    flags = RUN, corpus, start, "--train-iters 9 --save-interval 6 --load", tmp_path / "a", "--save"
    train(*flags, tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        train_with({8: crash}, *flags, tmp_path / "b")
    train_with({5: crash}, *flags, tmp_path / "b")
    assert_identical(stored_state(tmp_path / "b"), stored_state(tmp_path / "unbroken"))


def test_a_relaunch_with_ckpt_step_keeps_its_progress_and_its_moments(corpus, tmp_path):
    for name in ("unbroken", "broken"):
        train(RUN, corpus, *resumable(tmp_path / name), "--save-interval 2 --exit-interval 4")
    flags = RUN, corpus, "--save-interval 2 --ckpt-step 2 --no-load-optim"
    train(*flags, *resumable(tmp_path / "unbroken"), "--exit-interval 9")
    for _ in range(3):
        train(*flags, *resumable(tmp_path / "broken"), "--exit-interval 3")
    assert_identical(stored_state(tmp_path / "broken", 9), stored_state(tmp_path / "unbroken", 9))
    assert [path.name[:12] for path in tmp_path.glob("broken/*.abandoned-*")] == ["iter_0000004"]


def test_a_return_to_an_abandoned_step_sets_the_other_line_aside(corpus, tmp_path):
    flags = RUN, corpus, *resumable(tmp_path), "--save-interval 2"
    train(*flags, "--exit-interval 6")
    train(*flags, "--ckpt-step 2 --clip-grad 0.1 --exit-interval 5")
    (sixth,) = tmp_path.glob("iter_0000006.abandoned-*")
    train(*flags, "--load", sixth, "--exit-interval 7")
    assert saved_steps(tmp_path) == [2, 7]
    assert open_checkpoint(str(tmp_path)).history.parent == open_checkpoint(str(sixth)).history.id


def test_a_finished_run_that_is_saved_elsewhere_has_its_checkpoint_there(corpus, tmp_path):
    train(RUN, corpus, "--train-iters 2 --save", tmp_path / "a")
    train(RUN, corpus, "--train-iters 2 --load", tmp_path / "a", "--save", tmp_path / "b")
    assert (tmp_path / "b/DONE").exists()
    assert_identical(stored_state(tmp_path / "b"), stored_state(tmp_path / "a"))


def test_a_branch_that_rolls_back_at_once_can_be_launched_again(corpus, tmp_path):
    flags = RUN, corpus, *resumable(tmp_path), "--spike-action rollback --save-interval 5"
    train(*flags, "--exit-interval 10")
    with pytest.raises(SystemExit):
        train_with({(11, 12, 13): nan_gradient, 18: crash}, *flags, "--ckpt-step 10 --save-interval 20")
    train(*flags, "--ckpt-step 10 --save-interval 20 --exit-interval 20")
    assert "back to step 10" in events(tmp_path, "rollback")[0][1] and saved_steps(tmp_path) == [0, 5, 10, 20]


def test_a_rollback_does_not_bring_back_moments_that_an_earlier_launch_dropped(corpus, tmp_path, capsys):
    flags = RUN, corpus, *resumable(tmp_path), "--spike-action rollback --save-interval 5"
    train(*flags, "--exit-interval 10")
    train(*flags, "--no-load-optim --exit-interval 15")
    train_with({(16, 17, 18): nan_gradient}, *flags, "--exit-interval 25")
    assert "Step 10 gives no optimizer state (--no-load-optim)" in capsys.readouterr().err
    assert open_checkpoint(str(tmp_path)).progress.adam_steps == 4 + 3  # Steps 15 to 22 are passed over.


def test_a_finished_branch_is_told_to_drop_ckpt_step_if_it_is_extended(corpus, tmp_path, capsys):
    flags = RUN, corpus, *resumable(tmp_path), "--train-iters 4 --save-interval 2"
    for start in ("", "--ckpt-step 2", "--ckpt-step 2"):
        train(*flags, start)
    assert f"give --load {tmp_path} without --ckpt-step" in capsys.readouterr().out.splitlines()[-1]


def test_a_rollback_frees_the_old_indices_before_it_builds_others(corpus, tmp_path, monkeypatch):
    orders, alive = weakref.WeakSet(), []

    def counting(*args):
        alive.append(len(orders))
        streams = build_streams(*args)
        orders.add(streams.train.samples)
        return streams

    monkeypatch.setattr("megafp8.training.run.build_streams", counting)
    train_with({(2, 3, 4): nan_gradient}, RUN, corpus, ROLLBACK, "--train-iters 10", *resumable(tmp_path))
    assert alive == [0, 0]


def test_a_rollback_deletes_nothing(corpus, tmp_path):
    train_with({40: long_update}, RUN, corpus, "--spike-action rollback --save-interval 20", *resumable(tmp_path))
    ((_, reason),), (kept,) = events(tmp_path, "rollback"), tmp_path.glob("*.abandoned-*")
    assert "back to step 20" in reason and kept.name.startswith("iter_0000040") and open_checkpoint(str(kept)).verify()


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
