import contextlib
import errno
import fcntl
import os
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megafp8.data.cache import IndexCache, Shape
from megafp8.errors import UserError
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


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-40],
        lambda data: data[:-40] + b"\xff" * 40,
        lambda data: data.replace(b"<u4", b">u4"),
        lambda _: b"[" * 4000,
        lambda _: b"",
    ],
)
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


def ranks_at_once(folder, count, on_build):
    """Each rank's cache and arrays. The first build ends only when every other rank has found the lock taken."""
    turned_away, flock = set(), fcntl.flock
    all_wait = threading.Event()

    def counting_flock(*arguments):
        try:
            flock(*arguments)
        except BlockingIOError:
            turned_away.add(threading.get_ident())
            if len(turned_away) == count - 1:
                all_wait.set()
            raise

    def build():
        assert all_wait.wait(30)
        on_build()
        return [np.arange(1001, dtype=np.uint32), np.arange(3)]

    def rank(_):
        cache = IndexCache(str(folder))
        return cache, cache.entry("key", [Shape(np.dtype("u4"), 1001), Shape(np.dtype("i8"), 3)], build).arrays

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(count) as ranks:
        patch.setattr(fcntl, "flock", counting_flock)
        results = list(ranks.map(rank, range(count)))
    assert all(first[-1] == 1000 and second.tolist() == [0, 1, 2] for _, (first, second) in results)
    return [cache for cache, _ in results]


def test_one_rank_builds_an_entry_and_all_check_it_at_the_same_time(tmp_path, monkeypatch):
    builds, together, crc32 = [], threading.Barrier(4, timeout=30), zlib.crc32

    def checksum(data):
        if data.readonly:  # Of the mapped file. Ranks that took turns would never meet here.
            together.wait()
        return crc32(data)

    monkeypatch.setattr(zlib, "crc32", checksum)
    caches = ranks_at_once(tmp_path / "new", 4, on_build=lambda: builds.append(1))
    assert len(builds) == 1 and not any(cache.problem for cache in caches)


def test_after_a_failure_to_store_the_other_ranks_build_at_the_same_time(tmp_path, monkeypatch):
    stores, together = [], threading.Barrier(3, timeout=30)

    def full_disk(path, _):
        stores.append(path)
        raise UserError("No space left on device.")

    monkeypatch.setattr("megafp8.data.cache._store", full_disk)
    caches = ranks_at_once(tmp_path, 4, on_build=lambda: stores and together.wait())
    assert len(stores) == 1 and all("space" in cache.problem for cache in caches)


def test_an_entry_that_is_cut_during_the_run_is_built_again(flags, tmp_path):
    stream = open_streams(*flags, "--data-cache-path", tmp_path / "cache").train
    (entry,) = (tmp_path / "cache").glob("*.index")
    os.truncate(entry, 0)
    assert read(stream, 0, 300) == samples(*flags)


def test_a_file_system_without_locks_still_holds_a_cache(flags, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert samples(*flags, "--data-cache-path", tmp_path / "cache") == samples(*flags)
    assert len(list((tmp_path / "cache").glob("*.index"))) == 1
