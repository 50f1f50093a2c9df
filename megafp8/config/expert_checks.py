"""Which flags of a mixture of experts do nothing in a run, and which it cannot honour."""

from collections.abc import Iterator

from megafp8.config.balancing import BALANCING_LOSSES, WITHOUT_EXPERTS, BalancingConfig
from megafp8.config.config import EXPERT_FLAGS, Config
from megafp8.config.flags import spelling
from megafp8.config.model import ModelConfig
from megafp8.config.suggestions import meant_flag
from megafp8.errors import UserError


def with_routing_settled(config: Config) -> Config:
    """`config` with a model that says how it routes outside training, and nothing of experts that it lacks."""
    if not config.model.num_experts:
        return config.without_expert_flags()
    if config.balancing.uses_sinkhorn and not config.model.moe_router_enable_expert_bias:  # That pair is refused.
        return config.replace(model=config.model.routed_after_sinkhorn())
    return config


def expert_cases(config: Config) -> Iterator[tuple[object, str, str]]:
    """See `idle.Case`."""
    model, balancing = config.model, config.balancing
    weighting = "moe_router_score_function moe_router_pre_softmax moe_router_topk_scaling_factor"
    groups = "moe_router_num_groups moe_router_group_topk"
    yield not model.num_experts, WITHOUT_EXPERTS, " ".join(name for name in EXPERT_FLAGS if name != "num_experts")
    yield balancing.uses_sinkhorn, "Sinkhorn has its own choices and weights", f"{weighting} {groups}"
    yield model.moe_router_score_function != "softmax", "without softmax scores", "moe_router_pre_softmax"
    yield not model.moe_router_group_topk, "without --moe-router-group-topk", "moe_router_num_groups"
    yield not model.moe_shared_expert_intermediate_size, "without a shared expert", "moe_shared_expert_gate"
    yield not model.moe_router_enable_expert_bias, "without an expert bias", "moe_router_bias_update_rate"
    yield not balancing.coefficients, "without a balancing loss", "moe_aux_loss_coeff"
    yield balancing.capacity_factor is None, "no token is dropped", "moe_token_drop_policy"
    yield config.parallel.ep == 1, "without expert parallelism", "moe_planned_imbalance"
    draws = config.log.tensorboard_dir or config.log.wandb_project
    yield not draws, "without --tensorboard-dir or --wandb-project", "moe_per_layer_logging"
    yield config.compute.recompute_granularity == "full", "whole layers are recomputed", "moe_layer_recompute"


def expert_problems(config: Config) -> Iterator[str]:
    if not config.model.num_experts:
        return
    # A dense model passes over any such flag. Here it would change what is computed.
    for name in (name for name, reason in config.idle if reason == WITHOUT_EXPERTS):
        yield (
            f"Cannot honour {name}: the experts have no such setting, or no such value of it. Leave it out, or see "
            f"`megafp8 train --help`.{meant_flag(name, map(spelling, EXPERT_FLAGS))}"
        )
    yield from _architecture(config.model)
    yield from _balancing(config.balancing, config.model)


def require_sound_experts(source: object, model: ModelConfig) -> None:
    """Of a model that another program's file describes."""
    if model.num_experts and (problem := next(_architecture(model), None)):
        raise UserError(f"{source} describes experts that megafp8 cannot reproduce. In terms of its flags: {problem}")


def _architecture(model: ModelConfig) -> Iterator[str]:
    experts, topk = model.num_experts or 0, model.moe_router_topk
    is_softmax = model.moe_router_score_function == "softmax"
    try:
        if not any(model.expert_layers):
            yield f"--moe-layer-freq {model.moe_layer_freq} gives no layer experts. Change it, or drop --num-experts."
    except UserError as error:
        yield str(error)
    if topk > experts:
        yield f"--moe-router-topk {topk} exceeds --num-experts {experts}. Lower the first."
    if topk == 1 and is_softmax and not model.moe_router_pre_softmax:
        yield (
            "With --moe-router-topk 1 the softmax over the chosen experts is always 1, so the router would not "
            "learn. Give --moe-router-pre-softmax."
        )
    if model.moe_router_enable_expert_bias and is_softmax:
        yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid or sqrtsoftplus. Give one."
    if model.moe_shared_expert_intermediate_size and not model.disable_bias_linear:
        yield "A shared expert (--moe-shared-expert-intermediate-size) has no biases. Give --disable-bias-linear."
    if model.moe_router_group_topk:
        yield from _groups(experts, topk, model.moe_router_num_groups, model.moe_router_group_topk)


def _groups(experts: int, topk: int, groups: int | None, kept: int) -> Iterator[str]:
    if not groups or experts % groups:
        yield f"--moe-router-group-topk needs a --moe-router-num-groups that divides --num-experts {experts}."
    elif kept > min(groups, topk):
        yield (
            f"--moe-router-group-topk {kept} may exceed neither --moe-router-num-groups {groups} nor "
            f"--moe-router-topk {topk}. Lower it."
        )
    elif topk > kept * experts // groups:
        yield (
            f"--moe-router-group-topk {kept} leaves {kept * experts // groups} experts to choose from, and "
            f"--moe-router-topk is {topk}. Raise the first."
        )


def _balancing(balancing: BalancingConfig, model: ModelConfig) -> Iterator[str]:
    types, coefficients = balancing.types, balancing.moe_aux_loss_coeff or ()
    listed = f"--moe-router-load-balancing-type {' '.join(types)}"
    if len(set(types)) < len(types) or (len(types) > 1 and not set(types) <= set(BALANCING_LOSSES)):
        yield f"{listed} must be sinkhorn alone, none alone, or losses that are each named once."
    elif coefficients and balancing.coefficients and len(coefficients) != len(types):
        yield f"--moe-aux-loss-coeff has {len(coefficients)} values for {listed}. Give one for each type."
    if balancing.uses_sinkhorn and any(coefficients):
        yield f"{listed} balances without a loss. Drop --moe-aux-loss-coeff."
    if balancing.uses_sinkhorn and model.moe_router_enable_expert_bias:
        yield f"{listed} chooses without a bias. Drop --moe-router-enable-expert-bias."
    if balancing.capacity_factor == 0:
        yield "--moe-expert-capacity-factor 0 would drop every token. Raise it, or leave it out to drop none."
