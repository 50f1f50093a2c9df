import contextlib
import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megafp8.data.cache import IndexCache
from tests.data.corpora import open_streams, read, unique_dataset


@pytest.fixture
def flags(tmp_path):
    return ["--data-path", unique_dataset(tmp_path / "data" / "a", 0, 500), "--split", "1", "--train-samples", 300]


def samples(*flags):
    # Closing ends the read-ahead, which would otherwise still map an entry that a test then cuts short.
    with contextlib.closing(open_streams(*flags)) as streams:
        return read(streams.train, 0, 300)


def test_ranks_agree_with_separate_caches_or_none_and_leave_the_data_folder_alone(flags, tmp_path):
    (tmp_path / "data").chmod(0o555)
    expected = samples(*flags)
    for cache in ("one", "two", "one"):
        assert samples(*flags, "--data-cache-path", tmp_path / cache) == expected
        assert len(list((tmp_path / cache).glob("*.index"))) == 1
    assert sorted(os.listdir(tmp_path / "data")) == ["a.bin", "a.idx"]


def test_an_entry_belongs_to_its_content_and_flags(flags, tmp_path):
    cached = [*flags, "--data-cache-path", tmp_path / "cache"]
    samples(*cached)
    for change in (["--seed", 5], ["--seq-length", 5], ["--train-samples", 900], ["--split", "1,1"]):
        assert samples(*cached, *change) == samples(*flags, *change)
    unique_dataset(tmp_path / "data" / "a", 0, 500, seed=1)
    assert samples(*cached) == samples(*flags)


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: data[:-40] + b"\xff" * 40, lambda _: b""])
def test_a_damaged_entry_is_built_again(flags, tmp_path, damage):
    cached = [*flags, "--data-cache-path", tmp_path / "cache"]
    expected = samples(*cached)
    (entry,) = (tmp_path / "cache").glob("*.index")
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert samples(*cached) == expected
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_only_a_warning(flags, tmp_path):
    (tmp_path / "file").touch()
    streams = open_streams(*flags, "--data-cache-path", tmp_path / "file" / "cache")
    assert "cache is not in use" in streams.summary()[1]
    assert read(streams.train, 0, 300) == samples(*flags)


def test_jobs_that_share_a_cache_build_an_entry_once(tmp_path):
    builds = []

    def build():
        builds.append(1)
        return [np.arange(100_001, dtype=np.uint32), np.arange(3)]

    with ThreadPoolExecutor(4) as jobs:
        results = list(jobs.map(lambda _: IndexCache(str(tmp_path / "new")).arrays("key", build), range(4)))
    assert len(builds) == 1
    assert all(first[-1] == 100_000 and second.tolist() == [0, 1, 2] for first, second in results)


def test_a_file_system_without_locks_still_holds_a_cache(flags, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert samples(*flags, "--data-cache-path", tmp_path / "cache") == samples(*flags)
    assert len(list((tmp_path / "cache").glob("*.index"))) == 1
