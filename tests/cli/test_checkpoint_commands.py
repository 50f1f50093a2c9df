"""`megafp8 inspect` and `megafp8 generate`, and `load_model`'s checks."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import megafp8
from megafp8.errors import UserError
from tests.checkpoint.models import NULL, command, flip_byte, random_model, refusal
from tests.checkpoint.test_format import VERSION_1
from tests.runs import config


def printed(capsys, *flags):
    capsys.readouterr()
    command(*flags)
    return capsys.readouterr().out


def test_inspect_describes_a_checkpoint_and_verify_finds_a_flipped_bit(tmp_path, capsys):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    facts = json.loads(printed(capsys, "inspect", folder, "--verify --tensors --json"))
    assert (facts["format"], facts["iteration"], facts["verified"]) == ("megafp8", 2, "every checksum")
    assert (facts["weights"], facts["exp_avg"]) == (["float32"], ["bfloat16", "float32", "float8_e4m3fn"])
    assert facts["parameters"] == sum(weight.numel() for weight in megafp8.load_model(folder).parameters())
    assert facts["tensors"]["embedding.weight"] == "float32 [67, 16]"
    assert config(facts["flags"]).model.kv_heads == 1
    flip_byte(folder / "iter_0000002/rank_00001.safetensors", -1)
    assert "TP 2" in printed(capsys, "inspect", folder)
    assert "rank_00001.safetensors is altered" in refusal(capsys, "inspect", folder, "--verify")


@pytest.mark.slow
def test_inspect_does_not_claim_checksums_that_a_format_lacks(tmp_path, capsys):
    random_model("GPT2").save_pretrained(tmp_path)
    assert "no checksums" in printed(capsys, "inspect", tmp_path, "--verify")


def test_inspect_takes_a_dataset_by_any_of_its_names(corpus, tmp_path, capsys):
    prefix = corpus.split()[1]
    for suffix in ("", ".bin", ".idx"):
        facts = json.loads(printed(capsys, "inspect", prefix + suffix, "--verify --json"))
        assert (facts["documents"], facts["token_type"], facts["largest_id"]) == (600, "uint16", 66)
    shutil.copy(f"{prefix}.idx", tmp_path / "half.idx")
    assert "half.bin" in refusal(capsys, "inspect", tmp_path / "half")
    assert "does not exist" in refusal(capsys, "inspect", tmp_path / "none")


def test_greedy_generation_is_that_of_transformers(tmp_path, capsys):
    model = random_model("Llama", eos_token_id=66)
    model.save_pretrained(tmp_path)
    theirs = model.generate(torch.tensor([[5, 9, 2]]), max_new_tokens=8, do_sample=False)[0].tolist()
    flags = "generate", tmp_path, "--device cpu --max-new-tokens 8"
    assert "has no tokenizer" in refusal(capsys, *flags)
    text = printed(capsys, *flags, NULL, "--temperature 0 --prompt", Path("5 9 2"))
    assert list(map(int, text.split())) == [token for token in theirs if token != 66]
    assert printed(capsys, *flags, NULL) == printed(capsys, *flags, NULL) != printed(capsys, *flags, NULL, "--seed 2")


@pytest.mark.parametrize("tokens", [[1, 2], [[1.0]], [[67]], [[-1]], [[0] * 17]], ids=str)
def test_a_loaded_model_refuses_bad_token_ids(tokens, tmp_path):
    random_model("GPT2").save_pretrained(tmp_path)
    with pytest.raises(UserError):
        megafp8.load_model(tmp_path)(torch.tensor(tokens))
