"""Choose tensors or layers by regular expressions on their names, as `--freeze` and `--bf16-layers` do."""

import re
from collections.abc import Collection, Sequence

from megafp8.errors import UserError

SHOWN_NAMES = 24


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern may match anywhere in the name."""
    return any(re.search(pattern, name) for pattern in patterns)


def _kind(name: str) -> str:
    return re.sub(r"\.experts\.\d+", ".experts.J", re.sub(r"^layers\.\d+", "layers.N", name))


def require_matches(flag: str, patterns: Sequence[str], names: Collection[str], what: str) -> None:
    """Each pattern must match one of `names`, each of which is that of a `what`."""
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UserError(f"{flag} {pattern} is no regular expression: {error}. For any text, write .*") from None
        if not any(matches(name, [pattern]) for name in names):
            kinds = list(dict.fromkeys(map(_kind, names)))
            shown = ", ".join(kinds if len(kinds) <= SHOWN_NAMES else [*kinds[:SHOWN_NAMES], "..."])
            raise UserError(f"{flag} {pattern} matches no {what}. They are called {shown}.")
