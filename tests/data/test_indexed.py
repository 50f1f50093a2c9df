import os
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megafp8.data.indexed import IndexedDataset, describe, token_type, writing
from megafp8.data.merge import merge
from megafp8.errors import UserError
from tests.data.corpora import write_dataset

SEQUENCES = [[1, 2, 3], [4], [5, 6, 7, 8, 9], [10, 11]]
INDEX_BYTES = 34 + 12 * 4 + 8 * 5


def contents(prefix):
    dataset = IndexedDataset(prefix)
    return [dataset.sequence(number).tolist() for number in range(len(dataset.lengths))]


def test_the_token_type_changes_at_65500():
    assert (token_type(65499), token_type(65500)) == (np.uint16, np.int32)


def test_describe_gives_the_sizes_and_on_request_the_range_of_ids(tmp_path):
    prefix = write_dataset(tmp_path / "a", SEQUENCES)
    sizes = {"token_type": "uint16", "documents": 4, "sequences": 4, "tokens": 11, "longest_sequence": 5}
    assert describe(prefix, verify=False) == sizes
    assert describe(prefix, verify=True) == {**sizes, "smallest_id": 1, "largest_id": 11}


def test_a_multimodal_index_is_read(tmp_path):
    prefix = write_dataset(tmp_path / "a", SEQUENCES)
    with open(f"{prefix}.idx", "ab") as index:
        index.write(bytes(4))
    assert contents(prefix) == SEQUENCES


@pytest.mark.parametrize(("suffix", "size"), [(".idx", INDEX_BYTES), (".bin", 22)])
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix, size):
    prefix = write_dataset(tmp_path / "a", SEQUENCES)
    assert os.path.getsize(prefix + suffix) == size
    for length in reversed(range(size)):
        os.truncate(prefix + suffix, length)
        with pytest.raises(UserError, match=f"{prefix} is damaged"):
            IndexedDataset(prefix)


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, INDEX_BYTES - 1), st.integers(1, 255), min_size=1, max_size=3))
def test_an_altered_index_is_refused_or_gives_the_same_tokens(tmp_path_factory, flips):
    prefix = write_dataset(tmp_path_factory.getbasetemp() / "altered", SEQUENCES)
    index = bytearray(Path(f"{prefix}.idx").read_bytes())
    for offset, bits in flips.items():
        index[offset] ^= bits
    Path(f"{prefix}.idx").write_bytes(index)
    try:
        assert contents(prefix) == SEQUENCES
        describe(prefix, verify=True)
    except UserError as error:
        assert prefix in str(error)
    else:  # Nothing can tell a moved document boundary, or int16 for uint16, from a valid file.
        assert all(offset == 17 or 90 <= offset < INDEX_BYTES - 8 for offset in flips)


def test_a_failed_write_keeps_the_older_dataset(tmp_path):
    prefix = write_dataset(tmp_path / "a", SEQUENCES)
    with pytest.raises(KeyboardInterrupt), writing(prefix, np.dtype("<u2")) as writer:
        writer.add(np.arange(3), np.array([3]), np.array([1]))
        raise KeyboardInterrupt
    assert contents(prefix) == SEQUENCES and sorted(os.listdir(tmp_path)) == ["a.bin", "a.idx"]


def test_more_datasets_open_than_the_soft_limit_on_files_allows(tmp_path):
    prefix, limits = write_dataset(tmp_path / "a", SEQUENCES), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        datasets = [IndexedDataset(prefix) for _ in range(100)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert datasets[-1].sequence(1).tolist() == [4]


def test_merging_equals_writing_everything_at_once(tmp_path):
    write_dataset(tmp_path / "parts" / "b", SEQUENCES[3:])
    write_dataset(tmp_path / "parts" / "a.v1", SEQUENCES[:3])
    write_dataset(tmp_path / "whole", SEQUENCES)
    merge(tmp_path / "parts", str(tmp_path / "merged"))
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"merged{suffix}").read_bytes() == (tmp_path / f"whole{suffix}").read_bytes()


def test_merging_refuses_what_would_lose_or_mix_data(tmp_path):
    with pytest.raises(UserError, match="holds no"):
        merge(tmp_path, str(tmp_path / "out"))
    first = write_dataset(tmp_path / "a", SEQUENCES)
    with pytest.raises(UserError, match="is one of the datasets"):
        merge(tmp_path, first)
    write_dataset(tmp_path / "b", SEQUENCES, "<i4")
    with pytest.raises(UserError, match="tokenizers differ"):
        merge(tmp_path, str(tmp_path / "out"))
    (tmp_path / "b.idx").unlink()
    with pytest.raises(UserError, match=r"no file .*b\.idx"):
        merge(tmp_path, str(tmp_path / "out"))
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "a.idx", "b.bin"]


def test_merging_leaves_nothing_if_an_input_changes_meanwhile(tmp_path, monkeypatch):
    prefix = write_dataset(tmp_path / "parts" / "a", SEQUENCES)
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_: os.truncate(f"{prefix}.bin", 2))
    with pytest.raises(UserError, match=r"a\.bin changed while it was being read"):
        merge(tmp_path / "parts", str(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["parts"]


def test_offsets_past_32_bits(tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    for name, count in (("a", 2), ("b", 1)):
        tables = [*[2**29] * count, *range(0, count * 2**31, 2**31), *range(count + 1)]
        index = struct.pack(f"<9sQBQQ{count}i{2 * count + 1}q", b"MMIDIDX", 1, 4, count, count + 1, *tables)
        (tmp_path / "parts" / f"{name}.idx").write_bytes(index)
        with open(tmp_path / "parts" / f"{name}.bin", "wb") as data:
            data.seek(count * 2**31 - 4)
            data.write(struct.pack("<i", 70_000 + count))

    def copy_keeping_holes(source, target, _=0, copy=shutil.copyfileobj):
        hole = os.fstat(source.fileno()).st_size - 4
        if hole > 2**30:
            source.seek(hole), target.seek(hole, os.SEEK_CUR)
        copy(source, target)

    monkeypatch.setattr(shutil, "copyfileobj", copy_keeping_holes)
    merge(tmp_path / "parts", str(tmp_path / "merged"))
    merged = IndexedDataset(tmp_path / "merged")
    merged.verify()
    assert merged.offsets.tolist() == [0, 2**31, 2**32]
    assert [merged.sequence(number, slice(-1, None))[0] for number in range(3)] == [0, 70_002, 70_001]
    for path in tmp_path.rglob("*.bin"):
        path.unlink()
