"""Sample indices that do not fit are refused, with their size, before any is built."""

import tracemalloc

import numpy as np
import pytest

from megafp8 import Extension, Sample
from megafp8.data import memory
from megafp8.errors import UserError
from tests.data.corpora import open_streams, write_dataset

# 1,000 passes over 1,000 sequences take 4.5 MB, and their million samples 4 MB.
FLAGS = ["--train-data-path", "a", "--train-samples", 999_999]


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    write_dataset("a", np.ones((1000, 4), int))


def test_the_size_that_is_checked_is_the_size_that_is_held():
    tracemalloc.start()
    try:
        streams = open_streams(*FLAGS)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert streams.train.samples.order.index_bytes == pytest.approx(8.5e6, abs=10)
    assert 8.5e6 < held < 9.5e6  # The rest is the parser, and Python's own objects.


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--train-samples 9999999", 1, r"take 85\.0 MB, over the limit of 90% of this node's 20\.0 MB.*--train-iters"),
        ("--train-data-path 1 a 1 a 1 a --train-samples 3000000", 1, r"take 25\.7 MB"),
        ("--valid-data-path a --eval-iters 10 --eval-interval 1", 1, "Lower --eval-iters"),
        ("--dataloader-type cyclic", 1, r"take 28\.5 MB"),
        ("", 8, r"8\.5 MB in each of 8 ranks.*Give --data-cache-path"),
    ],
)
def test_indices_beyond_the_nodes_memory_are_refused(monkeypatch, flags, ranks, message):
    monkeypatch.setattr(memory, "node_bytes", lambda: 20_000_000)
    monkeypatch.setattr("megafp8.data.order.shuffle", None)  # Nothing may be built first.
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    with pytest.raises(UserError, match=message):
        open_streams(*FLAGS, *flags.split())


def test_a_cache_needs_room_for_only_one_copy(monkeypatch):
    monkeypatch.setattr(memory, "node_bytes", lambda: 20_000_000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert open_streams(*FLAGS, "--data-cache-path", "cache").train.sample(0).tokens.tolist() == [[1] * 4]


def test_an_allocation_that_fails_gives_the_size(monkeypatch):
    def tile(*_):
        raise MemoryError

    monkeypatch.setattr(np, "tile", tile)
    with pytest.raises(UserError, match=r"index of a takes 8\.5 MB, and this process ran out of memory"):
        open_streams(*FLAGS)


def test_an_extensions_endless_dataset_is_refused():
    class Endless:
        def __len__(self):
            return 10**15

        def __getitem__(self, index):
            return Sample([1, 2])

    with pytest.raises(UserError, match=r"8000000\.0 GB.*shorter dataset"):
        open_streams(extension=Extension(dataset=lambda _: Endless()))


def test_the_limit_of_a_control_group_above_the_process_counts(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("123456\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.node_bytes() == 123456
