"""What every reader cuts its file into."""

from typing import Any, Literal, NamedTuple

from megafp8.errors import UserError


class Record(NamedTuple):
    """One document as it was read.

    Its `value` is still to be parsed if the kind is "json", a table's cells by column if "value", and the text
    itself if "text". A "large" document was not kept.
    """

    place: str  # The file, and the word "line" or "row".
    number: int
    kind: Literal["json", "value", "text", "large"]
    value: Any = None
    chars: int = 0

    def error(self, cause: object) -> UserError:
        return UserError(f"{self.place} {self.number}: {cause}")
