"""`megafp8 average`: the mean of any checkpoints that megafp8 reads, as one of its own."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megafp8.config import TokenizerConfig
from megafp8.config.flags import Parser, build, flag
from megafp8.config.idle import cases_without_training, idle_among, name_idle_flags
from megafp8.errors import UserError
from megafp8.printable import short_field


@dataclass(frozen=True)
class Averaging:
    """Averaging."""

    weights: tuple[float, ...] = flag((), "A weight for each checkpoint, on any scale; equal if unset.", at_least=0)
    last: int | None = flag(
        None,
        "Take the last N steps of each SOURCE, which is a --save folder. --weights then lists the oldest first.",
        at_least=1,
    )


def make_parser() -> Parser:
    parser = Parser("megafp8 average", "Take the mean of checkpoints. The tokenizer is theirs, unless flags name one.")
    parser.usage = "%(prog)s SOURCE... --output DIR [FLAGS]"
    parser.add_path("sources", nargs="+", metavar="SOURCE", help="Any checkpoint that megafp8 reads, or a Hub name.")
    parser.add_path("--output", "-o", required=True, metavar="DIR", help="A new or empty folder.")
    parser.add_section(Averaging)
    parser.add_section(TokenizerConfig)
    return parser


def main(argv: Sequence[str]) -> None:
    given = make_parser().read(argv)
    options = build(Averaging, given)
    name_idle_flags(idle_among(given, cases_without_training(given, uses_pad_id=True)))
    _check_weights(options.weights, count=len(given["sources"]) * (options.last or 1))

    from megafp8.checkpoint.average import shares, write_average
    from megafp8.checkpoint.new_folder import require_unused
    from megafp8.formats.detect import chosen_tokenizer
    from megafp8.formats.sources import open_sources, require_apart

    output = Path(given["output"])
    require_unused(output)  # Before anything is downloaded.
    sources = open_sources(given["sources"], options.last)
    require_apart(output, sources)
    tokenizer = chosen_tokenizer(build(TokenizerConfig, given), given, checkpoint=None)
    weights = options.weights or [1.0] * len(sources)
    notes = write_average(sources, weights, output, tokenizer)
    counts = Counter(os.path.realpath(source.path) for source in sources)
    notes += [f"{path} is named {count} times, and counts each time" for path, count in counts.items() if count > 1]
    print(f"Wrote {output}, the mean of:")
    for source, share in zip(sources, shares(weights), strict=True):
        print(f"  {share:.4f}  {short_field(str(source.path))} ({source.format})")
    for note in notes:
        print(f"Note: {note}.")


def _check_weights(weights: Sequence[float], count: int) -> None:
    if weights and len(weights) != count:
        raise UserError(f"--weights has {len(weights)} number(s) for {count} checkpoint(s). Give one for each.")
    if weights and not any(weights):
        raise UserError("--weights are all 0. Make at least one larger.")
