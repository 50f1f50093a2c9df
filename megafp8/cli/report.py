"""`megafp8 report`: turn metrics files into one self-contained HTML page."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megafp8.config.flags import Parser, build, flag
from megafp8.console import warn_alone
from megafp8.errors import UserError
from megafp8.files import staged
from megafp8.report.history import read_history
from megafp8.report.page import is_page, page


@dataclass(frozen=True)
class Charts:
    """Charts."""

    x_axis: str | None = flag(
        None,
        "What the charts are drawn against; steps if unset, or tokens for several runs that all count them.",
        choices=["steps", "tokens"],
    )


def make_parser() -> Parser:
    parser = Parser("megafp8 report", "Draw one or several runs on one HTML page.")
    parser.usage = "%(prog)s METRICS_FILE... [--output FILE] [--x-axis {steps,tokens}]"
    parser.add_path("files", nargs="+", metavar="METRICS_FILE", help="What --metrics-file wrote.")
    parser.add_path("--output", "-o", metavar="FILE", help="The page; the first file's name with .html if unset.")
    parser.add_section(Charts)
    return parser


def main(argv: Sequence[str]) -> None:
    values = make_parser().read(argv)
    paths = [Path(name) for name in values["files"]]
    stems_differ = len({path.stem for path in paths}) == len(paths)
    runs = [read_history(path, name=path.stem if stems_differ else str(path)) for path in paths]
    output = Path(values["output"]) if values["output"] else _default_output(paths[0])
    if os.path.exists(output) and any(output.samefile(path) for path in paths):
        raise UserError(f"The page would overwrite the metrics file {output}. Give another --output.")
    text = page(runs, build(Charts, values).x_axis)
    with staged(output, as_typed=True) as file:
        file.write(text.encode(errors="replace"))
    for path, run in zip(paths, runs, strict=True):
        if run.unreadable_lines:
            warn_alone(f"{path}: passed over {run.unreadable_lines:,} line(s) that are no whole rows.")
    print(output)


def _default_output(metrics: Path) -> Path:
    """The user did not name it, so only an earlier page may be there."""
    output = metrics.with_suffix(".html")
    try:
        with open(output, "rb") as file:
            start = file.read(4096)
    except FileNotFoundError:
        return output
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Give another --output.") from None
    if start and not is_page(start):
        raise UserError(f"{output} exists, and is no report. Give --output, with that name to overwrite it.")
    return output
