"""`megafp8 report`: turn metrics files into one self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

from megafp8.config.flags import Parser
from megafp8.errors import UserError
from megafp8.report.history import read_history
from megafp8.report.page import page


def main(argv: Sequence[str]) -> None:
    parser = Parser("megafp8 report", "Draw one or several runs on one HTML page.")
    parser.usage = "%(prog)s METRICS_FILE... [--output FILE]"
    parser.add_path("files", nargs="+", metavar="METRICS_FILE", help="What --metrics-file wrote.")
    parser.add_path("--output", "-o", metavar="FILE", help="The page; the first file's name with .html if unset.")
    values = parser.read(argv)
    paths = [Path(name) for name in values["files"]]
    stems_differ = len({path.stem for path in paths}) == len(paths)
    runs = [read_history(path, name=path.stem if stems_differ else str(path)) for path in paths]
    text = page(runs)
    output = Path(values["output"]) if values["output"] else paths[0].with_suffix(".html")
    if output.exists() and any(output.samefile(path) for path in paths):
        raise UserError(f"The page would overwrite the metrics file {output}. Give another --output.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Give another --output.") from None
    print(output)
