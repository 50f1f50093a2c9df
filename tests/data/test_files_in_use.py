"""Token files that another program cuts, rewrites, touches or replaces during a run."""

import errno
import os

import pytest

from megafp8.data.indexed import IndexedDataset
from megafp8.errors import UserError
from tests.data.corpora import open_streams, overwrite, unique_dataset


@pytest.fixture
def stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unique_dataset("a", 0, 20_000)
    for suffix in (".bin", ".idx"):
        os.utime(f"a{suffix}", (0, 0))  # A write must show even where the clock is coarse.
    return open_streams("--train-data-path", "a").train


@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
def test_a_cut_file_is_named(stream, name):
    size = os.path.getsize(name)
    os.truncate(name, 0)
    with pytest.raises(UserError, match=f"{name} changed while it was being read: it had {size:,} bytes and now has 0"):
        stream.microbatches(0, 4, 0)
    assert stream.samples.state_dict(4)["counts"] == [4]  # A checkpoint can still be saved.


def test_a_cut_between_the_check_and_the_read_is_named_too(stream):
    dataset = IndexedDataset("a")
    os.truncate("a.bin", 100)
    with pytest.raises(UserError, match=r"a\.bin changed .* is now shorter"):
        dataset.read(40, 20)


def test_other_tokens_in_a_file_of_the_same_size_stop_the_run(stream):
    overwrite("a", 777, [5])
    with pytest.raises(UserError, match="The dataset a changed while it was being read"):
        stream.sample(0)


def test_a_file_that_is_touched_or_replaced_by_renaming_is_read_as_before(stream):
    expected = stream.sample(3).tokens.tolist()
    os.utime("a.bin")
    assert stream.sample(3).tokens.tolist() == expected
    unique_dataset("a", 30_000, 50)
    assert stream.sample(3).tokens.tolist() == expected


def test_failing_storage_names_the_file(stream, monkeypatch):
    def pread(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "pread", pread)
    with pytest.raises(UserError, match=r"Cannot read a\.bin: Stale file handle"):
        stream.sample(0)
