"""The model written straight from its equations, in float64 under autograd. It shares no code with the package."""

import collections

import torch
import torch.nn.functional as F


class Variant:
    """What an extension changes, as equations. `at` is a block's prefix, such as "layers.0."."""

    def attend(self, weights, at, q, k, v, window, document_starts):
        return attention(q, k, v, window, document_starts)

    def activate(self, weights, at, standard, *inner):
        return standard(*inner)

    def route(self, model, logits, bias):
        return expert_shares(model, logits, bias)

    def after(self, weights, name, branch):
        return branch

    def between(self, weights, at, x, microbatch, losses):
        """Between attention and the MLP. It may add `[batch, seq]` values to `losses`, as may the next."""
        return x

    def on_logits(self, logits, labels, losses):
        pass


def reference_gradients(config, weights, microbatches, product=F.linear):
    """The logged loss and every gradient. `product` stands for the four GEMMs of a block."""
    losses, gradients = reference_step(config, weights, microbatches, product)
    return losses["lm_loss"], gradients


def reference_step(config, weights, microbatches, product=F.linear, variant=None):
    """Every logged loss, and every gradient."""
    weights = {name: tensor.double().requires_grad_() for name, tensor in weights.items()}
    variant, sums, counts = variant or Variant(), [], []
    for microbatch in microbatches:
        losses, labels = collections.defaultdict(int), torch.tensor(microbatch.labels)
        logits = reference_logits(config.model, weights, microbatch, product, variant, losses)
        losses["lm_loss"] = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        variant.on_logits(logits, labels, losses)
        sums.append({name: (loss * torch.tensor(microbatch.loss_mask)).sum() for name, loss in losses.items()})
        counts.append(int(microbatch.loss_mask.sum()))
    means = {name: sum(each[name] for each in sums) / sum(counts) for name in sums[0]}
    by_microbatch = sum(sum(each.values()) / max(1, count) for each, count in zip(sums, counts, strict=True)) / len(
        sums
    )
    (sum(means.values()) if config.optimizer.calculate_per_token_loss else by_microbatch).backward()
    return {name: float(mean.detach()) for name, mean in means.items()}, {
        name: each.grad for name, each in weights.items()
    }


def reference_logits(model, weights, microbatch, product=F.linear, variant=None, losses=None):
    variant = variant or Variant()

    def norm(x, name):
        if model.normalization == "LayerNorm":
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + model.norm_epsilon).sqrt()
        return x * (weights[f"{name}.weight"] + model.apply_layernorm_1p) + weights.get(f"{name}.bias", 0)

    def linears(x, *names):
        matrices = [weights[f"{name}.weight"] for name in names]
        outputs = product(x, torch.cat(matrices)).split([len(matrix) for matrix in matrices], dim=-1)
        return [out + weights.get(f"{name}.bias", 0) for name, out in zip(names, outputs, strict=True)]

    def mlp(x, at):
        inner = linears(x, *([at + "gate"] if model.swiglu else []), at + "up")
        return linears(variant.activate(weights, at, _ACTIVATIONS[model.activation], *inner), at + "down")[0]

    def mixture(x, at):
        """Every expert takes every token, and most of them count for nothing."""
        logits = F.linear(x, weights[at + "router.weight"], weights.get(at + "router.bias"))
        shares = variant.route(model, logits, weights.get(at + "router.expert_bias", 0))
        out = sum(shares[..., [expert]] * mlp(x, f"{at}experts.{expert}.") for expert in range(model.num_experts))
        if not model.moe_shared_expert_intermediate_size:
            return out
        gate = F.linear(x, weights[at + "shared_gate.weight"]).sigmoid() if model.moe_shared_expert_gate else 1
        return out + gate * mlp(x, at + "shared.")

    x = weights["embedding.weight"][torch.tensor(microbatch.tokens)]
    if "positions.weight" in weights:
        x = x + weights["positions.weight"][torch.tensor(microbatch.position_ids)]
    for layer in range(model.num_layers):
        at = f"layers.{layer}."
        projections = linears(norm(x, at + "attention_norm"), at + "q", at + "k", at + "v")
        q, k, v = (each.unflatten(-1, (-1, model.head_size)) for each in projections)
        if model.qk_layernorm:
            q, k = norm(q, at + "q_norm"), norm(k, at + "k_norm")
        if model.rotary_layers[layer]:
            q, k = _turned(q, model), _turned(k, model)
        context = variant.attend(weights, at, q, k, v, model.windows[layer], microbatch.document_starts)
        x = x + variant.after(weights, at + "attention_after", linears(context.flatten(2), at + "attention_out")[0])
        x = variant.between(weights, at, x, microbatch, losses)
        branch = (mixture if model.expert_layers[layer] else mlp)(norm(x, at + "mlp_norm"), at)
        x = x + variant.after(weights, at + "mlp_after", branch)
    return F.linear(norm(x, "final_norm"), weights.get("output.weight", weights["embedding.weight"]))


def expert_shares(model, logits, bias):
    """Each expert's weight for each token, which is 0 unless it is chosen."""
    k, kind = model.moe_router_topk, model.moe_router_score_function
    scores = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid(), "sqrtsoftplus": F.softplus(logits).sqrt()}[
        kind
    ]
    by_logits = kind == "softmax" and not model.moe_router_pre_softmax
    keys = (logits if by_logits else scores + bias).detach()
    if best := model.moe_router_group_topk:
        groups = keys.unflatten(-1, (model.moe_router_num_groups, -1))
        values = groups.topk(k // best).values.sum(-1)
        keys = groups.where((values >= values.topk(best).values[..., -1:]).unsqueeze(-1), -torch.inf).flatten(-2)
    shares = scores * torch.zeros_like(keys).scatter(-1, keys.topk(k).indices, 1)
    if by_logits or (kind != "softmax" and k > 1):
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return shares * (model.moe_router_topk_scaling_factor or 1)


def attention(q, k, v, window, document_starts, bias=0):
    """All are `[batch, seq, heads, d]`."""
    batch, length, heads, size = q.shape
    k, v = (each.repeat_interleave(heads // each.shape[2], dim=2) for each in (k, v))
    distance = torch.arange(length)[:, None] - torch.arange(length)
    visible = ((distance >= 0) & (distance <= (length if window is None else window))).expand(batch, -1, -1)
    if document_starts is not None:
        document = (torch.arange(batch * length)[:, None] >= torch.as_tensor(document_starts)).sum(1).view(batch, -1)
        visible = visible & (document[:, :, None] == document[:, None, :])
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / size**0.5 + bias
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1), v)


_ACTIVATIONS = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "squared_relu": lambda x: x.relu() ** 2,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def _turned(x, model):
    """RoPE, as a product of complex numbers."""
    size = model.rotary_size
    positions = torch.arange(x.shape[1], dtype=torch.float64) / (model.rotary_seq_len_interpolation_factor or 1)
    angles = positions[:, None, None] * model.rotary_base ** (-torch.arange(0, size, 2, dtype=torch.float64) / size)
    shape, axis = ((-1, 2), -1) if model.rotary_interleaved else ((2, -1), -2)
    turned = torch.complex(*x[..., :size].unflatten(-1, shape).unbind(axis)) * torch.exp(1j * angles)
    return torch.cat([torch.stack([turned.real, turned.imag], axis).flatten(-2), x[..., size:]], -1)


def assert_tensors_close(ours, theirs, tolerance=1e-5):
    """Each within `tolerance` of its own norm.

    A bias added to every key moves no attention weight. Its gradient is zero but for rounding, so it has no norm of
    its own, and is held to that of the queries' bias.
    """
    assert ours.keys() == theirs.keys()
    errors = {}
    for name, expected in theirs.items():
        peer = theirs[name.replace(".k.bias", ".q.bias").replace(".k_norm.bias", ".q_norm.bias")]
        scale = expected.double().norm() if expected.norm() > 1e-4 * peer.norm() else peer.double().norm()
        difference = (ours[name].double() - expected.double()).norm()
        errors[name] = float(difference / scale) if difference else 0.0  # An idle expert's gradient is exactly zero.
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
