"""The warnings about a run's data, and its epochs, in words for the start-up summary."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_SHOWN = 3  # Of one kind.
_SHOWN_SOURCES = 10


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


def epochs_text(names: Sequence[str], epochs: Sequence[float]) -> str:
    """How often a run goes through each source. Of a large blend, those that it repeats most."""
    if (count := _rounded(min(epochs))) == _rounded(max(epochs)):
        text = f"{count} {'epoch' if count == '1' else 'epochs'}"
        return text if len(names) == 1 else f"{text} of each source"
    ranked = sorted(zip(names, epochs, strict=True), key=lambda source: -source[1])
    parts = [f"{name} {_rounded(own)}" for name, own in ranked[:_SHOWN_SOURCES]]
    if rest := ranked[_SHOWN_SOURCES:]:
        parts.append(f"{len(rest):,} more from {_rounded(rest[-1][1])} to {_rounded(rest[0][1])}")
    return f"epochs ({', '.join(parts)})"


def _rounded(epochs: float) -> str:
    return f"{epochs:,.0f}" if epochs >= 9.95 else f"{epochs:.2g}"
