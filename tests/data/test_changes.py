"""A resumed run knows whether its training data is still that of its checkpoint."""

import os
import shutil

import numpy as np
import pytest

from megafp8 import Extension, Sample
from megafp8.data.indexed import IndexedDataset
from megafp8.errors import UserError
from tests.data.corpora import open_streams, overwrite, read, unique_dataset, write_dataset

BLEND = "--data-path 1 a 1 b --split 9,1"


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unique_dataset("a", 0, 401)
    unique_dataset("b", 1000, 401, seed=1)


def resumed(flags, state, extension=None):
    return open_streams(*flags.split(), state=state, consumed=4 if state else 0, extension=extension)


def state_of(flags, state=None, extension=None):
    return resumed(flags, state, extension).state_dict({"train": 4, "valid": 4})


@pytest.mark.parametrize("flags", ["--data-path a", "--data-path 1 a 2 b", "--split 8,2", "--seed 1", "--seq-length 5"])
def test_other_data_is_a_change_once(flags):
    before, flags = state_of(BLEND), f"{BLEND} {flags}"
    assert resumed(flags, before).train_changed
    assert not resumed(flags, state_of(flags, before)).train_changed
    assert not resumed(flags, None).train_changed


@pytest.mark.parametrize("flags", ["", "--train-samples 900", "--data-path 2 moved 2 b", "--eval-iters 1"])
def test_the_same_data_is_no_change(flags):
    for suffix in (".bin", ".idx"):
        shutil.copy(f"a{suffix}", f"moved{suffix}")
    assert not resumed(f"{BLEND} {flags}", state_of(BLEND)).train_changed


def test_other_validation_data_is_no_change():
    flags = "--train-data-path a --eval-iters 1 --valid-data-path"
    assert not resumed(f"{flags} b", state_of(f"{flags} a")).train_changed


def test_an_extensions_dataset_is_compared_too():
    one, two = (Extension(dataset=lambda _, token=token: [Sample([token, 5])] * 3) for token in (1, 2))
    listed = state_of("", extension=one)
    assert not resumed("", listed, one).train_changed
    assert resumed("", listed, two).train_changed
    assert resumed(BLEND, listed).train_changed
    both = state_of(BLEND, listed)
    assert not resumed(BLEND, both).train_changed
    assert resumed("", both, one).train_changed


def edit_one_token():
    """Of `a`, in none of the few sequences by which a corpus is named. Returns the id that became 777."""
    token = IndexedDataset("a").first_token(3)
    overwrite("a", token, [777])
    return token


def test_one_edited_token_is_reported_once_and_the_order_goes_on():
    flags = "--train-data-path a --train-samples 100"
    before, expected = state_of(flags), read(resumed(flags, None).train, 4, 96)
    edited = edit_one_token()
    streams = resumed(flags, before)
    assert streams.train_changed and "some tokens of a changed since the checkpoint" in streams.summary()[1]
    samples = read(streams.train, 4, 96)
    assert samples != expected
    assert samples == [tuple(777 if token == edited else token for token in sample) for sample in expected]
    again = resumed(flags, state_of(flags, before))
    assert not again.train_changed and len(again.summary()) == 1


def test_a_large_corpus_is_probed_throughout_at_a_fixed_cost(monkeypatch):
    monkeypatch.setattr("megafp8.data.mixture._PROBES", 64)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, start: sizes.append(size) or pread(file, size, start))
    flags, costs = "--train-data-path big", []
    for sequences in (10_000, 1000):
        write_dataset("big", np.ones((sequences, 500), int))
        sizes.clear()
        before = state_of(flags)
        costs.append(sum(sizes))
    assert costs[0] == costs[1] < 2 * 500_000
    for start in range(500, 490_000, 70_001):  # Any sixtieth of it.
        overwrite("big", start, [2] * 8000)
        assert resumed(flags, before).train_changed
        overwrite("big", start, [1] * 8000)
    assert not resumed(flags, before).train_changed


def test_a_corpus_keeps_its_checksum_in_another_blend_and_another_token_type(monkeypatch):
    monkeypatch.setattr("megafp8.data.mixture._PROBES", 2)
    monkeypatch.setattr("megafp8.data.mixture._FEWEST_PROBES", 1)
    sequences = np.arange(20_000).reshape(100, 200)
    before = state_of(f"--train-data-path {write_dataset('long', sequences)}")
    assert "tokens of long changed" not in str(resumed("--train-data-path long a", before).summary())
    write_dataset("long", sequences, "<i4")
    assert not resumed("--train-data-path long", before).train_changed


@pytest.mark.parametrize("change", [edit_one_token, lambda: write_dataset("a", [[1] * 9])])
def test_samples_of_an_earlier_blend_are_gone_once_their_corpus_changes(change):
    state = state_of("--train-data-path b", state_of("--train-data-path a"))
    change()
    with pytest.raises(UserError, match="a has changed since the run read it"):
        resumed("--train-data-path b", state).train.sample(0)


def test_a_state_of_the_first_release_goes_on_unchanged_and_gains_checksums():
    """The state and the samples are those that version 0.1.0 gave."""
    for prefix, first in (("a", 0), ("b", 1000)):
        write_dataset(prefix, [first + 10 * index + np.arange(1 + index % 7) for index in range(60)])
    cut = {"first": 0, "end": 60, "seq_length": 4, "seed": 1234}
    sources = {
        "c47633319561ea44": {"prefix": "a", **cut, "request": 68},
        "85514f27ba507c6e": {"prefix": "b", **cut, "request": 135},
    }
    phase = {"start": 0, "keys": list(sources), "weights": [1 / 3, 2 / 3], "cursors": [0, 0]}
    state = {"version": 1, "train": {"sources": sources, "phases": [phase], "cycle": None, "counts": [7, 13]}}
    flags = ["--data-path", 1, "a", 2, "b", "--split", 1, "--train-samples", 900]
    streams = open_streams(*flags, state=state, consumed=20)
    assert not streams.train_changed and len(streams.summary()) == 1
    assert read(streams.train, 20, 2) == [(1162, 1450, 1451, 1452, 1453), (341, 342, 343, 344, 345)]
    overwrite("a", 4, [777])
    assert open_streams(*flags, state=streams.state_dict({"train": 22}), consumed=22).train_changed


def test_a_field_that_this_release_lacks_is_named():
    state = state_of(BLEND)
    state["train"]["phases"][0]["curriculum"] = 1
    with pytest.raises(UserError, match=r"data state .*curriculum"):
        resumed(BLEND, state)
