"""Rank the datasets that the runs were evaluated on, so that a page shows those which are getting worse."""

from collections.abc import Sequence
from typing import NamedTuple

from megafp8.printable import short_field
from megafp8.report.curves import Trend
from megafp8.report.history import History

MOST_NAME_CHARS = 200


class SourceLoss(NamedTuple):
    """One run's on one dataset. At least one split has it."""

    run: str
    valid: Trend | None
    test: Trend | None


def ranked_sources(runs: Sequence[History]) -> dict[str, list[SourceLoss]]:
    """By name. First come those whose validation loss is furthest above its lowest in any run, then the highest."""
    found: dict[str, list[SourceLoss]] = {}
    for run in runs:
        valid, test = run.valid_sources.trends(), run.test_sources.trends()
        for name in valid | test:
            found.setdefault(name, []).append(SourceLoss(run.name, valid.get(name), test.get(name)))

    def concern(name: str) -> tuple[float, float]:
        return max(((each.valid.rise, each.valid.last) for each in found[name] if each.valid), default=(-1, 0))

    return {name: found[name] for name in sorted(found, key=concern, reverse=True)}


def shown_name(name: str) -> str:
    """One short line. A path keeps its end, which tells it from its neighbours."""
    return short_field(name, MOST_NAME_CHARS)
