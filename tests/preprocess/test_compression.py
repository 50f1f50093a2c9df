"""A file of several compressed streams gives all of its documents, or an error."""

import bz2
import gzip
import lzma
import random

import pytest

from megafp8.errors import UserError
from tests.preprocess.samples import documents, saved

LINES = [f"line {number}" for number in range(30)]


@pytest.fixture(params=["gzip", "zstd", "bzip2", "xz"])
def compress(request):
    if request.param == "zstd":
        return pytest.importorskip("zstandard").ZstdCompressor(write_checksum=True).compress
    return {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress}[request.param]


@pytest.fixture
def streams(compress):
    return [compress("".join(f"{line}\n" for line in LINES[first : first + 10]).encode()) for first in (0, 10, 20)]


def lines_or_refusal(folder, data):
    try:
        return documents(saved(folder / "a.txt", data), text_unit="line")
    except UserError as error:
        assert "a.txt" in str(error)
        return "refused"


@pytest.mark.parametrize("zeros", [1, 4, 200_000])
def test_padding_between_streams_loses_nothing(tmp_path, streams, zeros):
    padded = b"".join(stream + bytes(zeros) for stream in streams)
    is_zstd = padded.startswith(b"\x28\xb5")  # It pads with skippable frames, and its own program refuses zeros.
    assert lines_or_refusal(tmp_path, padded) == ("refused" if is_zstd else LINES)


def test_an_empty_stream_is_not_the_end(tmp_path, streams, compress):
    assert lines_or_refusal(tmp_path, compress(b"") + compress(b"").join(streams)) == LINES


def test_no_flipped_bit_of_a_later_stream_loses_text(tmp_path, streams):
    first, second, third = streams
    draw = random.Random(0)
    for position in range(len(second)):
        damaged = bytearray(second)
        damaged[position] ^= 1 << draw.randrange(8)
        assert lines_or_refusal(tmp_path, first + damaged + third) in ("refused", LINES)  # Gzip's date may change.


def test_a_cut_anywhere_in_a_later_stream_is_refused(tmp_path, streams):
    for length in range(1, len(streams[1])):
        assert lines_or_refusal(tmp_path, streams[0] + streams[1][:length]) == "refused"


@pytest.mark.parametrize("tail", [b"\n", b"an appended line\n", bytes(8) + b"text after padding\n"])
def test_anything_else_after_the_last_stream_is_refused(tmp_path, streams, tail):
    assert lines_or_refusal(tmp_path, b"".join(streams) + tail) == "refused"


def test_a_stream_may_end_anywhere_in_a_block_that_was_read(tmp_path, streams, monkeypatch):
    for size in range(len(streams[0]) - 2, len(streams[0]) + 3):
        monkeypatch.setattr("megafp8.preprocess.compression.HEAD_BYTES", size)
        assert lines_or_refusal(tmp_path, b"".join(streams)) == LINES
