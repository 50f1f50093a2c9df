"""Sinkhorn, capacity and the auxiliary losses from their equations, in float64 under autograd, on dense masks.

It shares no code with the package, and reads the flags as they were typed.
"""

import math

import torch
import torch.nn.functional as F

from tests.reference import Variant, expert_shares, reference_logits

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
        weights = expert_shares(model, z, bias)
        taken = weights > 0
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


class _Balanced(Variant):
    """Keeps what the routers of one microbatch saw and did."""

    def __init__(self, config):
        self.config, self.logits, self.loads = config, [], []

    def route(self, model, logits, bias):
        shares, taken = routed(self.config, logits.flatten(0, 1), bias)
        self.logits.append(logits)
        self.loads.append(taken.sum(0))
        return shares.view_as(logits)


def balanced_step(config, weights, by_replica):
    """The logged losses, each layer's loads and every gradient, from each replica's microbatches."""
    weights = {name: tensor.double().requires_grad_() for name, tensor in weights.items()}
    sums, counts, seen = [], [], []
    for microbatch in (each for together in zip(*by_replica, strict=True) for each in together):
        seen.append(_Balanced(config))
        logits = reference_logits(config.model, weights, microbatch, variant=seen[-1])
        losses = F.cross_entropy(logits.transpose(1, 2), torch.tensor(microbatch.labels), reduction="none")
        sums.append((losses * torch.tensor(microbatch.loss_mask)).sum())
        counts.append(int(microbatch.loss_mask.sum()))
    by_layer = torch.stack([torch.stack(each.logits) for each in seen], dim=1).unflatten(1, (-1, len(by_replica)))
    terms, logged = zip(*(auxiliary(config, z) for z in by_layer), strict=True)
    if config.optimizer.calculate_per_token_loss:
        objective = (sum(sums) + sum(terms) * len(sums) * losses.numel()) / sum(counts)
    else:
        objective = sum(total / count for total, count in zip(sums, counts, strict=True)) / len(sums) + sum(terms)
    objective.backward()
    means = {name: sum(each[name] for each in logged) / len(logged) for name in logged[0]}
    gradients = {name: each.grad for name, each in weights.items() if each.grad is not None}
    loads = sum(torch.stack(each.loads) for each in seen)
    return {"lm_loss": float(sum(sums).detach()) / sum(counts), **means}, loads, gradients
