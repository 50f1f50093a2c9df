"""Every kind of file that `torch.save` and safetensors write is read lazily, and none of it is run."""

import argparse
import collections
import http
import io
import json
import os
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from megafp8.checkpoint.lazy import row_chunks
from megafp8.errors import DamagedCheckpoint
from megafp8.formats.pickles import load_pickle
from megafp8.formats.safetensors_file import read_tensors
from megafp8.formats.torch_file import load_saved
from megafp8.parallel import Box
from tests.checkpoint.test_memory import BOUND, extra_bytes

MATRIX = torch.arange(48.0).view(6, 8)
TENSORS = {
    "plain": MATRIX,
    "bf16": MATRIX.bfloat16(),
    "transposed": MATRIX.T,
    "strided": MATRIX[1::2, 2::3],
    "parameter": torch.nn.Parameter(MATRIX + 1),
    "vector": MATRIX[2].half(),
    "scalar": torch.tensor(3),
    "mask": MATRIX > 7,
}
WAYS_TO_SAVE = [{"pickle_protocol": protocol} for protocol in (2, 3, 4, 5)]
WAYS_TO_SAVE.append({"_use_new_zipfile_serialization": False})


class Table(dict):
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def assert_holds(stored, tensors):
    for key, tensor in tensors.items():
        assert (stored[key].shape, stored[key].dtype) == (tensor.shape, tensor.dtype)
        inner = Box((1,) * tensor.dim(), tuple(length - 1 for length in tensor.shape))
        for box in (Box.whole(tensor.shape), inner):
            assert torch.equal(stored[key].read(box).float(), tensor[box.slices()].float()), key


@pytest.mark.parametrize("options", WAYS_TO_SAVE, ids=str)
def test_tensors_and_arguments_among_objects_of_any_class(options, tmp_path):
    others = [
        np.arange(3),
        http.HTTPMethod.GET,
        io.BytesIO(b"state"),
        b"bytes",
        {1},
        Table(a=1),
        collections.deque([1]),
    ]
    content = {"args": argparse.Namespace(hidden_size=8, others=others), "counts": collections.defaultdict(int, a=1)}
    torch.save(content | TENSORS, tmp_path / "file", **options)
    stored = load_saved(tmp_path / "file")
    assert stored["args"].hidden_size == 8 and stored["counts"] == {"a": 1}
    assert_holds(stored, TENSORS)


def test_a_type_without_a_storage_class_in_a_file_without_checksums(tmp_path):
    tensors = {"fp8": MATRIX.to(torch.float8_e4m3fn)}
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(tensors, tmp_path / "file")
    assert_holds(stored := load_saved(tmp_path / "file"), tensors)
    assert not stored["fp8"].checksummed


def test_an_archive_that_another_tool_packed_again_inside_a_longer_file(tmp_path):
    torch.save(TENSORS, tmp_path / "file")
    packed = io.BytesIO()
    with zipfile.ZipFile(tmp_path / "file") as source, zipfile.ZipFile(packed, "w") as archive:
        for name in reversed(source.namelist()):
            archive.writestr(name, source.read(name))
    (tmp_path / "file").write_bytes(b"before" + packed.getvalue() + b"after")
    assert_holds(load_saved(tmp_path / "file", offset=6, size=len(packed.getvalue())), TENSORS)


@pytest.mark.parametrize("options", WAYS_TO_SAVE, ids=str)
def test_nothing_that_a_pickle_names_is_called_or_imported(options, tmp_path):
    trace = tmp_path / "called"
    calls = [Calls(os.mkdir, str(trace)), Calls(exec, f"open({str(trace)!r}, 'w')"), Calls(torch.save, 1, str(trace))]
    torch.save(calls, tmp_path / "file", **options)
    (tmp_path / "metadata").write_bytes(pickle.dumps(calls, options.get("pickle_protocol")))
    assert len(load_saved(tmp_path / "file")) == len(load_pickle(tmp_path / "metadata")) == 3
    assert not trace.exists()
    (tmp_path / "metadata").write_bytes(b"cthis\ns\n.")  # The name `s` of the module `this`.
    load_pickle(tmp_path / "metadata")
    assert "this" not in sys.modules


def test_safetensors_of_every_width_in_a_folder_whose_name_is_not_utf_8(tmp_path):
    floats = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
    tensors = {str(dtype): MATRIX.to(dtype) for dtype in floats} | {"scalar": torch.tensor(2.0)}
    others = (torch.bool, torch.int8, torch.int16, torch.int64, torch.complex64, torch.float8_e5m2)
    unused = {str(dtype): MATRIX[0, :5].to(dtype) for dtype in others} | {"empty": torch.ones(0, 3)}
    path = tmp_path / os.fsdecode(b"caf\xe9") / "file"
    path.parent.mkdir()
    path.write_bytes(safetensors.torch.save(tensors | unused))
    assert_holds(read_tensors(path), tensors)
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(DamagedCheckpoint, match="cut short or altered"):
        read_tensors(path)


def test_a_safetensors_file_larger_than_memory(tmp_path):
    """It is sparse, and takes no room on the disk."""
    rows = 2 * os.sysconf("SC_PHYS_PAGES")
    row_bytes = os.sysconf("SC_PAGE_SIZE")
    entry = {"dtype": "U8", "shape": [rows, row_bytes], "data_offsets": [0, rows * row_bytes]}
    header = json.dumps({"weight": entry}).encode()
    with open(tmp_path / "file", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(rows * row_bytes - 1, os.SEEK_CUR)
        file.write(b"\7")
    assert read_tensors(tmp_path / "file")["weight"].read(Box((rows - 1, row_bytes - 1), (1, 1))).item() == 7


@pytest.mark.parametrize("zipped", [True, False])
def test_a_large_pickled_tensor_is_read_in_bounded_memory(zipped, tmp_path):
    torch.save(torch.ones(8192, 4096), tmp_path / "file", _use_new_zipfile_serialization=zipped)  # 134 MB.

    def read():
        stored = load_saved(tmp_path / "file")
        assert all(stored.read(box).min() == 1 for box in row_chunks(stored.shape))

    assert extra_bytes(read) < BOUND
    (tmp_path / "file").unlink()


def test_a_pickle_past_the_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr("megafp8.formats.pickles.MAX_PICKLE_BYTES", 1000)
    torch.save("x" * 1000, tmp_path / "file")
    for load in load_saved, load_pickle:
        with pytest.raises(ValueError, match="the most that is read is 1,000"):
            load(tmp_path / "file")


def test_a_flipped_bit_in_a_pickle_takes_no_memory(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(pickle.EMPTY_LIST + pickle.LONG_BINPUT + (1 << 25).to_bytes(4, "little") + pickle.STOP)
    tracemalloc.start()
    try:
        assert load_pickle(path) == [] and tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
    path.write_bytes(pickle.BINBYTES8 + (1 << 60).to_bytes(8, "little"))
    with pytest.raises(DamagedCheckpoint, match="a length in it is absurd"):
        load_pickle(path)
