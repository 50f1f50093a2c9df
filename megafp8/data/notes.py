"""The warnings about a run's data, as lines for the start-up summary."""

from collections.abc import Iterable
from typing import NamedTuple

_SHOWN = 3  # Of one kind.


class Note(NamedTuple):
    """A blend may have the same fault in a thousand datasets, and those must not crowd out a fault of another kind."""

    kind: str
    text: str


def warning_lines(notes: Iterable[Note]) -> list[str]:
    """One line for each kind."""
    by_kind: dict[str, list[str]] = {}
    for note in dict.fromkeys(notes):
        by_kind.setdefault(note.kind, []).append(note.text)
    lines = []
    for texts in by_kind.values():
        more = f"; and {len(texts) - _SHOWN:,} more like these" if len(texts) > _SHOWN else ""
        lines.append(f"warning: {'; '.join(texts[:_SHOWN])}{more}")
    return lines
