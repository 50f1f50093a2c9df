"""The order of each rank's passes: 1F1B, or interleaved 1F1B when a rank holds several stages.

A rank warms up with forward passes, enough to keep it busy until the first gradient comes back. Then it alternates one
forward pass with one backward pass, so the number of microbatches whose activations it holds stops growing. It ends
with the backward passes that are left.
"""

from typing import NamedTuple


class Action(NamedTuple):
    backward: bool
    stage: int  # Runs on rank `stage % ranks`.
    microbatch: int


def rank_order(rank: int, ranks: int, virtual: int, microbatches: int, training: bool) -> list[Action]:
    """A rank with `virtual` stages takes a round of microbatches through each of them in turn."""
    # A round shorter than the pipeline would leave ranks idle, so the remainder is spread over the full rounds.
    count = max(1, microbatches // ranks)
    rounds = [range(microbatches * index // count, microbatches * (index + 1) // count) for index in range(count)]
    stages = range(rank, ranks * virtual, ranks)
    forwards = _passes(rounds, stages, backward=False)
    if not training:
        return forwards
    backwards = _passes(rounds, stages[::-1], backward=True)
    later_ranks = ranks - 1 - rank
    longest_round = max(map(len, rounds))
    warmup = later_ranks if virtual == 1 else 2 * later_ranks + (virtual - 1) * longest_round
    order = forwards[:warmup]
    steady = forwards[warmup:]
    for forward, backward in zip(steady, backwards, strict=False):
        order += [forward, backward]
    return order + backwards[len(steady) :]


def _passes(rounds: list[range], stages: range, backward: bool) -> list[Action]:
    passes = []
    for members in rounds:
        for stage in stages:
            passes += [Action(backward, stage, microbatch) for microbatch in members]
    return passes
