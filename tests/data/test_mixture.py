"""A resumed stream neither repeats nor drops samples, whatever changed."""

import collections
import itertools
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megafp8.errors import UserError
from tests.data.corpora import open_streams, read, unique_dataset

PASS = 60  # Samples of 4 tokens in each corpus.
LOADERS = [[], ["--dataloader-type", "cyclic"], ["--dataloader-type", "cyclic", "--no-data-sharding"]]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    return [unique_dataset(folder / name, 1000 * index, 4 * PASS + 1, index) for index, name in enumerate("abc")]


def blend(corpora, weights):
    return ["--split", "1", "--data-path", *itertools.chain(*zip(weights, corpora, strict=False))]


def run(legs):
    """Read each (flags, count, dp) in turn, with a save and a resume between them."""
    samples, state = [], None
    for flags, count, dp in legs:
        streams = open_streams(*flags, state=state, consumed=len(samples), dp=dp)
        samples += read(streams.train, len(samples), count, dp)
        state = streams.state_dict({"train": len(samples)})
        streams.close()
    return samples, state


def by_corpus(samples):
    return [[sample for sample in samples if sample[0] // 1000 == index] for index in range(3)]


def whole_pass(prefix):
    return run([(["--data-path", prefix, "--split", "1"], PASS, 1)])[0]


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("weights", [[1], [3, 1, 2]])
def test_length_batch_and_layout_do_not_change_a_resumed_stream(corpora, weights, loader):
    flags = [*blend(corpora, weights), *loader, "--train-samples", 240]
    unbroken, _ = run([([*flags, "--micro-batch-size", 2], 240, 2)])
    legs = [([*flags, "--micro-batch-size", 2], 28, 2), ([*flags, "--train-samples", 150], 93, 3), (flags, 119, 1)]
    assert run(legs)[0] == unbroken


def test_a_longer_run_keeps_its_order_where_megatron_would_reshuffle(corpora):
    short, long = (["--data-path", corpora[0], "--split", "1", "--train-samples", count] for count in (40, 500))
    assert run([(short, 30, 1)])[0] != run([(long, 30, 1)])[0]
    assert run([(short, 30, 1), (long, 200, 1)])[0] == run([(short, 230, 1)])[0]


def test_every_epoch_after_a_resume_covers_each_sample_once(tmp_path):
    flags = ["--data-path", unique_dataset(tmp_path / "ten", 0, 41), "--split", "1", "--train-samples", 10]
    samples, _ = run([(flags, 6, 1), ([*flags, "--train-samples", 30], 24, 1)])
    assert samples == run([(flags, 30, 1)])[0]
    epochs = [samples[start : start + 10] for start in (0, 10, 20)]
    for epoch in epochs:
        assert sorted({token for sample in epoch for token in sample}) == list(range(41))
    assert epochs[0] != epochs[1] != epochs[2]


def test_new_weights_continue_each_corpus_from_its_cursor(corpora):
    samples, _ = run([(blend(corpora, [1, 1]), 40, 1), (blend(corpora, [2, 1]), 30, 1)])
    first, second, _ = by_corpus(samples)
    assert first == whole_pass(corpora[0])[:40]
    assert second == whole_pass(corpora[1])[:30]


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 3), min_size=3, max_size=3).filter(any), st.integers(0, 6), st.integers(1, 3)
        ),
        min_size=2,
        max_size=5,
    )
)
def test_any_series_of_blends_reads_each_corpus_in_its_own_order(corpora, legs):
    samples, _ = run([(blend(corpora, weights), 4 * steps * dp, dp) for weights, steps, dp in legs])
    for prefix, taken in zip(corpora, by_corpus(samples), strict=True):
        assert taken == run([(["--data-path", prefix, "--split", "1"], len(taken), 1)])[0]


@pytest.mark.parametrize("loader", LOADERS[1:])
@pytest.mark.parametrize("stop", [12, 40, 44])
@pytest.mark.parametrize("later", [[1, 1], [3, 1]])
def test_a_cyclic_blend_that_grows_or_changes_finishes_each_corpus_first(corpora, loader, stop, later):
    first = [*blend(corpora, [1, 1]), *loader, "--train-samples", 40, "--micro-batch-size", 2]
    second = [*blend(corpora, later), *loader, "--train-samples", 400]
    samples, _ = run([(first, stop, 2), (second, 7, 1), (second, 300, 3)])
    del samples[40:stop]  # Taken past the planned end, when the cycle had nothing new.
    for prefix, taken in zip(corpora[:2], by_corpus(samples), strict=False):
        assert collections.Counter(taken[:PASS]) == collections.Counter(whole_pass(prefix))


def test_leaving_the_cyclic_loader_finishes_its_current_epoch(corpora):
    flags = ["--data-path", corpora[0], "--split", "1"]
    samples, _ = run([([*flags, *LOADERS[1]], PASS + 22, 2), (flags, PASS - 22, 1)])
    assert sorted(samples[PASS:]) == sorted(samples[:PASS]) == sorted(whole_pass(corpora[0]))


def test_a_jump_back_over_a_change_of_blend_gives_the_same_samples(corpora):
    last = blend(corpora[1:], [1, 2])
    samples, state = run([(blend(corpora, [1, 1]), 20, 1), (last, 20, 1)])
    streams = open_streams(*last, state=state, consumed=40)
    assert read(streams.train, 10, 25) == samples[10:35]
    rolled_back = open_streams(*last, state=streams.state_dict({"train": 10}), consumed=10)
    assert read(rolled_back.train, 10, 30) == samples[10:]


def test_moved_files_are_recognised_and_new_content_is_reported(corpora, tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(corpora[0] + suffix, tmp_path / f"moved{suffix}")
    here, moved = (["--data-path", prefix, "--split", "1"] for prefix in (corpora[0], tmp_path / "moved"))
    samples, state = run([(here, 10, 1), (moved, 10, 1)])
    assert samples == whole_pass(corpora[0])[:20]
    assert "afresh" not in " ".join(open_streams(*moved, state=state, consumed=20).summary())
    assert "afresh" in " ".join(open_streams(*moved, "--seq-length", 8, state=state, consumed=20).summary())
    unique_dataset(tmp_path / "moved", 5000, 4 * PASS + 1)  # The same lengths, with other ids.
    streams = open_streams(*moved, state=state, consumed=20)
    assert "afresh" in " ".join(streams.summary())
    with pytest.raises(UserError, match="has changed since"):
        read(streams.train, 0, 1)


def test_without_a_state_the_stream_goes_on_in_megatrons_order(corpora):
    flags = [*blend(corpora, [1, 2, 3]), "--train-samples", 300]
    assert read(open_streams(*flags, consumed=100).train, 100, 50) == run([(flags, 150, 1)])[0][100:]


def test_the_state_stays_small_and_outlives_a_run_that_only_evaluates(corpora):
    flags = blend(corpora, [1, 1])
    _, state = run([(flags, 5, 1)] * 6)
    assert len(state["train"]["phases"]) == 1 and len(json.dumps(state)) < 1000
    assert open_streams(*flags, "--skip-train", state=state, consumed=30).state_dict({"train": 30}) == state
    with pytest.raises(UserError, match="version 3"):
        open_streams(*flags, state={**state, "version": 3})
