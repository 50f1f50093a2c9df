"""Name what was left out, in a few lines however much it is."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

SKIP_HINT = "--skip-bad-lines skips such documents."

_SHOWN_NAMES = 20
_SHOWN_CHARS = 200  # Of each name.
_SHOWN_ERRORS = 5


@dataclass
class Skipped:
    """The bad documents that `--skip-bad-lines` let pass."""

    count: int = 0
    first_errors: list[str] = field(default_factory=list)

    def add(self, error: str) -> None:
        self.count += 1
        if len(self.first_errors) < _SHOWN_ERRORS:
            self.first_errors.append(error)

    def notes(self) -> list[str]:
        if not self.count:
            return []
        first, *later = self.first_errors
        return [f"Skipped {self.count:,} bad documents, first {first}", *(f"  then {error}" for error in later)]


def listed(names: Collection[str]) -> str:
    """Names from a user's files, which may be many, long, or unfit to print."""
    shortened = (name[:_SHOWN_CHARS] for name in islice(names, _SHOWN_NAMES))
    text = ", ".join(name if name.isprintable() else ascii(name) for name in shortened)
    if len(names) > _SHOWN_NAMES:
        text += f" and {len(names) - _SHOWN_NAMES:,} more"
    return text or "none"


def listed_files(paths: Sequence[Path]) -> str:
    """One of each suffix comes first, so that a thousand pictures do not hide a shard in an unknown format."""
    examples: dict[str, Path] = {}
    for path in paths:
        examples.setdefault(path.suffix, path)
    return listed(dict.fromkeys(map(str, [*examples.values(), *paths])))
