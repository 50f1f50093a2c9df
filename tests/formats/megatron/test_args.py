"""What a Megatron checkpoint says about its model is honoured, refused or named, wherever it says it."""

import pytest
import torch
import yaml

import megafp8
from megafp8.config.model import YARN
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint, open_folder
from megafp8.formats.megatron import run_config
from megafp8.optim import Schedule
from tests import engines
from tests.checkpoint.models import command, load_with_transformers, refusal
from tests.formats.megatron.test_golden import flags, megatron_logits
from tests.formats.megatron.test_megatron import assert_golden_logits, rewritten, writable_copy
from tests.runs import LLAMA, assert_identical, config, stored_state


def with_args(golden, folder, **values):
    return rewritten(golden, "llama", folder, lambda content: vars(content["args"]).update(values))


@pytest.mark.parametrize("upstream", [None, 10000, 500000])
def test_a_fork_s_rope_theta(upstream, golden, tmp_path):
    assert_golden_logits(with_args(golden, tmp_path, rope_theta=500000.0, rotary_base=upstream), golden, "llama")


def test_a_fork_s_rope_scaling_reaches_the_export(golden, tmp_path):
    scaling = dict(factor=4.0, low_freq_factor=0.5, high_freq_factor=2.0)
    theirs = {f"rope_{key}": value for key, value in scaling.items()}
    source = with_args(golden, tmp_path / "fork", **theirs, rope_original_max_positional_embeddings=16)
    command("convert", source, tmp_path / "hf")
    model, (tokens, unscaled) = load_with_transformers(tmp_path / "hf"), megatron_logits(golden, "llama/legacy")
    assert model.config.rope_parameters.items() >= (scaling | {"original_max_position_embeddings": 16}).items()
    logits = megafp8.load_model(source)(tokens)
    assert (logits - model(tokens).logits).abs().max() < 1e-4 < (logits - unscaled).abs().max()


@pytest.mark.parametrize(
    "values",
    [
        {"rope_theta": 1e6},
        {"attn_logit_softcapping": 50.0},
        {"softmax_scale": 1.0},
        {"rope_factor": "eight"},
        {"rope_factor": 4.0, "use_rope_scaling": True},
    ],
    ids=str,
)
def test_what_changes_the_model_is_refused_by_name(values, golden, tmp_path):
    with pytest.raises(UserError, match=next(iter(values))):
        open_checkpoint(str(with_args(golden, tmp_path, **values)))


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_a_fork_s_factor_holds_beside_an_idle_one_of_megatron_s(factor, golden, tmp_path):
    model = open_checkpoint(str(with_args(golden, tmp_path, rope_factor=factor, rope_scaling_factor=1.0))).model
    assert (model.use_rope_scaling, model.rope_scaling_factor) == (True, factor)


def test_an_unknown_argument_is_named_unless_it_is_off(golden, tmp_path):
    (note,) = open_checkpoint(str(with_args(golden, tmp_path, scale_depth=1.4, use_sandwich_norm=False))).notes
    assert "sets scale_depth to 1.4, which" in note


def test_so_is_a_switch_whose_flag_is_refused(golden, tmp_path):
    (note,) = open_checkpoint(str(with_args(golden, tmp_path, qk_clip=True))).notes
    assert "sets qk_clip to True" in note


def test_a_fork_s_flags_mean_what_its_arguments_do():
    ours = "--rotary-base 5e5 --use-rope-scaling --rope-scaling-factor 4 --rope-scaling-original-context 64"
    theirs = "--rope-theta 5e5 --rope-factor 4 --rope-original-max-positional-embeddings 64"
    ours += " --rope-scaling-low-freq-factor 2 --rope-scaling-high-freq-factor 3"
    theirs += " --rope-low-freq-factor 2 --rope-high-freq-factor 3"
    assert config(LLAMA, theirs).model == config(LLAMA, ours).model


MODEL = dict(
    num_layers=2,
    hidden_size=32,
    ffn_hidden_size=48,
    num_attention_heads=4,
    num_query_groups=2,
    normalization="RMSNorm",
    layernorm_epsilon=1e-5,
    gated_linear_unit=True,
    activation_func={"_call_": False, "_target_": "torch.nn.functional.silu"},
    add_bias_linear=False,
    hidden_dropout=0.0,
    attention_dropout=0.0,
)
OUTER = dict(
    seq_length=32, position_embedding_type="rope", rotary_base=500000, share_embeddings_and_output_weights=False
)
FORM = "llama_distopt/torch_dist_tp2"


def without_args(golden, folder, model=None, common=(), sections=(), **counters):
    """The golden as Megatron-Bridge saves it. The rest of its common state is not needed."""
    writable_copy(golden, f"../{FORM}", folder)
    index = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(index.replace(b"common_state/", b"unused_state/"))
    torch.save({"checkpoint_version": 3.0, "iteration": 4, **dict(common)}, folder / "common.pt")
    if model:
        run = {"train": {"global_batch_size": 8}, "tokenizer": {"tokenizer_type": "NullTokenizer", "vocab_size": 250}}
        run |= dict(sections)
        (folder / run_config.NAME).write_text(yaml.safe_dump({"model": model | {"vocab_size": 256}} | run))
    if counters:
        torch.save({key: torch.tensor(count) for key, count in counters.items()}, folder / "train_state.pt")
    return folder


@pytest.mark.parametrize("model", [MODEL | OUTER, OUTER | {"transformer": MODEL}], ids=["flat", "nested"])
def test_run_config_stands_for_the_arguments(model, golden, tmp_path):
    without_args(golden, tmp_path, model, consumed_train_samples=29, consumed_valid_samples=7)
    ours, theirs = open_checkpoint(str(tmp_path)), open_checkpoint(str(golden / "ckpt" / FORM))
    assert (ours.notes, ours.dropouts, ours.progress.consumed) == ((), theirs.dropouts, {"train": 29, "valid": 7})
    assert_identical(stored_state(tmp_path), stored_state(golden / "ckpt" / FORM))
    assert ours.tokenizer()[1].eod == theirs.tokenizer()[1].eod == 249
    tokens, _ = megatron_logits(golden, FORM)
    assert torch.equal(megafp8.load_model(tmp_path)(tokens), megafp8.load_model(golden / "ckpt" / FORM)(tokens))


def test_yarn_and_settings_by_layer_under_both_of_their_names(golden, tmp_path):
    shared = dict(position_embedding_type="yarn", yarn_original_max_position_embeddings=8, yarn_beta_fast=None)
    shared |= dict(no_rope_freq=2, window_size=[3, 0], window_attn_skip_freq=[0, 1], fp32_residual_connection=True)
    of_bridge = dict(yarn_rotary_scaling_factor=4.0, yarn_mscale=0.0, yarn_mscale_all_dim=2.0)
    for folder in (
        with_args(golden, tmp_path / "lm", **shared, rotary_scaling_factor=4.0, mscale=0.0, mscale_all_dim=2.0),
        without_args(golden, tmp_path / "bridge", MODEL | OUTER | shared | of_bridge),
    ):
        checkpoint = open_checkpoint(str(folder))
        model = checkpoint.model
        assert (model.rotary_layers, model.windows, checkpoint.notes) == ((True, False), (None, 3), ())
        assert [getattr(model, name) for name in YARN] == [4, 8, 32, 1, True, 0, 2]
        assert model.fp32_residual_connection


SCHEDULER = dict(
    max_lr=0.01,
    min_lr=0.0,
    lr_decay_style="WSD",
    lr_warmup_steps=0,
    lr_decay_steps=96,
    num_steps=32,
    start_wd=0.033,
    end_wd=0.033,
    wd_incr_style="constant",
    wd_incr_steps=96,
)


@pytest.mark.parametrize(("ramp", "halfway"), [({}, 0.033), ({"wd_incr_style": "linear", "end_wd": 0.067}, 0.05)])
def test_the_weight_decay_is_the_scheduler_s(ramp, halfway, golden, tmp_path):
    """Megatron-Bridge's recipes give the optimizer another, which the scheduler overwrites."""
    sections = {"optimizer": {"weight_decay": 0.1}, "scheduler": {"lr_wsd_decay_iters": 2}}
    without_args(golden, tmp_path, MODEL | OUTER, {"opt_param_scheduler": SCHEDULER | ramp}, sections)
    schedule = Schedule.restored(open_checkpoint(str(tmp_path)).progress.extras["schedule"])
    assert schedule.at(48).weight_decay == pytest.approx(halfway)


def test_without_arguments_the_flags_complete_the_saved_schedule(golden, tmp_path):
    without_args(golden, tmp_path, common={"opt_param_scheduler": SCHEDULER})
    own = "--lr-decay-style WSD --lr-wsd-decay-iters 2 --lr-wsd-decay-style linear --decoupled-lr 0.04"
    checkpoint = open_folder(tmp_path, flags=config(*flags(golden, FORM, tmp_path), own))
    assert Schedule.restored(checkpoint.progress.extras["schedule"]).at(88) == pytest.approx((0.005, 0.02, 0.033))


def test_without_either_the_flags_do(golden, tmp_path, capsys):
    folder = without_args(golden, tmp_path / "bare")
    assert "Restore that file" in refusal(capsys, "convert", folder, tmp_path / "hf")
    ours, theirs = (engines.build(*flags(golden, FORM, tmp_path), *load) for load in (["--load", folder], []))
    assert (ours.progress.consumed_samples, ours.progress.adam_steps) == (32, 4)
    for run in ours, theirs:
        engines.step(run)
    assert_identical(engines.masters(ours), engines.masters(theirs))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"activation_func": {"_target_": "megatron.core.activations.fast_gelu"}}, "gated activation_func fast_gelu"),
        ({"num_moe_experts": 8, "moe_latent_size": 4}, "moe_latent_size"),
        ({"position_embedding_type": "mrope"}, "position_embedding_type"),
        ({"position_embedding_type": "yarn", "rotary_percent": 0.5}, "--rotary-percent 0.5"),
        ({"position_embedding_type": "yarn", "yarn_beta_fast": "32"}, "yarn_beta_fast should be a number"),
        ({"no_rope_freq": [0, 1, 0]}, "no_rope_freq should be a list with 0 or 1 for each of 2 layers"),
        ({"transformer": "none"}, "transformer should be an object"),
    ],
)
def test_what_a_run_config_cannot_mean_is_refused(changes, named, golden, tmp_path):
    with pytest.raises(UserError, match=named):
        open_checkpoint(str(without_args(golden, tmp_path, MODEL | OUTER | changes)))


@pytest.mark.parametrize(
    ("section", "key", "value", "wanted"),
    [
        ("tokenizer", "vocab_size", "many", "a number"),
        ("tokenizer", "null_tokenizer_eod_id", 0.5, "a whole number"),
        ("optimizer", "adam_beta1", [0.9], "a number"),
        ("optimizer", "decoupled_lr", "high", "a number"),
        ("optimizer", "use_distributed_optimizer", "no", "true or false"),
        ("scheduler", "lr_wsd_decay_iters", -2, "at least 0"),
        ("scheduler", "lr_wsd_decay_style", 3, "text"),
        ("validation", "eval_iters", float("nan"), "a number"),
        ("model", "fp8_amax_history_len", "long", "a number"),
        ("model", "window_size", "wide", "two whole numbers"),
    ],
)
def test_an_export_names_a_mistyped_value(section, key, value, wanted, golden, tmp_path, capsys):
    sections = {"model": MODEL | OUTER, "tokenizer": {"tokenizer_type": "NullTokenizer", "vocab_size": 250}}
    sections[section] = sections.get(section, {}) | {key: value}
    source = without_args(golden, tmp_path / "in", sections.pop("model"), {"opt_param_scheduler": SCHEDULER}, sections)
    message = refusal(capsys, "convert --to megatron", source, tmp_path / "out")
    assert f"run_config.yaml, {key} should be {wanted}" in message and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("scheduler", "why"),
    [({}, "the length of WSD's tail"), ({"lr_wsd_decay_iters": 2, "lr_wsd_decay_style": "stairs"}, "style stairs")],
)
def test_a_schedule_that_cannot_be_followed_is_left_out_with_a_warning(scheduler, why, golden, tmp_path):
    without_args(golden, tmp_path, MODEL | OUTER, {"opt_param_scheduler": SCHEDULER}, {"scheduler": scheduler})
    checkpoint = open_checkpoint(str(tmp_path))
    assert "schedule" not in checkpoint.progress.extras and checkpoint.notes[-1].endswith(why)


def test_another_family_s_code_and_keys_are_named(golden, tmp_path):
    other = {"_target_": "bridge.GraniteModelProvider", "residual_multiplier": 0.2, "transformer_layer_spec": "my.spec"}
    (note,) = open_checkpoint(str(without_args(golden, tmp_path, MODEL | OUTER | other))).notes
    assert all(
        word in note for word in ("GraniteModelProvider", "residual_multiplier to 0.2", "transformer_layer_spec")
    )


@pytest.mark.parametrize(("text", "named"), [("model: [", "cut short"), ("", "no sections"), ("#" * 200, "over 100")])
def test_a_bad_run_config_is_named(text, named, golden, tmp_path, monkeypatch):
    monkeypatch.setattr(run_config, "MAX_RUN_CONFIG_BYTES", 100)
    (without_args(golden, tmp_path) / run_config.NAME).write_text(text)
    with pytest.raises(UserError, match=f"run_config.yaml.*{named}"):
        open_checkpoint(str(tmp_path))
