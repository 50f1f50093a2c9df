"""What a bucket keeps, in which types, and where."""

from typing import NamedTuple

import torch

from megafp8.config import Config
from megafp8.model import Parameter
from megafp8.optim.rule import Slot, UpdateRule
from megafp8.parallel import Grid, Sharing

LARGE = "matrix", "words"  # The kinds whose weights and gradients may leave the device. The rest stay there, whole.


class Storage(NamedTuple):
    """Parameters share a bucket only if they agree on all of it."""

    sharing: Sharing
    grads: torch.dtype | None  # In which the backward pass sums them. None if the parameters do not train.
    kept_grads: torch.dtype | None  # In which this rank keeps their sums.
    slots: tuple[Slot, ...]
    rule: type[UpdateRule] | None  # Its class, since Muon's buckets take passes of their own.
    fp8_weights: bool  # The layers read FP8 data, and only the held weights have more bits.
    streams_weights: bool  # They are whole on the device only while they are used.
    shards_grads: bool
    offloaded: frozenset[str]
    stays_fp32: bool  # The weights do, whatever the model's type.

    @property
    def streams_grads(self) -> bool:
        return self.shards_grads or "gradients" in self.offloaded

    @classmethod
    def of(cls, parameter: Parameter, rule: UpdateRule | None, config: Config, grid: Grid) -> "Storage":
        """`rule` is None if the parameter does not train."""
        parallel, is_large = config.parallel, parameter.kind in LARGE
        sharing = grid.sharing(parameter.data_parallel)
        is_sharded = is_large and sharing.shards.size > 1
        shards_grads = is_sharded and parallel.shards_gradients
        # An embedding row's gradient is the sum of many small ones, which BF16 would drop. A shard, though, is added to
        # only once a microbatch, like any matrix's gradient.
        grads = torch.bfloat16 if config.bf16_gradients and parameter.kind == "matrix" else torch.float32
        kept_grads = torch.bfloat16 if config.bf16_gradients and shards_grads else grads
        return cls(
            sharing=sharing,
            grads=grads if rule else None,
            kept_grads=kept_grads if rule else None,
            slots=rule.slots(parameter) if rule else (),
            rule=type(rule) if rule else None,
            fp8_weights=parameter.in_fp8_gemm and fp8_gather_obstacle(config) is None,
            streams_weights=(is_sharded and parallel.shards_weights) or (is_large and "weights" in parallel.offloaded),
            shards_grads=shards_grads,
            offloaded=parallel.offloaded if is_large else parallel.offloaded & {"optimizer"},
            stays_fp32=parameter.stays_fp32,
        )


def fp8_gather_obstacle(config: Config) -> str | None:
    """Why the layers do not read weights that were cast to FP8 at the last update, or None if they do.

    Holding them so saves all but one byte of every weight, and costs a shard of them in the model's type. Weights that
    are fetched for each use always travel so, if the recipe allows it.
    """
    precision, parallel = config.precision, config.parallel
    if not (precision.fp8_format and (precision.fp8_param_gather or parallel.streams_weights)):
        return "it needs --fp8-format"
    if precision.recipe == "blockwise":
        return "a shard cannot scale whole 128 x 128 blocks"
    if parallel.shard_ranks <= 2 and not parallel.streams_weights and "optimizer" not in parallel.offloaded:
        return "it saves memory only with --use-distributed-optimizer on more than two ranks, or --offload optimizer"
    return None
