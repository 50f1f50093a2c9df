"""`megafp8 merge`: join a folder's token datasets into one."""

from collections.abc import Sequence
from pathlib import Path

from megafp8.config.flags import Parser
from megafp8.data.indexed import merge


def main(argv: Sequence[str]) -> None:
    parser = Parser("megafp8 merge", "Join the datasets in a folder, in the order of their names.")
    parser.add_path("--input", required=True, metavar="DIR", help="Folder of .bin and .idx files.")
    parser.add_path("--output-prefix", required=True, metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")
    values = parser.read(argv)
    count, totals = merge(Path(values["input"]), values["output_prefix"])
    print(
        f"Merged {count:,} datasets: {totals.documents:,} documents, {totals.tokens:,} tokens. "
        f"Train with --data-path {values['output_prefix']}"
    )
