"""Whatever `config.json` says is honoured as `transformers` honours it, refused, or named in a note."""

import json

import pytest

import megafp8
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from tests.checkpoint.models import NULL, assert_same_logits, command, edit_json, load_with_transformers, random_model

FULL, SLIDING = "full_attention", "sliding_attention"
LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=1e4)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8, rope_theta=20.0)
WINDOW = dict(sliding_window=4, head_dim=8)
QWEN_WINDOW = dict(sliding_window=4, use_sliding_window=True)


def saved(folder, family, **changes):
    random_model(family).save_pretrained(folder)
    edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("family", "changes", "noted"),
    [
        ("Mistral", WINDOW | dict(layer_types=[FULL, FULL]), None),
        ("Mistral", WINDOW | dict(layer_types=[SLIDING, SLIDING], model_type="ministral"), None),
        ("Mistral", dict(layer_types=[FULL, SLIDING], sliding_window=4, head_dim=8), None),
        ("Qwen2", QWEN_WINDOW | dict(layer_types=None, max_window_layers=2), None),
        ("Qwen2", QWEN_WINDOW | dict(layer_types=[SLIDING, SLIDING]), None),
        ("Qwen2", QWEN_WINDOW | dict(layer_types=None, max_window_layers=1), None),
        ("Qwen3", QWEN_WINDOW | dict(layer_types=[SLIDING, FULL]), None),
        ("Qwen2", dict(rope_parameters=None, rope_theta=20.0, rope_scaling=dict(type="yarn", factor=4.0)), None),
        ("Qwen3", dict(rope_parameters=YARN | dict(factor=None), max_position_embeddings=24), None),
        ("Qwen3", dict(rope_parameters=YARN | dict(mscale=3.0, mscale_all_dim=0, beta_fast=0, truncate=None)), None),
        ("Qwen3", dict(rope_parameters=YARN | dict(mscale=3.0, mscale_all_dim=1.0, attention_factor=1.0)), None),
        ("Qwen3", dict(rope_parameters=YARN | dict(attn_factor=0.9)), "rope_parameters sets attn_factor to 0.9"),
        ("SmolLM3", dict(no_rope_layers=None, no_rope_layer_interval=2, rope_parameters=None), None),
        ("SmolLM3", QWEN_WINDOW | dict(no_rope_layers=[0, 1], layer_types=None), None),
        ("GPT2", dict(num_attention_heads=2), None),
        ("Llama", dict(rope_parameters=None, rope_scaling=dict(type="linear", factor=2.0), rope_theta=50.0), None),
        ("Llama", dict(rope_parameters=LLAMA_3, max_position_embeddings=32), None),
        ("Llama", dict(rope_parameters=LLAMA_3, original_max_position_embeddings=32), None),
        (
            "Llama",
            dict(
                rope_parameters=LLAMA_3 | dict(original_max_position_embeddings=99), original_max_position_embeddings=32
            ),
            "rope_parameters sets original_max_position_embeddings to 99",
        ),
        ("Llama", dict(rope_theta=50.0), "sets rope_theta to 50.0"),
        ("Llama", dict(rope_scaling=LLAMA_3 | dict(rope_theta=50.0)), "sets rope_parameters to"),
        ("Llama", dict(rope_parameters=dict(rope_theta=50.0, beta_fast=32)), "rope_parameters sets beta_fast to 32"),
        ("Llama", dict(scale_emb=12, use_rope=False), "sets scale_emb to 12, use_rope to False, which"),
        ("Llama", dict(rope_interleaved=True), "sets rope_interleaved to True"),
        ("Llama", dict(sliding_window=4), "sets sliding_window to 4"),
        ("Llama", dict(architectures=["LlamaBidirectionalModel"]), "sets architectures to ['LlamaBidi"),
        ("Llama", {f"key_{n}": n for n in range(1000)}, "key_19 to 19, and 980 more"),
    ],
)
def test_the_logits_are_those_of_transformers_and_what_is_left_out_is_named(family, changes, noted, tmp_path):
    saved(tmp_path, family, **changes)
    assert_same_logits(tmp_path, load_with_transformers(tmp_path))
    assert [noted in note for note in open_checkpoint(str(tmp_path)).notes] == ([True] if noted else [])


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("Mistral", WINDOW | dict(layer_types=[SLIDING]), "layer_types .* each of 2 layers"),
        ("Mistral", WINDOW | dict(layer_types=["chunked_attention"] * 2), "layer_types"),
        ("SmolLM3", dict(sliding_window=4, layer_types=[SLIDING, FULL]), "layer_types .* use_sliding_window"),
        ("SmolLM3", dict(no_rope_layers=[1]), "no_rope_layers should be a list with 0 or 1 for each of 2 layers"),
        ("Qwen3", dict(rope_parameters=YARN | dict(factor=0.5)), "--rotary-scaling-factor must be at least 1"),
        ("Qwen3", dict(rope_parameters=YARN | dict(factor=1, attention_factor=2.0)), "attention_factor"),
        ("Qwen3", dict(rope_parameters=YARN | dict(beta_fast=0.5)), "--yarn-beta-fast must be at least"),
        ("Qwen3", dict(rope_parameters=YARN | dict(mscale="1")), "mscale should be a number"),
        ("Llama", dict(per_layer_config={"1": dict(rms_norm_eps=0.1)}), "per_layer_config"),
        ("Llama", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("Llama", dict(rope_parameters=dict(partial_rotary_factor=0.5)), "partial_rotary_factor"),
    ],
)
def test_what_would_give_other_logits_is_refused(family, changes, named, tmp_path):
    saved(tmp_path, family, **changes)
    with pytest.raises(UserError, match=named):
        megafp8.load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Llama", dict(_name_or_path="a/b", architectures=["LLaMAForCausalLM"], max_sequence_length=2048)),
        ("Llama", dict(is_llama_config=True, rope_interleaved=False, rope_scaling=None, rope_theta=10000)),
        ("Mistral", dict(sliding_window=None, torch_dtype="bfloat16", unsloth_version="2024.9", attention_bias=False)),
        ("Qwen2", dict(sliding_window=32768, max_window_layers=24, use_mrope=False)),
        ("Qwen3", dict(sliding_window=None, rope_scaling=None)),
        ("Qwen3", dict(rope_parameters=YARN)),
        ("Ministral", dict(layer_types=[FULL, SLIDING], architectures=["MistralForCausalLM"])),
        ("SmolLM3", dict(max_window_layers=28, no_rope_layers=[1, 0], pretraining_tp=2, rope_scaling=None)),
        ("GPT2", dict(n_ctx=16, n_special=0, _num_labels=1, task_specific_params={"text-generation": {}})),
    ],
)
def test_the_keys_of_published_models_and_of_our_exports_need_no_note(family, changes, tmp_path):
    saved(tmp_path / "in", family, **changes)
    command("convert", tmp_path / "in", tmp_path / "out")
    assert open_checkpoint(str(tmp_path / "in")).notes == open_checkpoint(str(tmp_path / "out")).notes == ()


@pytest.mark.parametrize(
    ("family", "rates"),
    [("Llama", dict(attention_dropout=0.25)), ("GPT2", dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.25))],
)
def test_dropout_reaches_the_export(family, rates, tmp_path):
    saved(tmp_path / "in", family, **rates)
    command("convert", tmp_path / "in", tmp_path / "out")
    assert rates.items() <= json.loads((tmp_path / "out/config.json").read_text()).items()


@pytest.mark.parametrize(("stated", "positions"), [(8, 32), (40, 40)])
def test_yarn_gives_the_model_its_longer_context(stated, positions, tmp_path):
    saved(tmp_path, "Qwen2", rope_parameters=YARN, max_position_embeddings=stated)
    assert open_checkpoint(str(tmp_path)).model.max_position_embeddings == positions


def test_every_way_in_shows_the_note(corpus, tmp_path, capsys):
    source = tmp_path / "in"
    saved(source, "Llama", scale_emb=12)
    for action in (
        lambda: megafp8.load_model(source),
        lambda: command("inspect", source),
        lambda: command("convert", source, tmp_path / "out"),
        lambda: command("average", source, source, "--output", tmp_path / "mean"),
        lambda: command("generate", source, NULL, "--prompt 1 --max-new-tokens 1"),
        lambda: command("eval", source, "--seq-length 16 --limit 1", corpus.partition(" --split")[0]),
        lambda: command("plan --seq-length 16 --gpus 1 --gpu h100 --model", source),
    ):
        capsys.readouterr()
        action()
        assert "scale_emb to 12" in "".join(capsys.readouterr())
