"""Name ranks in a message, briefly also when there are thousands."""

from collections.abc import Iterable, Sequence

MOST_LISTED = 8


def ranks_text(ranks: Iterable[int]) -> str:
    """Name ascending ranks, with a range for each stretch of consecutive ones."""
    stretches: list[list[int]] = []
    for rank in ranks:
        if stretches and stretches[-1][-1] == rank - 1:
            stretches[-1].append(rank)
        else:
            stretches.append([rank])
    text = ", ".join(f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in stretches[:MOST_LISTED])
    if unlisted := sum(map(len, stretches[MOST_LISTED:])):
        text += f" and {unlisted} more"
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, and a count of the rest."""
    text = separator.join(items[:MOST_LISTED])
    return f"{text} and {len(items) - MOST_LISTED} more" if len(items) > MOST_LISTED else text
