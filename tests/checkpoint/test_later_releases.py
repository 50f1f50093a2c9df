"""What a later release may write is refused by name, and is never taken for damage or for something known."""

import argparse
import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch

from megafp8.checkpoint import manifest
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.detect import open_checkpoint
from tests.checkpoint.models import command, refusal


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(next((Path(__file__).parent / "version_2").glob("iter_*")), tmp_path / "step")


def change(step, keys, **values):
    content = manifest.read(step)
    reduce(getitem, keys.split(), content).update(values)
    (step / manifest.NAME).write_bytes(manifest.encode(content))


def assert_refused(folder, message):
    with pytest.raises(UserError, match=message) as refused:
        open_checkpoint(str(folder))
    assert not isinstance(refused.value, DamagedCheckpoint)  # A run would fall back from that, and leave it behind.


def test_a_later_version_needs_no_other_key(step):
    (step / manifest.NAME).write_text(json.dumps({"format": "megafp8", "version": manifest.VERSION + 1}))
    assert_refused(step, f"format version {manifest.VERSION + 1}, .* Upgrade")


@pytest.mark.parametrize("keys", ["layout", "tensors embedding.weight"])
def test_a_later_field_of_the_tensors(keys, step):
    change(step, keys, novelty=1)
    assert_refused(step, "has the field 'novelty', .* Upgrade")


@pytest.mark.parametrize("place", ["model position_embedding_type", "model normalization", "tokenizer tokenizer_type"])
def test_a_later_choice(place, step):
    section, name = place.split()
    change(step, section, **{name: "novelty"})
    assert_refused(step, f"has the {name} 'novelty', .* Upgrade")


@pytest.mark.parametrize("values", [{"novelty": 1}, {"lr_decay_style": "novelty"}])
def test_an_export_names_a_later_schedule(values, step, tmp_path, capsys):
    change(step, "progress extras schedule config", **values)
    assert "'novelty', which this megafp8 does not know" in refusal(
        capsys, "convert --to megatron", step, tmp_path / "o"
    )


def test_later_versions_of_megatron_s_format(step, tmp_path):
    command("convert --to megatron", step, tmp_path / "out")
    (folder,) = (tmp_path / "out").glob("iter_*")
    index = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(index.replace(b"common_state/", b"unused_state/"))
    with torch.serialization.safe_globals([argparse.Namespace]):
        common = torch.load(folder / "common.pt")
    torch.save(common | {"checkpoint_version": 3.1}, folder / "common.pt")
    assert "its checkpoint_version is 3.1, and it is read as 3.0" in open_checkpoint(str(folder)).notes
    torch.save(common | {"checkpoint_version": 4.0}, folder / "common.pt")
    assert_refused(folder, "checkpoint_version 4.0, .* Upgrade")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend_version": 2}))
    assert_refused(folder, "sets sharded_backend_version to 2")
