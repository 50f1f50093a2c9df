"""What a training step's routers count, and how much their auxiliary losses weigh.

A balancing loss over a set of T tokens is `E * sum_e F_e * P_e`. Each token votes for its k best experts. F is an
expert's share of the votes, and P the mean of its normalised scores. Only P has a gradient. So, once the votes are
known, the loss is a sum over tokens: each pays for its scores, at prices that are the votes. A rank needs nothing else
of the others' tokens. The three losses differ only in the set: a microbatch, a sequence, or the step so far.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.parallel import Grid, Pending
from megafp8.parallel.copies import to_device

# The losses' names in the metrics and the log, which are Megatron's.
COLUMNS = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}
ROUTER_Z_LOSS = "z_loss"


def columns_of(config: Config) -> list[str]:
    """Those that a run logs. A balancing loss that is listed with a coefficient of 0 is not computed, and shows 0."""
    balancing = [COLUMNS[name] for name in config.balancing.coefficients]
    return balancing if config.balancing.moe_z_loss_coeff is None else [*balancing, ROUTER_Z_LOSS]


@dataclass(frozen=True)
class Balance:
    """A step's figures, over all ranks. Each array has a row for each router of the whole model."""

    routers: Sequence[str]
    loads: np.ndarray  # [routers, experts]: the pairs that each expert took.
    pairs: int  # That each router chose, before any was dropped.
    losses: dict[str, np.ndarray]  # By column, without their coefficients.

    @property
    def mean_losses(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.losses.items()}

    def bias_steps(self, rate: float) -> np.ndarray:
        """FP32 `[routers, experts]`: up for an expert with less than the mean load, and down for one with more."""
        shortfall = self.loads.sum(axis=1, keepdims=True) - self.loads.shape[1] * self.loads
        return np.sign(shortfall).astype(np.float32) * np.float32(rate)


@dataclass(frozen=True)
class Votes:
    """One microbatch's, on their way from the forward pass to the backward pass. Both are int32."""

    by_sequence: Pending | None  # [sequences, experts], whole across the ranks that share the microbatch.
    of_all_ranks: Pending | None  # [1, experts]


class Ledger:
    """One step's, on one rank. A router books a microbatch in its backward pass, which no recomputation repeats."""

    def __init__(
        self,
        config: Config,
        routers: Sequence[str],
        grid: Grid,
        device: torch.device,
        batch_shape: tuple[int, ...],
        loss_scale: float,
    ) -> None:
        """`batch_shape` is this replica's microbatches, the sequences in each, and their length."""
        self._rows = {name: row for row, name in enumerate(routers)}
        self._grid = grid
        self._experts = experts = config.model.num_experts or 0
        balancing, k = config.balancing, config.model.moe_router_topk
        microbatches, sequences, length = batch_shape
        tokens, replicas = sequences * length, grid.dp.size
        self._pairs = microbatches * replicas * tokens * k
        self._losses = [name for name, coefficient in balancing.coefficients.items() if coefficient]
        self._columns = columns_of(config)

        # What turns a sum of terms into this rank's share of one microbatch's value.
        per_term = {
            "aux_loss": experts / (k * tokens**2),
            "seq_aux_loss": experts / (k * length**2 * sequences),
            "global_aux_loss": experts / (k * (replicas * tokens) ** 2),
        }
        shares = np.array([*(per_term[name] for name in self._losses), 1 / tokens]) / (microbatches * replicas)
        coefficients = [*(balancing.coefficients[name] for name in self._losses), balancing.moe_z_loss_coeff or 0.0]
        self.factors: Tensor | None = None  # The gradient of each kind of term.
        if self._losses or ROUTER_Z_LOSS in self._columns:
            self.factors = to_device((shares * coefficients * loss_scale).astype(np.float32), device)
        # The replicas' shares of the global loss make one value. Megatron logs that, but averages their gradients.
        self._to_values = shares * [replicas if name == "global_aux_loss" else 1 for name in (*self._losses, None)]
        self.table = torch.zeros(len(routers), experts + len(shares), dtype=torch.float64, device=device)
        self._so_far: dict[str, tuple[Tensor, int]] = {}  # A router's votes on all ranks, and their microbatches.

    def blank(self) -> "Ledger":
        """One with the same weights and nothing booked, for a microbatch that is to count for nothing."""
        other = copy.copy(self)
        other.table, other._so_far = torch.zeros_like(self.table), {}
        return other

    @property
    def takes_votes(self) -> bool:
        return bool(self._losses)

    def share_votes(self, own: Tensor) -> Votes:
        """Start to sum this rank's votes, int32 `[sequences, experts]`, which it may overwrite."""
        grid, by_sequence, of_all_ranks = self._grid, None, None
        if "global_aux_loss" in self._losses:
            total = own.sum(dim=0, keepdim=True, dtype=torch.int32)
            of_all_ranks = grid.stage.all_reduce(total if self._speaks else total.zero_())
        if self._losses != ["global_aux_loss"]:
            by_sequence = grid.sp.all_reduce(own)
            if grid.cp.size > 1:
                by_sequence = grid.cp.all_reduce(by_sequence.wait())
        return Votes(by_sequence, of_all_ranks)

    def prices(self, router: str, votes: Votes, sequences: int) -> Tensor:
        """FP32 `[sequences, losses * experts]`. Call it once for each microbatch, in their order."""
        found = {}
        if votes.by_sequence:
            found["seq_aux_loss"] = votes.by_sequence.wait().float()
            if "aux_loss" in self._losses:
                found["aux_loss"] = found["seq_aux_loss"].sum(dim=0, keepdim=True)
        if votes.of_all_ranks:
            before, count = self._so_far.get(router, (0, 0))
            total, count = self._so_far[router] = votes.of_all_ranks.wait().float() + before, count + 1
            found["global_aux_loss"] = total / count
        return torch.cat([found[name].expand(sequences, -1) for name in self._losses], dim=1)

    def book(self, router: str, loads: Tensor, terms: Tensor | None) -> None:
        if self._speaks:
            row = self.table[self._rows[router]]
            row[: self._experts].add_(loads)
            if terms is not None:
                row[self._experts :].add_(terms.sum(dim=0, dtype=torch.float64))

    def balance(self, sums: Sequence[float]) -> Balance:
        """From the sum of all ranks' tables, flat."""
        loads, terms = np.split(np.array(sums).reshape(self.table.shape), [self._experts], axis=1)
        names = [*(COLUMNS[name] for name in self._losses), ROUTER_Z_LOSS]
        values = dict(zip(names, (terms * self._to_values).T, strict=True))
        losses = {name: values.get(name, np.zeros(len(loads))) for name in self._columns}
        return Balance(list(self._rows), loads, self._pairs, losses)

    @property
    def _speaks(self) -> bool:
        """Without sequence parallelism, all tensor-parallel ranks have the same tokens."""
        return self._grid.sp.size > 1 or self._grid.tp.rank == 0
