"""A resumed run knows whether its training data is still that of its checkpoint."""

import shutil

import pytest

from megafp8 import Extension, Sample
from tests.data.corpora import open_streams, unique_dataset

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
