"""Megatron's routing and auxiliary losses from their equations, in float64 under autograd, on dense masks.

It shares no code with the package, and reads the flags as they were typed.
"""

import math

import torch
import torch.nn.functional as F

SCORES = {"softmax": lambda z: z.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda z: F.softplus(z).sqrt()}
COLUMNS = {"aux_loss": "load_balancing_loss", "seq_aux_loss": "seq_load_balancing_loss"}
COLUMNS["global_aux_loss"] = "global_load_balancing_loss"


def top(keys, count):
    """Marks the largest along the last axis."""
    return torch.zeros_like(keys, dtype=torch.bool).scatter_(-1, keys.topk(count).indices, True)


def routed(config, z, bias=0, training=True):
    """From logits `[tokens, experts]`, each pair's weight and whether it is taken, in that shape."""
    model, balancing, k = config.model, config.balancing, config.model.moe_router_topk
    if "sinkhorn" in (balancing.moe_router_load_balancing_type or ()):
        taken = top(sinkhorn(z.detach()) if training else z, k)
        weights = (z.softmax(-1) if k > 1 else z.sigmoid()) * taken
    else:
        scores, is_softmax = SCORES[model.moe_router_score_function](z), model.moe_router_score_function == "softmax"
        keys = (z if is_softmax and not model.moe_router_pre_softmax else scores + bias).detach()
        if kept := model.moe_router_group_topk:
            groups = keys.view(len(z), model.moe_router_num_groups, -1)
            eligible = top(groups.topk(k // kept).values.sum(-1), kept)
            keys = groups.where(eligible[..., None], -math.inf).flatten(1)
        taken = top(keys, k)
        weights = scores * taken
        if not model.moe_router_pre_softmax if is_softmax else k > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * (model.moe_router_topk_scaling_factor or 1)
    if (factor := balancing.moe_expert_capacity_factor or -1) > 0:
        room = min(len(z), math.ceil(len(z) * k / z.shape[1] * factor))
        by_weight = balancing.moe_token_drop_policy == "probs"
        taken = taken & (top(weights.detach().T, room).T if by_weight else taken.cumsum(0) <= room)
    return weights * taken, taken


def sinkhorn(z):
    cost, v, change = z.exp(), torch.ones(z.shape[1], dtype=z.dtype), math.inf
    while change > 1e-4:
        u = 1 / (len(z) * (cost @ v + 1e-8))
        v, old = 1 / (len(v) * (cost.T @ u + 1e-8)), v
        change = (v - old).abs().mean()
    return cost * v


def auxiliary(config, z):
    """A layer's term of the objective, and its log, from logits `[microbatches, replicas, batch, seq, experts]`."""
    k, experts, balancing = config.model.moe_router_topk, z.shape[-1], config.balancing
    scores = SCORES[config.model.moe_router_score_function](z)
    q = scores / scores.sum(-1, keepdim=True)
    votes = top(q.detach(), k).double() / k
    so_far = votes.mean((1, 2, 3)).cumsum(0) / torch.arange(1, len(z) + 1)[:, None]
    sets = {
        "aux_loss": (votes.mean((2, 3)), q.mean((2, 3))),
        "seq_aux_loss": (votes.mean(3), q.mean(3)),
        "global_aux_loss": (so_far, q.mean((1, 2, 3))),
    }
    objective, logged = 0, {}
    for name, coefficient in zip(balancing.types, balancing.moe_aux_loss_coeff or [0], strict=True):
        if name in sets:
            value = experts * (sets[name][0] * sets[name][1]).sum(-1).mean()
            objective = objective + coefficient * value / (z.shape[1] if name == "global_aux_loss" else 1)
            logged[COLUMNS[name]] = float(value.detach()) if coefficient else 0.0
    if balancing.moe_z_loss_coeff is not None:
        value = z.logsumexp(-1).square().mean()
        objective, logged["z_loss"] = objective + balancing.moe_z_loss_coeff * value, float(value.detach())
    return objective, logged
