"""Translate the arguments that Megatron-LM saved, whose names vary by release."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from megafp8.checkpoint.interface import Dropouts
from megafp8.config import Config, ModelConfig
from megafp8.config.attention_checks import require_sound_yarn
from megafp8.config.flags import flag_fields
from megafp8.config.layer_patterns import pattern_of
from megafp8.config.model import EXPERTS, ROPE_SCALING, YARN
from megafp8.errors import UserError
from megafp8.formats.megatron import run_config
from megafp8.formats.megatron.expert_args import with_experts
from megafp8.formats.settings import Settings

# Each changes what the model computes, unless it is off. The last line's are from forks.
_MUST_BE_OFF = """multi_latent_attention apply_residual_connection_post_layernorm qk_l2_norm use_mup
    attention_output_gate quick_geglu glu_linear_offset activation_func_clamp_value
    mtp_num_layers is_hybrid_model hybrid_layer_pattern hybrid_override_pattern heterogeneous_layers_config_path
    experimental_attention_variant enable_mhc_connections decoder_num_layers retro_add_retriever attn_logit_softcapping
    activation_func_tanh_clamp_scale wide_residual wide_residual_num_streams heterogeneous_block_specs
    glu_activation parallel_attn use_post_ln use_rms_norm embed_layernorm use_alibi_position_embeddings"""
# Other releases' and forks' names for our flags.
_RENAMED = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "rope_theta": "rotary_base",
    "rope_low_freq_factor": "rope_scaling_low_freq_factor",
    "rope_high_freq_factor": "rope_scaling_high_freq_factor",
    "rope_original_max_positional_embeddings": "rope_scaling_original_context",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
}
# What the saved scheduler and loss scale leave to a run's flags.
_BESIDE_STATE = """global_batch_size lr_warmup_init lr_wsd_decay_style lr_wsd_decay_iters lr_wsd_decay_samples
    decoupled_lr decoupled_min_lr fp16 hysteresis"""


def saved_args(path: Path, common: dict[str, Any], flags: Config | None = None) -> Settings:
    """What says what a checkpoint's tensors mean: its arguments, or else its `run_config.yaml`, or else the `flags`."""
    if hasattr(common.get("args"), "hidden_size"):
        return Settings(path, vars(common["args"]))
    if (path / run_config.NAME).exists():
        return run_config.read_run_config(path / run_config.NAME)
    if not (flags and flags.model.num_layers and flags.model.hidden_size and flags.model.num_attention_heads):
        raise UserError(
            f"{path} was saved without Megatron's arguments and without {run_config.NAME}, which say what its tensors "
            "mean. Restore that file, or load it in a training run whose flags give the whole architecture."
        )
    positions = flags.model.max_position_embeddings or flags.data.seq_length
    run = {name: value for name, value in flags.flags().items() if name in _BESIDE_STATE.split()}
    run |= dataclasses.asdict(flags.random)
    return Settings(path, model_args(flags.model) | run | {"max_position_embeddings": positions})


def model_args(model: ModelConfig) -> dict[str, Any]:
    """The reverse of `architecture`."""
    values = {field.name: getattr(model, field.name) for field in flag_fields(ModelConfig)}
    return values | {
        "ffn_hidden_size": model.ffn_size,
        "moe_layer_freq": 1 if len(set(model.expert_layers)) == 1 else list(map(int, model.expert_layers)),
        "kv_channels": model.head_size,
        "add_bias_linear": not model.disable_bias_linear,
        "add_qkv_bias": model.add_qkv_bias or not model.disable_bias_linear,
        "bias_gelu_fusion": model.activation == "gelu_tanh",
        "layernorm_epsilon": model.norm_epsilon,
        "layernorm_zero_centered_gamma": model.apply_layernorm_1p,
        "window_size": None if model.window is None else (model.window, 0),
        "no_rope_freq": _marks(model.no_rope_freq and model.rotary_size, [not each for each in model.rotary_layers]),
        "window_attn_skip_freq": _marks(
            model.window_attn_skip_freq and model.window is not None, [each is not None for each in model.windows]
        ),
    }


def _marks(holds: object, by_layer: list[bool]) -> list[int] | None:
    return list(map(int, by_layer)) if holds else None


def architecture(args: Settings, vocabulary: int, before_core: bool) -> ModelConfig:
    """`before_core` says that Megatron's older model code saved it."""
    for key in _MUST_BE_OFF.split():
        if args.values.get(key):
            raise args.unsupported(key)
    args.choice("softmax_type", "vanilla")
    args.choice("rope_type", "rope")
    values = _under_our_names(args)
    _check_types(Settings(args.source, values))
    same = {field.name for field in dataclasses.fields(ModelConfig)} - {*YARN, *EXPERTS}
    model = ModelConfig(**{name: values[name] for name in same & values.keys()})  # Our flags have Megatron's names.
    positions = args.choice("position_embedding_type", "learned_absolute", "rope", "yarn", "none")
    if args.switch("use_rotary_position_embeddings"):
        positions = "rope"
    elif positions == "learned_absolute" and not args.switch("add_position_embedding", default=True):
        positions = "none"
    biased = args.switch("add_bias_linear", default=True)
    # Megatron's fused bias and GELU is the tanh approximation, and its unfused GELU is the exact one.
    tanh = args.switch("bias_gelu_fusion", default=True) and biased
    if before_core and args.switch("openai_gelu"):
        if not biased:
            raise args.unsupported("openai_gelu", "Its GELU is the exact one where there is no bias.")
        tanh = True
    model = dataclasses.replace(
        model,
        num_layers=args.layers("num_layers", default=args.values.get("encoder_num_layers")),
        hidden_size=args.count("hidden_size"),
        num_attention_heads=args.count("num_attention_heads"),
        num_query_groups=model.num_query_groups if model.group_query_attention else 1,
        no_bias_gelu_fusion=not (tanh or model.swiglu or model.squared_relu),
        disable_bias_linear=not biased,
        add_qkv_bias=model.add_qkv_bias and not biased,
        position_embedding_type=positions,
        max_position_embeddings=args.count("max_position_embeddings"),
        window_size=_window(args),
        num_experts=None,
        vocabulary=vocabulary,
    )
    if "softmax_scale" in values and not math.isclose(args.number("softmax_scale") ** 2 * model.head_size, 1):
        raise args.unsupported("softmax_scale")
    model = dataclasses.replace(
        model,
        no_rope_freq=_pattern(args, "no_rope_freq", model.num_layers, nth=True),
        window_attn_skip_freq=_pattern(args, "window_attn_skip_freq", model.num_layers, nth=False),
    )
    model = with_experts(model, args)
    return _with_yarn(model, Settings(args.source, values)) if positions == "yarn" else model


def _window(args: Settings) -> str | None:
    match args.get("window_size"):
        case None:
            return None
        case [int(left), int(right)]:
            return f"{left:d},{right:d}"
    raise args.malformed("window_size", "two whole numbers, such as [4095, 0]")


def _pattern(args: Settings, key: str, layers: int, nth: bool) -> str | None:
    """Megatron saves a number or the list, and no longer the expression."""
    if not args.get(key):
        return None
    return pattern_of(args.marks(key, layers), nth) if isinstance(args.get(key), list) else str(args.count(key))


def _with_yarn(model: ModelConfig, args: Settings) -> ModelConfig:
    for key in "rotary_scaling_factor", "yarn_beta_fast", "yarn_beta_slow":
        args.number(key, default=1)
    for key in "mscale", "mscale_all_dim":
        if args.values.get(key) != 0:
            args.number(key, default=1)
    args.count("yarn_original_max_position_embeddings", default=1)
    model = dataclasses.replace(model, **{key: args.values[key] for key in YARN if key in args.values})
    require_sound_yarn(args.source, model)
    return model


def _under_our_names(args: Settings) -> dict[str, Any]:
    """Beside a fork's argument, Megatron's own may still be there with its default."""
    values, defaults = dict(args.values), ModelConfig()
    if args.values.get("rope_factor") and args.number("rope_factor") != 1:  # It turns the scaling on by itself.
        if not args.switch("use_rope_scaling"):
            values |= {"use_rope_scaling": True, "rope_scaling_factor": args.values["rope_factor"]}
        elif args.number("rope_scaling_factor", default=defaults.rope_scaling_factor) != args.values["rope_factor"]:
            raise args.unsupported("rope_factor", "It also sets use_rope_scaling, with another factor.")
    for theirs, ours in _RENAMED.items():
        value, default = args.values.get(theirs), getattr(defaults, ours)
        if value and value != default:
            if values.get(ours, default) not in (default, value):
                raise args.unsupported(theirs, f"It also sets {ours}, to another value, so it is unclear which held.")
            values[ours] = value
    if {"yarn_mscale", "yarn_mscale_all_dim"} <= values.keys():  # Megatron-Bridge's names, which count only as a pair.
        values |= {"mscale": values["yarn_mscale"], "mscale_all_dim": values["yarn_mscale_all_dim"]}
    return values


def _check_types(args: Settings) -> None:
    """Of those that reach the architecture as they are."""
    for key in ("kv_channels", "ffn_hidden_size", "rope_scaling_original_context"):
        args.count(key, default=1)
    if args.switch("group_query_attention"):
        args.count("num_query_groups", default=1)
    for key in ("rotary_base", *ROPE_SCALING, "rotary_seq_len_interpolation_factor"):
        args.number(key, default=1)
    for key in ("norm_epsilon", "rotary_percent"):
        if args.values.get(key) != 0:
            args.number(key, default=1)
    args.choice("normalization", "LayerNorm", "RMSNorm")
    for field in dataclasses.fields(ModelConfig):
        if field.type is bool:
            args.switch(field.name)


def dropouts(args: Settings) -> Dropouts:
    return Dropouts(
        hidden_dropout=args.rate("hidden_dropout", default=0.1),
        attention_dropout=args.rate("attention_dropout", default=0.1),
    )
