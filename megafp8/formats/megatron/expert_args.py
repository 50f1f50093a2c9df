"""Translate what Megatron-LM's saved arguments say of a mixture of experts."""

import dataclasses

from megafp8.config import ModelConfig
from megafp8.config.expert_checks import require_sound_experts
from megafp8.config.layer_patterns import expert_pattern
from megafp8.config.limits import MAX_EXPERTS, MAX_TOPK
from megafp8.formats.settings import Settings

# Each changes what the experts compute, or where their rows lie, unless it is off.
_MUST_BE_OFF = """moe_latent_size moe_apply_probs_on_input moe_router_force_load_balancing moe_router_force_biased
    moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size moe_router_topk_limited_devices"""


def has_experts(args: Settings) -> bool:
    """A list of one expert is a dense MLP, in the releases whose argument is a list."""
    return bool(args.get("num_experts")) and args.get("num_experts") != [1]


def with_experts(model: ModelConfig, args: Settings) -> ModelConfig:
    """A dense model's arguments have values for these too, which mean nothing."""

    def optional(key: str) -> int | None:
        return args.count(key) if args.get(key) else None

    if not has_experts(args):
        return model
    if isinstance(args.get("num_experts"), list):
        raise args.unsupported("num_experts", "Such a list describes DeepSpeed's experts.")
    for key in _MUST_BE_OFF.split():
        if args.get(key):
            raise args.unsupported(key)
    scaling = "moe_router_topk_scaling_factor"
    model = dataclasses.replace(
        model,
        num_experts=args.count("num_experts", most=MAX_EXPERTS),
        moe_layer_freq=_layer_freq(args, model.num_layers),
        moe_ffn_hidden_size=optional("moe_ffn_hidden_size"),
        moe_router_topk=args.count("moe_router_topk", default=2, most=MAX_TOPK),
        moe_router_score_function=args.choice("moe_router_score_function", "softmax", "sigmoid", "sqrtsoftplus"),
        moe_router_pre_softmax=args.switch("moe_router_pre_softmax"),
        moe_router_topk_scaling_factor=args.number(scaling) if args.get(scaling) else None,
        moe_router_num_groups=optional("moe_router_num_groups"),
        moe_router_group_topk=optional("moe_router_group_topk"),
        moe_router_enable_expert_bias=args.switch("moe_router_enable_expert_bias"),
        moe_shared_expert_intermediate_size=optional("moe_shared_expert_intermediate_size"),
        moe_shared_expert_gate=args.switch("moe_shared_expert_gate"),
    )
    types = args.get("moe_router_load_balancing_type")
    types = types if isinstance(types, list | tuple) else [types]
    if "quantile_balancing" in types:
        raise args.unsupported("moe_router_load_balancing_type")
    if "sinkhorn" in types:
        model = model.routed_after_sinkhorn()
    require_sound_experts(args.source, model)
    return model


def _layer_freq(args: Settings, layers: int) -> str:
    key = "moe_layer_freq"
    value = args.get(key)
    if isinstance(value, list):
        return expert_pattern(args.marks(key, layers))
    return value if isinstance(value, str) else str(args.count(key, default=1))
