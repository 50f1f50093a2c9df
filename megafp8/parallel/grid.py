"""The grid of ranks: which groups a rank belongs to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from megafp8.config import Config, ParallelConfig
from megafp8.parallel.control import Control
from megafp8.parallel.group import RECEIVE, SEND, SOLO, Group, Traffic

LARGE_ELEMENTS = 1 << 24  # Of the warm-up's large message, for which NCCL picks the algorithm of a gradient bucket.


class Uses(NamedTuple):
    """What a run's steps send that its layout does not tell."""

    whole_stage: bool  # Delayed scaling joins its amaxes over a stage, and the global balancing loss its votes.
    tied_embedding: bool  # The pipeline's ends sum its gradient.
    gradients_in_pairs: bool
    tp_in_pairs: bool
    muon: bool  # Matrices go to their owners in pairs, and from those to the replicas.
    expert_biases: bool  # The ranks that share an expert sum the gradient of its last bias.

    @classmethod
    def of(cls, config: Config) -> "Uses":
        return cls(
            whole_stage=config.precision.recipe == "delayed" or "global_aux_loss" in config.balancing.types,
            tied_embedding=config.model.tied,
            gradients_in_pairs=config.bf16_gradients and config.parallel.grad_reduce_method == "all-to-all",
            tp_in_pairs=config.parallel.overlaps_tp,
            muon=config.optimizer.uses_muon,
            expert_biases=not config.model.disable_bias_linear,
        )


class Sharing(NamedTuple):
    """How the ranks that hold the same weights divide their state. Gradients are scattered, then summed again."""

    shards: Group  # These ranks have one copy of it between them.
    replicas: Group  # These have the same shard.
    gathers: Group  # `shards` on a connection of its own, so that a block's weights do not queue behind gradients.


@dataclass(frozen=True)
class Grid:
    """One rank's groups. Ranks count through TP first, then CP, DP and PP, as Megatron's do.

    For the routed experts the same ranks count a second time: through ETP, EP, EDP and PP. A dense model has none of
    those groups.
    """

    world: Group = SOLO
    tp: Group = SOLO
    cp: Group = SOLO
    dp: Group = SOLO
    pp: Group = SOLO
    sp: Group = SOLO  # `tp` under sequence parallelism, else a group of one.
    data: Group = SOLO  # DP and CP: the ranks that hold the same weights, and sum their gradients.
    shards: Group = SOLO  # This and the next two divide `data`; see `Sharing`.
    replicas: Group = SOLO
    gathers: Group = SOLO  # A group of one unless the weights are sharded.
    stage: Group = SOLO  # TP, CP and DP: the ranks that hold the same layers.
    ends: Group = SOLO  # The first and last pipeline ranks, which both hold a tied embedding.
    kv: Group = SOLO  # The TP ranks that hold the same K and V head, when there are more ranks than heads.
    etp: Group = SOLO  # The ranks that share each matrix of the same experts.
    ep: Group = SOLO
    experts: Group = SOLO  # ETP and EP: the ranks that have every expert once between them. Tokens travel among them.
    expert_data: Group = SOLO  # EDP: to the experts what `data` is to the rest. The next three divide it.
    expert_shards: Group = SOLO
    expert_replicas: Group = SOLO
    expert_gathers: Group = SOLO
    control: Control = Control()

    @classmethod
    def build(cls, config: ParallelConfig, kv_heads: int, rank: int, control: Control | None = None) -> "Grid":
        """Make `rank`'s groups. Every rank calls this together, except that without `control` it is a dry run.

        The ranks form an array `[pp, dp, cp, tp]`. Each kind of group is that array rearranged so that a row is one
        group. PyTorch needs every rank to create every group, in the same order, even those that it is no member of.
        """
        ranks = np.arange(config.world_size).reshape(config.pp, config.dp, config.cp, config.tp)
        pipelines = ranks.reshape(config.pp, -1).T
        data = ranks.transpose(0, 3, 1, 2).reshape(-1, config.dp * config.cp)
        partitions = {
            "world": ranks.reshape(1, -1),
            "tp": ranks.reshape(-1, config.tp),
            "cp": ranks.swapaxes(2, 3).reshape(-1, config.cp),
            "dp": np.moveaxis(ranks, 1, -1).reshape(-1, config.dp),
            "pp": pipelines,
            "data": data,
            "stage": ranks.reshape(config.pp, -1),
            "ends": pipelines[:, sorted({0, config.pp - 1})],
            "kv": ranks.reshape(-1, max(1, config.tp // kv_heads)),
        }
        partitions |= _divided("", data, config.shard_ranks, config.streams_weights)
        if config.has_experts:
            partitions |= _expert_partitions(config)
        connect = _connector(timedelta(minutes=config.distributed_timeout_minutes))
        traffic = Traffic()
        groups = {}
        for name, partition in partitions.items():
            for members in partition.tolist():
                handle = connect(_connection(name, members)) if control and len(members) > 1 else None
                if rank in members:
                    groups[name] = Group(name, members, rank, handle, traffic)
        groups.setdefault("shards" if config.shard_ranks > 1 else "replicas", groups["data"])
        if config.has_experts:
            whole = "expert_shards" if config.expert_shard_ranks > 1 else "expert_replicas"
            groups.setdefault(whole, groups["expert_data"])
        sp = groups["tp"] if config.splits_tokens else SOLO
        return cls(**groups, sp=sp, control=control or Control())

    def is_for_experts(self, data_parallel: Group) -> bool:
        """Whether the parameters that these ranks hold alike are routed experts'."""
        return data_parallel is self.expert_data and data_parallel is not self.data

    def place(self, data_parallel: Group) -> dict[str, Group]:
        """By name, the groups whose ranks hold other parts of such a parameter."""
        return {"ep": self.ep, "etp": self.etp} if self.is_for_experts(data_parallel) else {"tp": self.tp}

    def sharing(self, data_parallel: Group) -> Sharing:
        """For the parameters that these ranks hold alike."""
        if data_parallel is self.data:
            return Sharing(self.shards, self.replicas, self.gathers)
        if data_parallel is self.expert_data:
            return Sharing(self.expert_shards, self.expert_replicas, self.expert_gathers)
        return Sharing(SOLO, data_parallel, SOLO)

    def communicators(self, uses: Uses) -> int:
        return len({_connection(group.name, group.ranks) for group in self.in_use(uses)})

    def in_use(self, uses: Uses) -> list[Group]:
        """The groups that send anything, in an order that all ranks share. Those with equal ranks connect once."""
        groups = [self.world, self.tp, self.cp, self.pp, self.shards, self.replicas, self.gathers, self.kv]
        groups += [self.experts, *self.sharing(self.expert_data)]
        if uses.expert_biases or uses.muon:
            groups.append(self.etp)
        if uses.whole_stage:
            groups.append(self.stage)
        if uses.tied_embedding:
            groups.append(self.ends)
        return [group for group in groups if group.size > 1]

    def connect(self, device: torch.device, uses: Uses) -> None:
        """Make every connection that a step will use, on all ranks together.

        Both libraries connect at first use. NCCL allocates then, for each algorithm and each pair of ranks, and in
        mid-step PyTorch's cache would hold the whole card. It also needs every rank of a group in the first call,
        which a pipeline transfer does not have. Gloo blocks until the peer connects too, and misses its death.
        """
        if self.world.handle is None:
            return
        shards, replicas = (self.shards, self.expert_shards), (self.replicas, self.expert_replicas)
        for group in self.in_use(uses):
            sums_gradients = group in (*shards, *replicas)
            in_pairs = (sums_gradients and uses.gradients_in_pairs) or (group is self.tp and uses.tp_in_pairs)
            in_pairs |= uses.muon and group in (*shards, self.tp, self.etp)
            # NCCL picks its algorithm by the size, and a step has both tiny sums and large ones.
            for width in (1, LARGE_ELEMENTS // group.size) if device.type == "cuda" else (1,):
                x = torch.zeros(group.size * width, device=device)
                summed = group.all_reduce(x).wait()
                shard = group.reduce_scatter(summed).wait()
                group.all_gather(shard).wait()
                if group in (self.cp, self.experts) or in_pairs:
                    group.all_to_all(x).wait()
                if uses.muon and group in replicas:
                    group.broadcast(x, 0).wait()
        if self.pp.size > 1:
            for step in 1, -1:
                sent, received = torch.zeros(2, LARGE_ELEMENTS if device.type == "cuda" else 1, device=device)
                receiver = (self.pp.rank + step) % self.pp.size
                sender = (self.pp.rank - step) % self.pp.size
                self.pp.exchange([(SEND, receiver, sent), (RECEIVE, sender, received)]).wait()
        self.world.traffic.sent_bytes.clear()
        self.world.traffic.calls.clear()
        self.world.traffic.latest = None


def _expert_partitions(config: ParallelConfig) -> dict[str, np.ndarray]:
    """From the ranks as an array `[pp, edp, ep, etp]`."""
    ranks = np.arange(config.world_size).reshape(config.pp, config.edp, config.ep, config.etp)
    data = np.moveaxis(ranks, 1, -1).reshape(-1, config.edp)
    return {
        "etp": ranks.reshape(-1, config.etp),
        "ep": ranks.swapaxes(2, 3).reshape(-1, config.ep),
        "experts": ranks.reshape(-1, config.ep * config.etp),
        "expert_data": data,
        **_divided("expert_", data, config.expert_shard_ranks, config.streams_weights),
    }


def _divided(prefix: str, data: np.ndarray, shard_ranks: int, streams_weights: bool) -> dict[str, np.ndarray]:
    """The groups of a `Sharing`, unless the rows of `data` serve as they are."""
    instances = data.reshape(len(data), -1, shard_ranks)
    partitions = {}
    if min(instances.shape[1:]) > 1:
        partitions[f"{prefix}shards"] = instances.reshape(-1, shard_ranks)
        partitions[f"{prefix}replicas"] = instances.swapaxes(1, 2).reshape(-1, instances.shape[1])
    if streams_weights and shard_ranks > 1:
        partitions[f"{prefix}gathers"] = instances.reshape(-1, shard_ranks)
    return partitions


class _Connection(NamedTuple):
    ranks: tuple[int, ...]
    is_for_gathers: bool


def _connection(name: str, ranks: Sequence[int]) -> _Connection:
    """Groups of equal ranks share one, since each costs device memory on NCCL. Only the gathers have their own."""
    return _Connection(tuple(ranks), name.endswith("gathers"))


def _connector(timeout: timedelta) -> Callable[[_Connection], Any]:
    """Make process groups, each once."""
    made: dict[_Connection, Any] = {}

    def connect(connection: _Connection) -> Any:
        if connection not in made:
            # At normal priority a GEMM that fills every multiprocessor may start first, and nothing would overlap.
            options = None
            if dist.get_backend() == "nccl":
                options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
                options._timeout = timeout  # Or PyTorch warns that the two differ.
            # The timeout is not inherited.
            made[connection] = dist.new_group(list(connection.ranks), timeout, pg_options=options)
        return made[connection]

    return connect
