"""From what each rank of a stalled job says of itself, name those that the others are waiting for."""

from typing import NamedTuple

from megafp8.parallel.naming import listed, ranks_text


class Report(NamedTuple):
    """What one rank says of itself. Under NCCL it speaks for its GPU."""

    host: str
    waits: bool  # Whether it is inside a collective.
    calls: dict[str, int] | None  # Collectives started, by group. None if its GPU did not say.


def verdict(reports: dict[int, Report], size: int) -> str:
    if silent := [rank for rank in range(size) if rank not in reports]:
        return f"{ranks_text(silent)} did not answer: frozen, dead or cut off"
    calls = {rank: report.calls for rank, report in sorted(reports.items()) if report.calls is not None}
    if unknown := [rank for rank in range(size) if rank not in calls]:
        return f"the GPU's driver did not answer on {_with_hosts(unknown, reports)}"
    fewest: dict[str, int] = {}
    for own in calls.values():
        for group, count in own.items():
            fewest[group] = min(count, fewest.get(group, count))
    # A rank that has started more of a group's collectives than another member is waiting for that member.
    last = [rank for rank, own in calls.items() if all(count == fewest[group] for group, count in own.items())]
    if busy := [rank for rank in last if not reports[rank].waits]:
        return f"{_with_hosts(busy, reports)} stuck outside any collective"
    if 0 < len(last) < size:
        return f"{_with_hosts(last, reports)} behind the others in their collectives"
    return "every rank waits in a collective, so suspect a device or the network"


def _with_hosts(ranks: list[int], reports: dict[int, Report]) -> str:
    hosts = list(dict.fromkeys(reports[rank].host for rank in ranks))
    return f"{ranks_text(ranks)} (on {listed(hosts)})"
