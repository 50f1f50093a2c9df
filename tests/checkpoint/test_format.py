"""A checkpoint of format version 1 opens whole in every later release. Never write `version_1/` again."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch

from megafp8.errors import DamagedCheckpoint
from megafp8.formats.detect import open_checkpoint
from tests.checkpoint.models import flip_byte
from tests.runs import relative_error, rows, stored_state, train

VERSION_1 = Path(__file__).parent / "version_1"
# It is step 2 of this run, at TP 2. `expected.safetensors` has what the ranks' buffers then held.
FLAGS = """--seq-length 16 --micro-batch-size 2 --train-iters 3 --lr 3e-3 --eval-iters 0 --device cpu --mock-data --bf16
    --fp8-format hybrid --fp8-amax-history-len 2 --use-precision-aware-optimizer --exp-avg-dtype fp8
    --exp-avg-sq-dtype fp8 --hidden-dropout 0 --attention-dropout 0"""


def test_every_tensor_and_the_tokenizer_are_as_they_were_saved():
    checkpoint, state = open_checkpoint(str(VERSION_1)), stored_state(VERSION_1)
    expected = safetensors.torch.load_file(VERSION_1 / "expected.safetensors")
    assert checkpoint.verify() and state.keys() == expected.keys()
    for name, tensor in expected.items():  # A moment's decoding takes a logarithm, whose last bit may vary.
        assert relative_error(state[name], tensor) <= (1e-6 if "/" in name else 0), name
    assert checkpoint.tokenizer()[1].encode("abc") == [3]


def test_a_run_goes_on_from_it(tmp_path):
    train(FLAGS, "--use-checkpoint-args --load", VERSION_1, "--metrics-file", tmp_path / "metrics")
    (row,) = rows(tmp_path / "metrics")
    assert (row["iteration"], row["consumed_samples"], row["learning_rate"]) == (3, 6, pytest.approx(1e-3))
    assert row["lm_loss"] == pytest.approx(5.3962, rel=2e-3)  # BF16 rounds otherwise at another layout.


def test_the_documented_format_can_be_read_without_megafp8():
    folder = VERSION_1 / "iter_0000002"
    stored = json.loads((folder / "manifest.json").read_text())["tensors"]["layers.0.down.weight"]
    whole = torch.full(stored["shape"], torch.nan)
    for file, offset, (row, column), (height, width), crc32 in stored["boxes"]:
        box = safetensors.torch.load_file(folder / file)[f"layers.0.down.weight@{row},{column}"]
        assert zlib.crc32((folder / file).read_bytes()[offset : offset + box.nbytes]) == crc32
        whole[row : row + height, column : column + width] = box
    assert torch.equal(whole, safetensors.torch.load_file(VERSION_1 / "expected.safetensors")["layers.0.down.weight"])


def test_an_altered_tokenizer_is_named(tmp_path):
    flip_byte(shutil.copytree(VERSION_1, tmp_path / "copy") / "iter_0000002/tokenizer/merges.txt", 0)
    with pytest.raises(DamagedCheckpoint, match=r"merges\.txt is altered"):
        open_checkpoint(str(tmp_path / "copy"))
