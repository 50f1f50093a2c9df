"""What `config.json` says of a mixture of experts, in both directions."""

import dataclasses
from typing import Any

from megafp8.config import ModelConfig
from megafp8.config.expert_checks import require_sound_experts
from megafp8.config.layer_patterns import expert_pattern
from megafp8.config.limits import MAX_EXPERTS, MAX_TOPK
from megafp8.formats.settings import MAX_STORED_LAYERS, Settings

# By `model_type`, how each family's classes are named.
FAMILIES = {"mixtral": "Mixtral", "qwen2_moe": "Qwen2Moe", "qwen3_moe": "Qwen3Moe", "glm4_moe": "Glm4Moe"}
# GLM values a group by the sum of this many of its best keys. Megatron takes top-k // groups kept.
_GLM_GROUP_VALUE = 2


def family_of(model: ModelConfig) -> str:
    """The `model_type` that is nearest to this mixture. For a model that was read, it is the one that it had."""
    if model.moe_router_score_function != "softmax":
        return "glm4_moe"
    if model.moe_shared_expert_intermediate_size:
        return "qwen2_moe"
    return "qwen3_moe" if model.qk_layernorm else "mixtral"


def with_experts(model: ModelConfig, settings: Settings, family: str) -> ModelConfig:
    if family not in FAMILIES:
        return model
    # transformers' balancing loss pools all layers and is not divided by top-k, so its coefficient is not Megatron's.
    settings.pass_over("router_aux_loss_coef", "output_router_logits")
    model = dataclasses.replace(model, moe_router_topk=settings.count("num_experts_per_tok", most=MAX_TOPK))
    if family == "mixtral":
        model = dataclasses.replace(model, num_experts=_count(settings, "num_local_experts", "num_experts", default=8))
    elif family == "glm4_moe":
        model = _glm(model, settings)
    else:
        model = _qwen(model, settings, family)
    require_sound_experts(settings.source, model)
    return model


def prediction_layers(settings: Settings, family: str) -> int:
    """How many layers may follow the model's own, which guess further tokens for speculative decoding."""
    if family != "glm4_moe":
        return 0
    key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in settings.values else "num_mtp_layers"
    return settings.count_from_zero(key, default=1, most=MAX_STORED_LAYERS)


def _count(settings: Settings, key: str, alias: str, default: int) -> int:
    """Of experts. transformers takes either name."""
    if settings.values.get(key) == settings.values.get(alias):
        settings.pass_over(key)
    return settings.count(alias if alias in settings.values else key, default, most=MAX_EXPERTS)


def _qwen(model: ModelConfig, settings: Settings, family: str) -> ModelConfig:
    step, dense = settings.count("decoder_sparse_step", default=1), settings.get("mlp_only_layers", [])
    if not isinstance(dense, list) or not all(isinstance(layer, int) for layer in dense):
        raise settings.unsupported("mlp_only_layers", "It needs a list of the layers' numbers.")
    marks = [(layer + 1) % step == 0 and layer not in dense for layer in range(model.num_layers)]
    is_second = family == "qwen2_moe"
    return dataclasses.replace(
        model,
        num_experts=_count(settings, "num_experts", "num_local_experts", default=60 if is_second else 128),
        moe_layer_freq=expert_pattern(marks),
        moe_ffn_hidden_size=settings.count("moe_intermediate_size"),
        moe_router_pre_softmax=not settings.switch("norm_topk_prob"),
        moe_shared_expert_intermediate_size=settings.count("shared_expert_intermediate_size") if is_second else None,
        moe_shared_expert_gate=is_second,
    )


def _glm(model: ModelConfig, settings: Settings) -> ModelConfig:
    topk, width = model.moe_router_topk, settings.count("moe_intermediate_size")
    if settings.switch("norm_topk_prob") != (topk > 1):
        raise settings.unsupported("norm_topk_prob", "Its scores are divided by their sum, unless one is chosen.")
    groups, kept = settings.count("n_group", default=1), settings.count("topk_group", default=1)
    if kept != groups and topk // kept != _GLM_GROUP_VALUE:
        raise settings.unsupported(
            "topk_group",
            f"transformers would value a group by its best {_GLM_GROUP_VALUE} experts, and megafp8 by {topk // kept}.",
        )
    dense = settings.count_from_zero("first_k_dense_replace", default=1, most=MAX_STORED_LAYERS)
    scaling = settings.number("routed_scaling_factor", default=1)
    return dataclasses.replace(
        model,
        num_experts=_count(settings, "n_routed_experts", "num_local_experts", default=128),
        moe_layer_freq=expert_pattern([layer >= dense for layer in range(model.num_layers)]),
        moe_ffn_hidden_size=width,
        moe_router_score_function="sigmoid",
        moe_router_topk_scaling_factor=None if scaling == 1 else scaling,
        moe_router_num_groups=None if kept == groups else groups,
        moe_router_group_topk=None if kept == groups else kept,
        moe_router_enable_expert_bias=True,
        moe_shared_expert_intermediate_size=settings.count("n_shared_experts", default=1) * width,
    )


def to_experts(model: ModelConfig) -> tuple[dict[str, Any], dict[str, bool]]:
    """The keys that `family_of(model)` adds to Llama's. Then what it cannot compute, and whether the model has it."""
    family, scaling = family_of(model), model.moe_router_topk_scaling_factor or 1
    values: dict[str, Any] = {"num_experts_per_tok": model.moe_router_topk}
    if family == "glm4_moe":
        own, obstacles = _to_glm(model)
        return values | own, obstacles
    if family == "mixtral":
        values |= {"num_local_experts": model.num_experts, "intermediate_size": model.expert_ffn_size}
    else:
        values |= {
            "num_experts": model.num_experts,
            "moe_intermediate_size": model.expert_ffn_size,
            "norm_topk_prob": not model.moe_router_pre_softmax,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [layer for layer, has_experts in enumerate(model.expert_layers) if not has_experts],
        }
    if family == "qwen2_moe":
        values["shared_expert_intermediate_size"] = model.moe_shared_expert_intermediate_size
        values["qkv_bias"] = model.add_qkv_bias
    obstacles = {
        f"--moe-layer-freq {model.moe_layer_freq}": family == "mixtral" and not all(model.expert_layers),
        "--moe-router-pre-softmax": family == "mixtral" and model.moe_router_pre_softmax,
        "--moe-router-topk-scaling-factor": scaling != 1,
        "--moe-router-group-topk": model.limits_expert_groups,
        "a shared expert without --moe-shared-expert-gate": family == "qwen2_moe" and not model.moe_shared_expert_gate,
        "--qk-layernorm": family == "qwen2_moe" and model.qk_layernorm,
        "--add-qkv-bias": family != "qwen2_moe" and model.add_qkv_bias,
    }
    return values, obstacles


def _to_glm(model: ModelConfig) -> tuple[dict[str, Any], dict[str, bool]]:
    topk, width, shared = model.moe_router_topk, model.expert_ffn_size, model.moe_shared_expert_intermediate_size or 0
    has_groups, dense = model.limits_expert_groups, model.expert_layers.index(True)
    kept = (model.moe_router_group_topk or 1) if has_groups else 1
    values = {
        "n_routed_experts": model.num_experts,
        "moe_intermediate_size": width,
        "n_shared_experts": shared // width,
        "first_k_dense_replace": dense,
        "norm_topk_prob": topk > 1,
        "routed_scaling_factor": float(model.moe_router_topk_scaling_factor or 1),
        "n_group": model.moe_router_num_groups if has_groups else 1,
        "topk_group": kept,
        "num_nextn_predict_layers": 0,
        "attention_bias": model.add_qkv_bias,
        "use_qk_norm": model.qk_layernorm,
        "partial_rotary_factor": float(model.rotary_percent),
    }
    obstacles = {
        "--moe-router-score-function sqrtsoftplus": model.moe_router_score_function == "sqrtsoftplus",
        f"--num-experts {model.num_experts}": (model.num_experts or 0) < _GLM_GROUP_VALUE,
        "dense layers after the first experts (--moe-layer-freq)": not all(model.expert_layers[dense:]),
        f"--moe-router-topk {topk} with --moe-router-group-topk {kept}": (
            has_groups and topk // kept != _GLM_GROUP_VALUE
        ),
        "experts without --moe-shared-expert-intermediate-size": not shared,
        f"a --moe-shared-expert-intermediate-size that is no multiple of {width}": shared % width != 0,
        "--moe-shared-expert-gate": bool(shared) and model.moe_shared_expert_gate,
    }
    return values, obstacles
