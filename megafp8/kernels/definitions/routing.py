"""Choose each token's experts from the router's logits, and take the gradients of its weights and losses back to them.

A token's scores are the softmax, the sigmoid, or the root of the softplus of its logits. Everything here is FP32, and
`route` and `route_backward` treat each token by itself. Of equal candidates the one with the lowest index is taken.

A rank's tokens are a part of a microbatch, whose sequences each have `stretch` tokens here. Token `t` belongs to
sequence `(first + t) // stretch`.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
TINY = 1e-20  # Added to a sum of scores that is divided by.
FAR = 1e30  # Keys are held within this, and NaN counts as the least. So any logits give distinct experts in range.
SINKHORN_EPSILON, SINKHORN_TOLERANCE, SINKHORN_STEPS = 1e-8, 1e-4, 1000


def route(
    logits: Tensor,
    bias: Tensor | None,
    score: str,
    by_scores: bool,
    groups: int,
    kept_groups: int,
    normalised: bool,
    scale: float,
    first: int,
    stretch: int,
    chosen: Tensor,
    weights: Tensor,
    loads: Tensor | None,
    votes: Tensor | None,
) -> None:
    """From `logits`, `[tokens, experts]`, fill `chosen`, int32 `[tokens, k]`, best first, and their `weights`.

    An expert's key is its logit, or its score if `by_scores`, plus its entry of `bias`. The experts form `groups`
    consecutive groups. A group is worth the sum of its `k // kept_groups` largest keys, taken from the largest down.
    The `k` largest keys in the `kept_groups` best groups are chosen. Their weights are their scores, divided by the sum
    of those if `normalised`, times `scale`.

    Two int32 counts are added to. `loads`, `[experts]`, counts the choices. `votes`, `[sequences, experts]`, counts
    each token's `k` largest logits, which bias and groups have no say in.
    """
    k, scores = chosen.shape[1], _scores(logits, score)
    keys = scores if by_scores else logits
    keys = _bounded(keys if bias is None else keys + bias)
    if kept_groups < groups:
        keys = _in_best_groups(keys, groups, kept_groups, k // kept_groups)
    best = _largest(keys, k)
    chosen.copy_(best)
    weights.copy_(_weights(logits, scores, best, score, normalised) * scale)
    if loads is not None:
        loads.index_add_(0, best.flatten(), loads.new_ones(best.numel()))
    if votes is not None:
        plain = _largest(_bounded(logits), k)
        places = _sequences(logits, first, stretch).unsqueeze(1).expand_as(plain), plain
        votes.index_put_(places, votes.new_ones(()), accumulate=True)


def route_backward(
    logits: Tensor,
    chosen: Tensor,
    weights_grad: Tensor,
    score: str,
    normalised: bool,
    scale: float,
    first: int,
    stretch: int,
    prices: Tensor | None,
    factors: Tensor | None,
    logits_grad: Tensor,
    terms: Tensor | None,
) -> None:
    """The gradient of the logits, in any float type, through `route`'s weights and through the auxiliary losses.

    Those are sums of `terms`, `[tokens, losses + 1]`, which this also writes. `prices`, which is
    `[sequences, losses * experts]`, has a vector for each balancing loss. A token's term is the product of that with
    its scores, divided by their sum. Its last term is the square of its logsumexp. `factors`, `[losses + 1]`, has the
    gradient of each column of terms.

    `chosen` is as `route` wrote it. An index out of range is taken as the nearest that is in range.
    """
    tokens, experts = logits.shape
    scores, best = _scores(logits, score), chosen.long().clamp(0, experts - 1)
    upstream = weights_grad * scale
    if normalised:
        weights = _weights(logits, scores, best, score, normalised)
        upstream = upstream - (upstream * weights).sum(dim=1, keepdim=True)
        # Under softmax the weights are a softmax of the chosen logits, and the others get no gradient from them.
        upstream = upstream * weights if score == "softmax" else upstream / _total(scores.gather(1, best))
    at_chosen = torch.zeros_like(logits).scatter_add_(1, best, upstream)
    is_of_logits = normalised and score == "softmax"
    grad = at_chosen if is_of_logits else torch.zeros_like(logits)
    scores_grad = torch.zeros_like(logits) if is_of_logits else at_chosen
    if terms is not None and factors is not None:
        if prices is not None:
            own = prices[_sequences(logits, first, stretch)].view(tokens, len(factors) - 1, experts)
            total = _total(scores)
            terms[:, :-1] = (own * (scores / total).unsqueeze(1)).sum(dim=2)
            scores_grad += ((own - terms[:, :-1, None]) * factors[:-1, None]).sum(dim=1) / total
        logsumexp = logits.logsumexp(dim=1)
        terms[:, -1] = logsumexp.square()
        grad += (2 * factors[-1] * logsumexp).unsqueeze(1) * logits.softmax(dim=1)
    logits_grad.copy_(grad + _through_scores(scores_grad, logits, scores, score))


def sinkhorn(logits: Tensor, bias: Tensor) -> None:
    """Fill `bias`, `[experts]`, with what to add to the logits for all experts to be about equally wanted.

    The rows and the columns of `exp(logits)` are scaled in turn to even sums, until the columns' factors move by no
    more than the tolerance on average, or are not finite. The bias is their logarithm. This definition reads the device
    at each step, where a kernel takes all of them in one launch.
    """
    cost = logits.exp()
    tokens, experts = cost.shape
    columns = cost.new_ones(experts)
    for _ in range(SINKHORN_STEPS if tokens else 0):
        rows = 1 / (tokens * ((cost * columns).sum(dim=1) + SINKHORN_EPSILON))
        before, columns = columns, 1 / (experts * ((cost * rows.unsqueeze(1)).sum(dim=0) + SINKHORN_EPSILON))
        if not (columns - before).abs().mean() > SINKHORN_TOLERANCE:
            break
    bias.copy_(columns.log())


def weights_of(logits: Tensor, chosen: Tensor, score: str, normalised: bool) -> Tensor:
    """What `route` would give these choices, before its scale. It is no operation, since only audits need it."""
    return _weights(logits, _scores(logits, score), chosen.long(), score, normalised)


def _scores(logits: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return logits.softmax(dim=1)
    return logits.sigmoid() if score == "sigmoid" else softplus(logits).sqrt()


def _through_scores(grad: Tensor, logits: Tensor, scores: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return scores * (grad - (grad * scores).sum(dim=1, keepdim=True))
    if score == "sigmoid":
        return grad * scores * (1 - scores)
    return grad * logits.sigmoid() / (2 * scores + TINY)


def _weights(logits: Tensor, scores: Tensor, best: Tensor, score: str, normalised: bool) -> Tensor:
    if normalised and score == "softmax":
        return logits.gather(1, best).softmax(dim=1)
    taken = scores.gather(1, best)
    return taken / _total(taken) if normalised else taken


def _total(scores: Tensor) -> Tensor:
    return scores.sum(dim=1, keepdim=True) + TINY


def _bounded(keys: Tensor) -> Tensor:
    return keys.nan_to_num(-FAR).clamp(-FAR, FAR) + 0.0  # The sum makes -0 into 0, which a GPU's sort may tell apart.


def _largest(keys: Tensor, count: int) -> Tensor:
    return keys.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _in_best_groups(keys: Tensor, groups: int, kept: int, counted: int) -> Tensor:
    """The keys, with minus infinity in the other groups."""
    grouped = keys.unflatten(1, (groups, -1))
    worth = torch.zeros_like(grouped[:, :, 0])
    for largest in grouped.topk(counted, dim=2).values.unbind(dim=2):
        worth += largest
    is_out = torch.ones_like(worth, dtype=torch.bool).scatter_(1, _largest(worth, kept), False)
    return grouped.masked_fill(is_out.unsqueeze(2), -torch.inf).flatten(1)


def _sequences(logits: Tensor, first: int, stretch: int) -> Tensor:
    return torch.arange(first, first + len(logits), device=logits.device) // stretch
