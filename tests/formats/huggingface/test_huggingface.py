"""Models that `transformers` saved give its logits, and what cannot is refused by name."""

import json

import pytest
import safetensors.torch
import torch

import megafp8
from megafp8 import hub
from megafp8.checkpoint import lazy
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.huggingface.reader import read_architecture
from tests.checkpoint.models import assert_same_logits, command, edit_json, load_with_transformers, random_model

LLAMA_3 = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA_3 |= dict(original_max_position_embeddings=8192)
FAMILIES = {
    "gpt2": ("GPT2", {}),
    "gpt2 untied, exact gelu": ("GPT2", dict(activation_function="gelu", tie_word_embeddings=False)),
    "llama 2": ("Llama", dict(num_key_value_heads=4)),
    "llama 3.2": ("Llama", dict(rope_parameters=LLAMA_3, max_position_embeddings=131072, tie_word_embeddings=True)),
    "llama, biases, linear rope": (
        "Llama",
        dict(attention_bias=True, mlp_bias=True, rope_parameters=dict(rope_type="linear", factor=2.0, rope_theta=1e3)),
    ),
    "mistral": ("Mistral", dict(sliding_window=5, head_dim=12)),
    "mistral without a window": ("Mistral", dict(sliding_window=None)),
    "qwen2": ("Qwen2", dict(sliding_window=5, use_sliding_window=False)),
    "qwen2 with a window": ("Qwen2", dict(sliding_window=5, use_sliding_window=True, max_window_layers=0)),
    "qwen3": ("Qwen3", dict(head_dim=16)),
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
        (dict(model_type="mixtral"), "model_type to 'mixtral'"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(rope_parameters=dict(rope_type="yarn", factor=4.0)), "rope_type to 'yarn'"),
        (dict(rope_scaling=dict(type="dynamic", factor=4.0)), "'dynamic'"),
        (dict(rope_parameters=LLAMA_3 | dict(high_freq_factor=2.0)), "high_freq_factor"),
        (dict(attention_bias=True), "attention_bias"),
        (dict(quantization_config=dict(quant_method="awq")), "quantization_config"),
        (dict(model_type="qwen2", use_sliding_window=True, max_window_layers=1), "use_sliding_window"),
        (dict(tie_word_embeddings=True), "lm_head.weight differs"),
        (dict(hidden_size="32"), "hidden_size should be a number"),
        (dict(intermediate_size=64), r"gate_proj.weight .* \[48, 32\].* \[64, 32\]"),
        (dict(num_hidden_layers=1), "holds model.layers.1"),
        (dict(num_hidden_layers=3), "lacks model.layers.2"),
    ],
)
def test_what_cannot_be_reproduced_is_named(changes, named, llama, tmp_path):
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        megafp8.load_model(tmp_path)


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
    assert read_architecture("owner/model").kv_heads == 2
    assert mock.fetched() == {"config.json"}
    assert_same_logits("owner/model", llama)
    assert mock.fetched() == {"config.json", "tokenizer.json", *(path.name for path in mock.model.glob("model*"))}
    with pytest.raises(UserError, match="owner/modle does not exist here, and the Hugging Face Hub"):
        megafp8.load_model("owner/modle")


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert [hub.is_hub_name(name) for name in ("owner/model", "runs/model", "./a/b", "a/b/c", "a")] == [True] + [
        False
    ] * 4
