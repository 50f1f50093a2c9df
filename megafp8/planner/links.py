"""How long a transfer keeps its link busy: between GPUs of one node, between nodes, or to the host."""

from collections import defaultdict
from collections.abc import Iterable

from megafp8.config import ParallelConfig
from megafp8.hardware import Gpu
from megafp8.parallel.group import UNEVEN
from megafp8.parallel.host import TO_CARD, TO_HOST
from megafp8.planner.dry_run.meter import BANDWIDTH_SHARE, Work
from megafp8.planner.dry_run.waits import Route

COLLECTIVE_SECONDS = 10e-6
_DATA_PARALLEL = "data", "shards", "replicas", "gathers"


def wire_seconds(group: str, kind: str, sent_bytes: int, calls: int, parallel: ParallelConfig, gpu: Gpu) -> float:
    """A group's ranks lie `stride` apart within a run of `span` neighbours, in the order that `Grid` gives them."""
    if group in (TO_CARD, TO_HOST):
        return calls * COLLECTIVE_SECONDS + sent_bytes / (gpu.host_gb_per_second * 1e9 * BANDWIDTH_SHARE)
    tp, stage, world = parallel.tp, parallel.world_size // parallel.pp, parallel.world_size
    instance = tp * parallel.shard_ranks
    places = {"tp": (1, tp), "kv": (1, tp), "cp": (tp, tp * parallel.cp), "data": (tp, stage), "stage": (1, stage)}
    places |= {"shards": (tp, instance), "gathers": (tp, instance), "replicas": (instance, stage)}
    stride, span = places.get(group, (stage, world))
    if span == stride:
        return 0.0
    rate = gpu.link_gb_per_second
    if world > gpu.per_node and gpu.per_node % span:
        # A ring leaves each node once, so it may use the network shares of all its ranks there.
        sharers = 1 if kind in ("all_to_all", UNEVEN, "send") else max(1, gpu.per_node // stride)
        rate = min(rate, sharers * gpu.network_gb_per_second)
    return calls * COLLECTIVE_SECONDS + sent_bytes / (rate * 1e9 * BANDWIDTH_SHARE)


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
    return route[0] not in (TO_CARD, "gathers")
