"""A step that is not finite changes nothing on any rank, and bad state is never saved."""

import math
from functools import partial

import pytest
import torch

from megafp8.checkpoint.folder import saved_steps
from megafp8.errors import RunFailed
from tests.ranks import run_ranks
from tests.runs import assert_identical, layout, rows, stored_state, train
from tests.training.faults import TINY, events, long_update, nan_gradient, resumable, steps, train_with

DELAYED = "--bf16 --fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 4 --clip-grad 0"


def files(folder, step):
    return [path.read_bytes() for path in sorted(folder.glob(f"iter_{step:07d}/*.safetensors"))]


def nan_at_step_3_and_from_step_5(*flags):
    with pytest.raises(RunFailed, match="not finite in 2 steps in a row"):
        train_with({(3, 5, 6): nan_gradient}, *flags)


@pytest.mark.slow
def test_one_nan_on_one_rank_is_skipped_by_all_and_a_series_ends_the_run(corpus, tmp_path):
    flags = TINY, corpus, DELAYED, layout(pp=2), "--num-layers 2 --train-iters 9 --max-non-finite-steps 2"
    run_ranks(4, nan_at_step_3_and_from_step_5, *flags, *resumable(tmp_path), "--save-interval 1")
    assert steps(tmp_path, "skip") == [3, 5, 6]
    assert "samples --start 8 --count 4" in events(tmp_path, "skip")[0][1]
    assert [row["grad_norm"] is None for row in rows(tmp_path / "metrics")] == [False, False, True, False, True, True]
    assert saved_steps(tmp_path) == [1, 2, 4] and steps(tmp_path, "stop") == [6]
    assert not (tmp_path / "DONE").exists()

    # Weights, moments and FP8 history are those of a run that never took step 3.
    passed = tmp_path / "passed"
    train(*flags, "--iterations-to-skip 3 --exit-interval 4 --save", passed, ranks=4)
    assert len(files(passed, 4)) == 4 and files(tmp_path, 4) == files(passed, 4)


def test_a_stop_waits_for_a_finite_step(corpus, tmp_path):
    train_with({(2, 3): nan_gradient}, TINY, corpus, *resumable(tmp_path), "--train-iters 9 --exit-interval 2")
    assert saved_steps(tmp_path) == steps(tmp_path, "stop") == [4]


def test_weights_that_an_update_has_ruined_are_not_saved(corpus, tmp_path):
    with pytest.raises(RunFailed, match="weights are not finite after step 2"):
        train_with({2: partial(long_update, factor=math.inf)}, TINY, corpus, *resumable(tmp_path), "--save-interval 1")
    assert saved_steps(tmp_path) == [1]


def test_the_search_for_a_loss_scale_is_no_fault(corpus, tmp_path):
    flags = "--fp16 --initial-loss-scale 16777216 --hysteresis 1 --max-non-finite-steps 2 --train-iters 14"
    train(TINY, corpus, flags, *resumable(tmp_path))
    skipped = events(tmp_path, "skip")
    assert 2 < len(skipped) < 14 and all("overflow at loss scale" in reason for _, reason in skipped)
    assert all(tensor.isfinite().all() for tensor in stored_state(tmp_path).values())


def test_a_listed_step_consumes_its_samples_and_changes_nothing(corpus, tmp_path):
    train(TINY, corpus, *resumable(tmp_path), "--iterations-to-skip 2 3 --save-interval 1")
    assert [(row["iteration"], row["consumed_samples"]) for row in rows(tmp_path / "metrics")] == [(1, 4), (4, 16)]
    assert_identical(stored_state(tmp_path, 3), stored_state(tmp_path, 1))
    assert not all(map(torch.equal, stored_state(tmp_path, 4).values(), stored_state(tmp_path, 1).values()))
