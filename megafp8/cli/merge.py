"""`megafp8 merge`: join a folder's token datasets into one."""

from collections.abc import Sequence
from pathlib import Path

from megafp8.cli.failures import unwinding_on_sigterm
from megafp8.config.flags import Parser
from megafp8.console import warn_alone
from megafp8.data.merge import merge

_NAMED = 20


def make_parser() -> Parser:
    parser = Parser("megafp8 merge", "Join the datasets in a folder, in the order of their names.")
    parser.add_path("--input", required=True, metavar="DIR", help="Folder of .bin and .idx files.")
    parser.add_path("--output-prefix", required=True, metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")
    return parser


def main(argv: Sequence[str]) -> None:
    values = make_parser().read(argv)
    with unwinding_on_sigterm():
        merged = merge(Path(values["input"]), values["output_prefix"])
    if names := merged.left_out:
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        warn_alone(f"Not merged, being folders, hidden, or neither .bin nor .idx: {', '.join(names[:_NAMED])}{more}.")
    print(
        f"Merged {merged.datasets:,} datasets: {merged.documents:,} documents, {merged.tokens:,} tokens. "
        f"Train with --data-path {values['output_prefix']}"
    )
