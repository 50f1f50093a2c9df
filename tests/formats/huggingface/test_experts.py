"""Mixtral, Qwen2-MoE, Qwen3-MoE and GLM-4.5 compute here what they do in `transformers`, read and written."""

import json

import pytest
import safetensors.torch
import torch

from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from tests import engines
from tests.checkpoint.models import (
    NULL,
    RUN,
    assert_same_logits,
    command,
    edit_json,
    load_with_transformers,
    random_model,
    refusal,
)
from tests.formats.huggingface.test_export import saved_with_random_weights
from tests.formats.huggingface.test_fp8 import decoded_by_transformers, stored_tensors
from tests.runs import GPT, LLAMA, assert_identical, relative_error, stored_state

_NARROW = dict(moe_intermediate_size=16, num_experts_per_tok=2)
_GROUPS = dict(n_routed_experts=12, num_experts_per_tok=4, n_group=4, topk_group=2, routed_scaling_factor=2.5)
SETTINGS = {
    "Mixtral": dict(num_local_experts=4),
    "Qwen2Moe": _NARROW | dict(num_experts=6, shared_expert_intermediate_size=24, decoder_sparse_step=2),
    "Qwen3Moe": _NARROW | dict(num_experts=8, norm_topk_prob=True, head_dim=16),
    "Glm4Moe": _NARROW | _GROUPS | dict(n_shared_experts=2, head_dim=8, attention_bias=True, use_qk_norm=True),
}
MIXTURE = f"{LLAMA} --num-experts 4 --moe-ffn-hidden-size 16"
SHARED = "--moe-shared-expert-intermediate-size 32"
SIGMOID = f"{MIXTURE} {SHARED} --moe-router-score-function sigmoid"


def saved(folder, family, dtype=torch.float32, **settings):
    model = random_model(family, **SETTINGS[family] | settings).to(dtype)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = 0.2 * torch.randn(module.num_experts, generator=torch.manual_seed(0))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", SETTINGS)
def test_logits_and_gradients_after_import_and_export(family, corpus, tmp_path):
    model = saved(tmp_path / "in", family)
    command("convert", tmp_path / "in", tmp_path / "out", "--max-shard-gb 2e-5")
    assert_identical(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "in"))
    source, export = (open_checkpoint(str(tmp_path / name)) for name in ("in", "out"))
    assert source.model == export.model and source.notes == export.notes == ()
    assert_same_logits(tmp_path / "in", model)
    theirs = load_with_transformers(tmp_path / "out").requires_grad_()
    assert_same_logits(tmp_path / "in", theirs)

    run = engines.build(RUN, corpus, NULL, "--micro-batch-size 4 --pretrained-checkpoint", tmp_path / "in")
    (batch,) = engines.next_batch(run)
    logits = theirs(torch.tensor(batch.tokens).long()).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(batch.labels).long().flatten()).backward()
    for parameter in theirs.parameters():  # Saved in the weights' place, the gradients get our names.
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    wanted, ours = stored_state(tmp_path / "gradients"), engines.gradients(run, engines.step(run, apply=False))
    assert {name.rpartition(".")[2] for name in wanted.keys() - ours.keys()} <= {"expert_bias"}
    errors = {name: relative_error(ours[name], wanted[name]) for name in ours if wanted[name].any() or ours[name].any()}
    print(f"{family}: largest error of a gradient {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < 1e-5} == {}


@pytest.mark.parametrize(
    ("family", "settings", "edits"),
    [
        ("Mixtral", dict(sliding_window=4, tie_word_embeddings=True), dict(rope_parameters=None, rms_norm_eps=1e-2)),
        ("Qwen2Moe", dict(qkv_bias=False, norm_topk_prob=True, use_sliding_window=True, sliding_window=4), {}),
        ("Qwen3Moe", dict(mlp_only_layers=[1], norm_topk_prob=False, num_experts_per_tok=1), dict(num_experts=8)),
        ("Qwen3Moe", dict(use_sliding_window=True, sliding_window=4), {}),
        ("Glm4Moe", dict(n_group=1, topk_group=1, first_k_dense_replace=0), dict(rope_parameters=None)),
        ("Glm4Moe", dict(n_group=2, num_experts_per_tok=1, norm_topk_prob=False, partial_rotary_factor=1.0), {}),
    ],
)
def test_other_settings_are_read_and_written(family, settings, edits, tmp_path):
    saved(tmp_path / "in", family, **settings)
    edit_json(tmp_path / "in/config.json", **edits)
    command("convert", tmp_path / "in", tmp_path / "out")
    assert open_checkpoint(str(tmp_path / "in")).notes == ()
    for name in "in", "out":
        assert_same_logits(tmp_path / "in", load_with_transformers(tmp_path / name))


@pytest.mark.parametrize(
    ("family", "edits", "named"),
    [
        ("Mixtral", dict(num_experts_per_tok=1), "would not learn"),
        ("Mixtral", dict(num_experts_per_tok=5), "exceeds --num-experts 4"),
        ("Mixtral", dict(num_local_experts=10**9), "num_local_experts should be at most"),
        ("Mixtral", dict(num_local_experts=3), "gate.weight .* has shape"),
        ("Qwen2Moe", dict(decoder_sparse_step=1), "lacks model.layers.0.mlp.gate.weight"),
        ("Qwen2Moe", dict(use_sliding_window=True, sliding_window=4, layer_types=None), "use_sliding_window"),
        ("Qwen3Moe", dict(attention_bias=True), "attention_bias"),
        ("Qwen3Moe", dict(mlp_only_layers="0"), "mlp_only_layers"),
        ("Glm4Moe", dict(norm_topk_prob=False), "norm_topk_prob"),
        ("Glm4Moe", dict(num_experts_per_tok=6), "topk_group .* best 2 experts"),
    ],
)
def test_what_would_give_other_logits_is_refused(family, edits, named, tmp_path):
    saved(tmp_path, family)
    edit_json(tmp_path / "config.json", **edits)
    with pytest.raises(UserError, match=named):
        open_checkpoint(str(tmp_path))


def test_glm_s_prediction_layers_are_skipped_with_a_note(tmp_path):
    saved(tmp_path, "Glm4Moe", num_hidden_layers=3)
    edit_json(tmp_path / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    (note,) = open_checkpoint(str(tmp_path)).notes
    assert "tensors from layer 2 on, which predict further tokens" in note
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(UserError, match=r"holds model\.layers\.2\."):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("asked", ["", "--dtype bf16", "--dtype fp8"])
def test_the_expert_bias_alone_stays_in_fp32(asked, tmp_path):
    saved(tmp_path / "in", "Glm4Moe", torch.bfloat16)
    command("convert", tmp_path / "in", tmp_path / "out", asked)
    before, after = stored_tensors(tmp_path / "in"), stored_tensors(tmp_path / "out")
    (key,) = [key for key in before if after[key].dtype == torch.float32]
    assert key.endswith("e_score_correction_bias") and torch.equal(after[key], before[key])


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        (f"{MIXTURE} --rotary-interleaved", "mixtral"),
        (f"{MIXTURE} --qk-layernorm --moe-layer-freq 2 --moe-router-load-balancing-type sinkhorn", "qwen3_moe"),
        (f"{MIXTURE} {SHARED} --moe-shared-expert-gate --apply-layernorm-1p", "qwen2_moe"),
        (f"{SIGMOID} --rotary-interleaved --rotary-percent 0.5 --qk-layernorm", "glm4_moe"),
    ],
    ids=lambda value: value[-30:],
)
def test_transformers_gives_the_logits_of_our_model(flags, family, corpus, tmp_path):
    saved_with_random_weights(tmp_path / "run", flags, corpus)
    command("convert", tmp_path / "run", tmp_path / "out")
    theirs = load_with_transformers(tmp_path / "out")
    assert theirs.config.model_type == family
    assert_same_logits(tmp_path / "run", theirs)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{GPT} --num-experts 4", "--position-embedding-type learned_absolute"),
        (f"{MIXTURE} --moe-router-pre-softmax --moe-layer-freq 2", "--moe-layer-freq 2 or --moe-router-pre-softmax"),
        (f"{MIXTURE} --qk-layernorm --moe-router-topk-scaling-factor 2 --add-qkv-bias", "bias or --moe-router-topk-s"),
        (f"{MIXTURE} --window-size 3,0 --window-attn-skip-freq 2", "--window-attn-skip-freq"),
        (f"{MIXTURE} --moe-router-num-groups 2 --moe-router-group-topk 1", "--moe-router-group-topk"),
        (f"{MIXTURE} {SHARED} --qk-layernorm", "without --moe-shared-expert-gate or --qk-layernorm"),
        (
            f"{MIXTURE} --moe-router-score-function sqrtsoftplus",
            "sqrtsoftplus or experts without --moe-shared",
        ),
        (f"{SIGMOID} --moe-layer-freq 2 --window-size 3,0", "--window-size or dense layers after the first experts"),
        (f"{SIGMOID} --moe-router-num-groups 4 --moe-router-group-topk 2", "topk 2 with --moe-router-group-topk 2"),
        (f"{SIGMOID} --moe-ffn-hidden-size 24 --moe-shared-expert-gate", "multiple of 24 or --moe-shared-expert-gate"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_no_family_expresses_is_refused_by_name(flags, named, corpus, tmp_path, capsys):
    saved_with_random_weights(tmp_path / "run", flags, corpus)
    assert named in refusal(capsys, "convert", tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


_BLOCKS = dict(hidden_size=128, intermediate_size=128, num_key_value_heads=4, head_dim=32)
_EXPERT_BLOCKS = _BLOCKS | dict(moe_intermediate_size=128)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "kept", "method"),
    [
        ("Mixtral", _BLOCKS, r"layers\.1\.experts\.down", "fp8"),
        ("Qwen2Moe", _EXPERT_BLOCKS | dict(shared_expert_intermediate_size=256), "", "fp8"),
        ("Qwen3Moe", {}, r"layers\.1\.experts\.down", "compressed-tensors"),
        ("Glm4Moe", {}, "", "compressed-tensors"),
    ],
)
def test_in_fp8(family, settings, kept, method, tmp_path):
    saved(tmp_path / "in", family, **settings)
    out = tmp_path / "out"
    command("convert", tmp_path / "in", out, "--dtype fp8 --bf16-layers", kept)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == method
    source, written = safetensors.torch.load_file(tmp_path / "in/model.safetensors"), stored_tensors(out)
    for key, weight in source.items():
        is_linear = weight.dim() == 2 and "layers" in key and not key.endswith("gate.weight")
        is_kept = kept and key.startswith("model.layers.1.") and ".experts." in key
        assert (written[key].dtype == torch.float8_e4m3fn) == (is_linear and not is_kept), key
    before, after = stored_state(tmp_path / "in"), stored_state(out)
    assert max(relative_error(after[name], before[name]) for name in before) < 0.04  # E4M3 has 3 bits after the point.
    assert_same_logits(out, decoded_by_transformers(out).float())  # It leaves experts that are in BF16 so.
