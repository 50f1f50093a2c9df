"""A sample that cannot be read ends the run, but costs none of the steps before it."""

from unittest.mock import patch

import pytest

from megafp8.checkpoint.folder import saved_steps
from megafp8.data.stream import Stream
from megafp8.errors import UserError
from tests.ranks import run_ranks
from tests.runs import assert_identical, rows, stored_state, train
from tests.training.faults import TINY, events, nan_gradient, resumable, train_with

RUN = f"{TINY} --eval-interval 4 --eval-iters 1 --eval-global-batch-size 8"
TRAINING, VALIDATION = 4, 8  # Their batch sizes, which tell them apart.


def train_until(bad_start, bad_count, faults, *flags):
    """The last data-parallel rank cannot read its part of that batch."""
    microbatches = Stream.microbatches

    def failing(stream, start, count, dp_rank, *rest):
        if (start, count, dp_rank) == (bad_start, bad_count, stream._dp - 1):
            raise UserError("The sample is damaged. Mend it.")
        return microbatches(stream, start, count, dp_rank, *rest)

    with patch.object(Stream, "microbatches", failing), pytest.raises(UserError, match="The sample is damaged"):
        train_with(faults, RUN, *flags)


@pytest.mark.parametrize(("start", "count", "step"), [(12, TRAINING, 3), (0, VALIDATION, 4)])
def test_the_run_is_saved_and_goes_on_as_an_unbroken_one(start, count, step, corpus, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train_until(start, count, {}, corpus, *resumable(broken))
    assert events(broken, "save") == [(step, "a batch that cannot be read")]
    assert events(broken, "stop") == [(step, "The sample is damaged")]
    for folder in whole, broken:
        train(RUN, corpus, *resumable(folder))
    assert rows(broken / "metrics", "valid") == rows(whole / "metrics", "valid")
    assert_identical(stored_state(broken), stored_state(whole))


@pytest.mark.slow
def test_all_ranks_save_though_only_one_met_the_sample(corpus, tmp_path):
    run_ranks(2, train_until, 8, TRAINING, {}, corpus, *resumable(tmp_path))
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize(("start", "faults", "saved"), [(0, {}, []), (12, {3: nan_gradient}, [2])])
def test_neither_a_start_nor_a_suspect_state_is_saved(start, faults, saved, corpus, tmp_path):
    train_until(start, TRAINING, faults, corpus, *resumable(tmp_path), "--save-interval 2 --async-save")
    assert saved_steps(tmp_path) == saved
