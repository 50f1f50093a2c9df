"""Models that `transformers` saved give its logits, and what cannot is refused by name."""

import json
import os

import pytest
import safetensors.torch
import torch

import megafp8
from megafp8 import hub
from megafp8.checkpoint import lazy
from megafp8.checkpoint.architecture import reconciled
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.formats.huggingface.reader import read_description
from tests.checkpoint.models import (
    assert_same_logits,
    command,
    edit_json,
    load_with_transformers,
    random_model,
    refusal,
)
from tests.runs import config

LLAMA_3 = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA_3 |= dict(original_max_position_embeddings=8192)
SHORT = dict(original_max_position_embeddings=64, low_freq_factor=0.5, high_freq_factor=6.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8, rope_theta=20.0)
FULL, SLIDING = "full_attention", "sliding_attention"
FAMILIES = {
    "gpt2": ("GPT2", {}),
    "gpt2 untied, exact gelu": ("GPT2", dict(activation_function="gelu", tie_word_embeddings=False)),
    "llama 2": ("Llama", dict(num_key_value_heads=4)),
    "llama 3.2": ("Llama", dict(rope_parameters=LLAMA_3, max_position_embeddings=131072, tie_word_embeddings=True)),
    "llama 3 rope from a short context": ("Llama", dict(rope_parameters=LLAMA_3 | SHORT, head_dim=32)),
    "llama 3 rope with no blend": ("Llama", dict(rope_parameters=LLAMA_3 | SHORT | dict(high_freq_factor=0.5))),
    "llama, biases, linear rope": (
        "Llama",
        dict(attention_bias=True, mlp_bias=True, rope_parameters=dict(rope_type="linear", factor=2.0, rope_theta=1e3)),
    ),
    "mistral": ("Mistral", dict(sliding_window=5, head_dim=12)),
    "mistral without a window": ("Mistral", dict(sliding_window=None)),
    "qwen2": ("Qwen2", dict(sliding_window=5, use_sliding_window=False)),
    "qwen2 with a window": ("Qwen2", dict(sliding_window=5, use_sliding_window=True, max_window_layers=0)),
    "qwen3": ("Qwen3", dict(head_dim=16)),
    "qwen2, yarn, a window in the last layer": (
        "Qwen2",
        dict(rope_parameters=YARN, sliding_window=5, use_sliding_window=True, max_window_layers=1),
    ),
    "qwen3, a window in the first layer": (
        "Qwen3",
        dict(head_dim=16, sliding_window=5, use_sliding_window=True, layer_types=[SLIDING, FULL]),
    ),
    "yarn, sharper": ("Llama", dict(rope_parameters=YARN | dict(attention_factor=1.5, truncate=False))),
    "yarn, softer": ("Llama", dict(rope_parameters=YARN | dict(attention_factor=0.7, beta_fast=1, beta_slow=0.1))),
    "yarn, a pair of scales": ("Llama", dict(rope_parameters=YARN | dict(mscale=0.7, mscale_all_dim=2.0))),
    "ministral": ("Ministral", dict(sliding_window=5, layer_types=[FULL, SLIDING])),
    "smollm3": ("SmolLM3", dict(no_rope_layers=[1, 0])),
    "smollm3, biases, yarn, a window": (
        "SmolLM3",
        dict(no_rope_layers=[0, 1], attention_bias=True, mlp_bias=True, rope_parameters=YARN)
        | dict(sliding_window=5, use_sliding_window=True, tie_word_embeddings=False),
    ),
}


@pytest.fixture
def llama(tmp_path):
    model = random_model("Llama")
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("case", FAMILIES)
def test_a_family_gives_its_logits_after_import_and_after_export(case, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "CHUNK", 200)
    model = random_model(FAMILIES[case][0], **FAMILIES[case][1])
    model.save_pretrained(tmp_path / "theirs", max_shard_size="30KB")
    assert_same_logits(tmp_path / "theirs", model)
    command("convert", tmp_path / "theirs", tmp_path / "ours", "--to hf --max-shard-gb 3e-5")
    assert len(list((tmp_path / "ours").glob("model-*.safetensors"))) > 2
    assert_same_logits(tmp_path / "theirs", load_with_transformers(tmp_path / "ours"))


@pytest.mark.parametrize(("shards", "zipped"), [(1, True), (2, True), (1, False)])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_pickled_weights(family, shards, zipped, tmp_path):
    model = random_model(family)
    model.config.save_pretrained(tmp_path)
    tensors = model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    names = [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)] if shards > 1 else ["pytorch_model.bin"]
    places = {key: names[index % shards] for index, key in enumerate(tensors)}
    for name in names:
        part = {key: tensor for key, tensor in tensors.items() if places[key] == name}
        torch.save(part, tmp_path / name, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_that_an_editor_saved_again(encoding, llama, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_same_logits(tmp_path, llama)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(model_type="olmoe"), "model_type to 'olmoe'"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(rope_parameters=dict(rope_type="longrope", factor=4.0)), "rope_type to 'longrope'"),
        (dict(rope_scaling=dict(type="dynamic", factor=4.0)), "'dynamic'"),
        (dict(rope_parameters=LLAMA_3 | dict(high_freq_factor=0.5)), "high_freq_factor"),
        (dict(attention_bias=True), "attention_bias"),
        (dict(quantization_config=dict(quant_method="awq")), "quantization_config sets quant_method to 'awq'"),
        (dict(tie_word_embeddings=True), "lm_head.weight differs"),
        (dict(hidden_size="32"), "hidden_size should be a number"),
        (dict(intermediate_size=64), r"gate_proj.weight .* \[48, 32\].* \[64, 32\]"),
        (dict(num_hidden_layers=1), "holds model.layers.1"),
        (dict(num_hidden_layers=3), "lacks model.layers.2"),
        (dict(num_hidden_layers=10_000), "lacks model.layers.2.mlp"),
        (dict(num_hidden_layers=10**9), "num_hidden_layers should be at most 10,000"),
        (dict(hidden_size=10**30), "hidden_size should be at most 2,147,483,647"),
        (dict(rms_norm_eps=10**400), "rms_norm_eps should be a number"),
        (dict(num_attention_heads=10**9, head_dim=10**9), r"q_proj.weight .* \[32, 32\]"),
        (dict(attention_dropout=1), "attention_dropout should be at least 0 and below 1"),
        (dict(rope_parameters=dict(full_attention=dict(rope_theta=1e6))), "sets rope_parameters"),
        (dict(transformers_weights="other.safetensors"), "sets transformers_weights"),
    ],
)
def test_what_cannot_be_reproduced_is_named(changes, named, llama, tmp_path):
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        megafp8.load_model(tmp_path)


def test_a_tied_head_is_compared_to_its_last_row(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "CHUNK", 200)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    head = llama.lm_head.weight.copy_(llama.model.embed_tokens.weight)
    safetensors.torch.save_file(llama.state_dict(), tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, llama)
    head[-1, -1] += 1e-6
    safetensors.torch.save_file(llama.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lm_head.weight differs"):
        megafp8.load_model(tmp_path)


def test_two_values_for_one_tensor_are_refused(llama, tmp_path):
    safetensors.torch.save_file(llama.state_dict() | {"norm.weight": torch.ones(32)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"holds norm.weight"):
        megafp8.load_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    safetensors.torch.save_file(llama.state_dict(), tmp_path / "a.safetensors")
    safetensors.torch.save_file({"model.norm.weight": torch.ones(32)}, tmp_path / "b.safetensors")
    index = {"weight_map": {"model.norm.weight": "a.safetensors", "other": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=r"b.safetensors and a.safetensors hold different values for model.norm"):
        megafp8.load_model(tmp_path)


def test_what_is_not_read_is_named(llama, tmp_path):
    assert open_checkpoint(str(tmp_path)).notes == ()
    edit_json(tmp_path / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    for name in ("model.safetensors.index.json", "adapter_config.json"):
        (tmp_path / name).write_text("{}")
    shards, adapter, code = open_checkpoint(str(tmp_path)).notes
    assert "index.json and its shards" in shards and "adapter_config.json" in adapter and "auto_map" in code


def test_an_entry_that_does_not_fill_its_bytes_is_refused(llama, tmp_path, capsys):
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"F16"', 1))
    assert "model.safetensors is cut short or altered" in refusal(capsys, "inspect --verify", tmp_path)


def test_a_description_that_is_too_large_or_too_deep_is_refused(llama, tmp_path):
    (tmp_path / "config.json").write_text('{"a":' * 100_000)
    with pytest.raises(UserError, match=r"config.json is cut short or altered"):
        megafp8.load_model(tmp_path)
    os.truncate(tmp_path / "config.json", 10**11)
    with pytest.raises(UserError, match="at most 100,000,000"):
        megafp8.load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "flags", "expected", "note"),
    [
        ("Llama", {}, "--use-checkpoint-args", (0, 0), "--hidden-dropout is 0.0, as in the checkpoint"),
        ("Llama", dict(attention_dropout=0.25), "--use-checkpoint-args --hidden-dropout 0.5", (0.5, 0.25), "replaces"),
        ("GPT2", dict(resid_pdrop=0.2, attn_pdrop=0.3), "--use-checkpoint-args", (0.2, 0.3), "embd_pdrop 0.1"),
        ("GPT2", dict(attn_pdrop=0), "--ffn-hidden-size 48", (0.1, 0.1), "0.1 by default, but 0.0 in the checkpoint"),
    ],
)
def test_the_checkpoint_s_arguments_include_its_dropout(family, settings, flags, expected, note, tmp_path):
    random_model(family, **settings).save_pretrained(tmp_path)
    given = config("--num-layers 2 --hidden-size 32 --num-attention-heads 4", flags)
    settled = reconciled(given, open_checkpoint(str(tmp_path)))
    assert (settled.random.hidden_dropout, settled.random.attention_dropout) == expected
    assert note in " ".join(settled.notes)


def test_quantised_weights_are_refused(llama, tmp_path):
    tensors = llama.state_dict() | {"lm_head.weight": torch.zeros(67, 32, dtype=torch.int8)}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lm_head.weight .* quantised"):
        megafp8.load_model(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "model-00002-of-*"])
@pytest.mark.parametrize("kept", [None, 0, 0.01, 0.9])
def test_a_missing_or_cut_file_is_named(name, kept, tmp_path):
    random_model("Llama").save_pretrained(tmp_path, max_shard_size="30KB")
    (path,) = tmp_path.glob(name)
    data = path.read_bytes()
    path.unlink() if kept is None else path.write_bytes(data[: int(kept * len(data))])
    with pytest.raises(DamagedCheckpoint, match=path.name):
        megafp8.load_model(tmp_path)


def test_a_git_lfs_pointer_is_explained(llama, tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(UserError, match="git lfs pull"):
        megafp8.load_model(tmp_path)


@pytest.mark.parametrize("shard_size", ["1GB", "30KB"])
def test_a_hub_name_fetches_only_what_is_needed(shard_size, mock_hub):
    mock, llama = mock_hub, random_model("Llama")
    llama.save_pretrained(mock.model, max_shard_size=shard_size)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "tokenizer.json", "tokenizer.model"):
        (mock.model / name).touch()
    assert read_description("owner/model").model.kv_heads == 2
    assert mock.fetched() == {"config.json"}
    assert_same_logits("owner/model", llama)
    small = "config.json", "generation_config.json", "tokenizer.json"
    assert mock.fetched() == {*small, *(path.name for path in mock.model.glob("model*"))}
    with pytest.raises(UserError, match="owner/modle does not exist here, and the Hugging Face Hub"):
        megafp8.load_model("owner/modle")


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert [hub.is_hub_name(name) for name in ("owner/model", "runs/model", "./a/b", "a/b/c", "a")] == [True] + [
        False
    ] * 4
