"""How long a transfer keeps its link busy: between GPUs of one node, between nodes, or to the host."""

import math
from collections import defaultdict
from collections.abc import Iterable

from megafp8.config import ParallelConfig
from megafp8.hardware import Gpu
from megafp8.parallel.group import UNEVEN
from megafp8.parallel.host import TO_CARD, TO_HOST
from megafp8.planner.dry_run.meter import BANDWIDTH_SHARE, Work
from megafp8.planner.dry_run.waits import Route

COLLECTIVE_SECONDS = 10e-6
_GATHERS = "gathers", "expert_gathers"
_DATA_PARALLEL = "data", "shards", "replicas", "expert_data", "expert_shards", "expert_replicas", *_GATHERS


def wire_seconds(group: str, kind: str, sent_bytes: int, calls: int, parallel: ParallelConfig, gpu: Gpu) -> float:
    if group in (TO_CARD, TO_HOST):
        return calls * COLLECTIVE_SECONDS + sent_bytes / (gpu.host_gb_per_second * 1e9 * BANDWIDTH_SHARE)
    stride, span = _place(group, parallel)
    if span == stride:
        return 0.0
    rate = gpu.link_gb_per_second
    if parallel.world_size > gpu.per_node and gpu.per_node % span:
        # A ring leaves each node once, so it may use the network shares of all its ranks there.
        sharers = 1 if kind in ("all_to_all", UNEVEN, "send") else max(1, gpu.per_node // stride)
        leaving = 1.0
        if (group, kind) == ("experts", UNEVEN):  # The tokens for the experts on a rank's own node stay there.
            leaving = (span - math.gcd(span, gpu.per_node)) / (span - 1)
        rate = min(rate, sharers * gpu.network_gb_per_second / leaving)
    return calls * COLLECTIVE_SECONDS + sent_bytes / (rate * 1e9 * BANDWIDTH_SHARE)


def _place(group: str, parallel: ParallelConfig) -> tuple[int, int]:
    """A stride and a span: the group's ranks lie so far apart within a run of so many neighbours, as in `Grid`."""
    tp, etp, stage = parallel.tp, parallel.etp, parallel.world_size // parallel.pp
    experts = etp * parallel.ep
    places = {"tp": (1, tp), "kv": (1, tp), "cp": (tp, tp * parallel.cp), "stage": (1, stage)}
    places |= {"etp": (1, etp), "ep": (etp, experts), "experts": (1, experts)}
    for prefix, copy, shards in ("", tp, parallel.shard_ranks), ("expert_", experts, parallel.expert_shard_ranks):
        instance = copy * shards
        places |= {f"{prefix}data": (copy, stage), f"{prefix}replicas": (instance, stage)}
        places |= {f"{prefix}shards": (copy, instance), f"{prefix}gathers": (copy, instance)}
    return places.get(group, (stage, parallel.world_size))


def busiest_link_seconds(work: Work, routes: Iterable[Route], parallel: ParallelConfig, gpu: Gpu) -> float:
    """The host's two directions work side by side, and beside the GPUs' links, which all their groups share."""
    busy: dict[str, float] = defaultdict(float)
    for route in routes:
        link = route[0] if route[0] in (TO_CARD, TO_HOST) else "GPUs"
        busy[link] += wire_seconds(*route, work.sent_bytes[route], work.collectives[route], parallel, gpu)
    return max(busy.values(), default=0.0)


def is_streamed(route: Route) -> bool:
    """Whether a transfer in a typical pass carries a block's weights, gradients or saved activations."""
    return route[0] in (TO_CARD, TO_HOST, *_DATA_PARALLEL)


def is_outward(route: Route) -> bool:
    """Of a streamed transfer: whether it follows the computation that it belongs to, instead of preceding it."""
    return route[0] not in (TO_CARD, *_GATHERS)
