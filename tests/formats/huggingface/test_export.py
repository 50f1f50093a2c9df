"""`megafp8 convert` writes what `transformers` reads as the same model and tokenizer, or nothing."""

import json

import pytest
import safetensors.torch
import torch

from megafp8.config import TokenizerConfig
from megafp8.formats.detect import open_checkpoint
from megafp8.tokenizer.tokenizers import build_tokenizer
from tests import engines
from tests.checkpoint.models import assert_same_logits, command, load_with_transformers, random_model, refusal, save
from tests.runs import GPT, LLAMA
from tests.tokenizer.test_tokenizers import PROSE, configs

__all__ = ["configs"]  # A fixture.
TIED = LLAMA.replace("--untie-embeddings-and-output-weights", "")


def saved_with_random_weights(folder, *flags):
    run = engines.build(*flags, "--kernels reference")
    engines.set_weights(run, engines.random_weights(run))
    save(run, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        LLAMA,
        TIED,
        f"{LLAMA} --rotary-interleaved",
        f"{TIED} --rotary-interleaved --add-qkv-bias",
        f"{LLAMA} --rotary-interleaved --qk-layernorm --kv-channels 16 --window-size 3,0",
        f"{LLAMA} --apply-layernorm-1p --rotary-seq-len-interpolation-factor 2",
        f"{LLAMA} --position-embedding-type yarn --rotary-scaling-factor 4 --rotary-interleaved --use-rope-scaling",
        f"{LLAMA} --no-rope-freq 2 --window-size 3,0 --fp32-residual-connection",
        f"{LLAMA} --no-rope-freq 3 --window-size 3,0 --window-attn-skip-freq 1",
        f"{GPT} --apply-layernorm-1p",
        f"{GPT} --disable-bias-linear --squared-relu",
    ],
    ids=lambda flags: flags[-30:],
)
def test_transformers_gives_the_logits_of_our_model(flags, corpus, tmp_path):
    saved_with_random_weights(tmp_path / "ours", flags, corpus)
    command("convert", tmp_path / "ours", tmp_path / "hf", "--to hf")
    assert_same_logits(tmp_path / "ours", load_with_transformers(tmp_path / "hf"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{LLAMA} --rotary-percent 0.5", "--rotary-percent 0.5"),
        (f"{LLAMA} --normalization LayerNorm", "--normalization LayerNorm"),
        (f"{LLAMA} --qk-layernorm --no-rope-freq 2", "Qwen3, cannot reproduce --no-rope-freq"),
        (f"{GPT} --group-query-attention", "--group-query-attention"),
    ],
    ids=lambda flags: flags[-20:],
)
def test_a_model_of_no_family_is_refused(flags, named, corpus, tmp_path, capsys):
    saved_with_random_weights(tmp_path / "ours", flags, corpus)
    assert named in refusal(capsys, "convert", tmp_path / "ours", tmp_path / "hf")
    assert not (tmp_path / "hf").exists()


def test_dtype_rounds_and_refuses_an_overflow(tmp_path, capsys):
    model = random_model("Llama")
    model.model.layers[1].mlp.up_proj.weight[3, 4] = -70000
    model.save_pretrained(tmp_path / "in")
    message = refusal(capsys, "convert", tmp_path / "in", tmp_path / "out", "--dtype fp16")
    assert "model.layers.1.mlp.up_proj.weight holds 70000, which overflows" in message
    assert not (tmp_path / "out").exists()
    command("convert", tmp_path / "in", tmp_path / "out", "--dtype bf16")
    written = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert all(torch.equal(written[key], tensor.bfloat16()) for key, tensor in model.state_dict().items())
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    model.lm_head.weight[0, 0] = torch.nan
    model.save_pretrained(tmp_path / "in")
    assert "lm_head.weight holds nan" in refusal(capsys, "convert", tmp_path / "in", tmp_path / "nan")


def test_converting_nothing_or_over_something_is_an_error(tmp_path, capsys):
    source, out = tmp_path / "in", tmp_path / "out"
    assert "does not exist" in refusal(capsys, "convert", source, out)
    source.mkdir()
    assert "holds no checkpoint" in refusal(capsys, "convert", source, out)
    random_model("Llama").save_pretrained(source)
    before = {path: path.read_bytes() for path in source.iterdir()}
    assert "never overwritten" in refusal(capsys, "convert", source, source)
    assert "Cannot write" in refusal(capsys, "convert", source, source / "config.json" / "out")
    assert not out.exists() and before == {path: path.read_bytes() for path in source.iterdir()}


@pytest.mark.parametrize("family", ["sentencepiece", "gpt2", "hf", "tiktoken"])
def test_the_exported_tokenizer_gives_the_same_ids(family, configs, tmp_path):
    from transformers import AutoTokenizer

    ours = build_tokenizer(TokenizerConfig(**configs[family]))
    named = [word for key, value in configs[family].items() for word in (f"--{key.replace('_', '-')}", value)]
    random_model("Llama", vocab_size=ours.vocab_size).save_pretrained(tmp_path / "in")
    command("convert", tmp_path / "in", tmp_path / "out", *named)
    theirs, again = AutoTokenizer.from_pretrained(tmp_path / "out"), open_checkpoint(str(tmp_path / "out")).tokenizer()
    for text in (PROSE[:5000], "  two  spaces \n\ttab", "naïve 東京 😀"):
        assert theirs(text)["input_ids"] == ours.encode(text) == again[1].encode(text)
    assert theirs.eos_token_id == ours.eod == json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"]


def test_a_linked_folder_on_a_new_disk_takes_an_export(tmp_path):
    (model := random_model("Llama")).save_pretrained(tmp_path / "source")
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    (tmp_path / "link").symlink_to("disk")
    command("convert", tmp_path / "source", tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk/lost+found").is_dir()
    assert_same_logits(tmp_path / "disk", model)


def test_a_file_that_appears_during_an_export_is_not_overwritten(tmp_path, monkeypatch, capsys):
    random_model("Llama").save_pretrained(tmp_path / "source")
    theirs = tmp_path / "dest/config.json"
    monkeypatch.setattr("megafp8.formats.huggingface.export.write_tensors", lambda *_: theirs.write_text("mine"))
    assert "is in use" in refusal(capsys, "convert", tmp_path / "source", tmp_path / "dest")
    assert list(theirs.parent.iterdir()) == [theirs] and theirs.read_text() == "mine"
