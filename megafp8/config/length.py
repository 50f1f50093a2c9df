"""The length of a run in tokens."""

import re
from dataclasses import dataclass
from fractions import Fraction

from megafp8.config.flags import flag
from megafp8.errors import UserError

SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def token_count(word: str) -> int:
    match = re.fullmatch(r"(\d{1,38}(?:\.\d{0,38})?(?:E\+?\d\d?)?)([KMBT]?)", word.upper().replace("_", ""))
    if not match or not (tokens := round(Fraction(match[1]) * SUFFIXES[match[2]])):
        raise UserError(f"{word} is not a count of tokens. Write it as in 300B, 1.5T or 2e12")
    return tokens


@dataclass(frozen=True)
class LengthConfig:
    """Run length in tokens."""

    train_tokens: int | None = flag(
        None, "Length of the run in tokens, as in 300B or 2e12: the whole steps that fit.", parse=token_count
    )
