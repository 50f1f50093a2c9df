"""Lines for people, from one rank, and the sizes and tables in them."""

import io
import json
import sys
from collections.abc import Sequence
from typing import Literal, Protocol

from rich.console import Console
from rich.filesize import pick_unit_and_suffix
from rich.table import Table
from rich.text import Text

from megafp8.printable import short_lines, short_message
from megafp8.stdio import Results, Summary, write_log

MAX_LOG_LINE_CHARS = 8000  # The summary names all the flags without effect on one line.
_SIZE_UNITS = ["B", "kB", "MB", "GB"]  # Terabytes stay in GB, to be compared with a card's memory.
_UNLIMITED_WIDTH = 1_000_000


class Ranks(Protocol):
    """This process's place in the job."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...


def say(control: Ranks, text: str, last_rank: bool = False) -> None:
    """Megatron's log lines come from the last rank, and its users' scripts look for them on the last node."""
    speaker = control.size - 1 if last_rank else 0
    if control.rank == speaker:
        write_log(sys.stdout, f"{short_lines(text, MAX_LOG_LINE_CHARS)}\n")


def warn(control: Ranks, text: str) -> None:
    if control.rank == 0:
        warn_alone(text)


def warn_alone(text: str) -> None:
    """For what only this rank knows."""
    write_log(sys.stderr, f"megafp8: warning: {short_message(text)}\n")


def remark(text: str) -> None:
    """A line beside a command's results, on standard error."""
    write_log(sys.stderr, f"{short_lines(text)}\n")


def remark_notes(notes: Sequence[str]) -> None:
    """Those on a checkpoint, for a command that has no start-up summary."""
    for note in notes:
        remark(f"Note: {note}.")


def print_verbatim(text: str) -> None:
    """For text that is itself the result. A file or a pipe gets it as it is, and only a terminal gets it escaped."""
    if isinstance(sys.stdout, Results) and not sys.stdout.isatty():
        sys.stdout.write_unescaped(f"{text}\n")
    else:
        print(text)


def print_command(words: str) -> None:
    """For flags that are to be copied, among a summary's short lines. They may be as long as a line of the log."""
    line = f"{short_lines(words, MAX_LOG_LINE_CHARS)}\n"
    if isinstance(sys.stdout, Summary):
        sys.stdout.write_unescaped(line)
    else:
        sys.stdout.write(line)


def print_json(results: object) -> None:
    """JSON has no NaN or infinity, so those become null."""
    print(json.dumps(json.loads(json.dumps(results), parse_constant=lambda name: None), indent=2))


def size_text(count: float) -> str:
    """A number of bytes, in powers of 1,000."""
    unit_bytes, unit = pick_unit_and_suffix(int(count), _SIZE_UNITS, base=1000)
    if unit_bytes == 1:
        return f"{count:.0f} {unit}"
    return f"{count / unit_bytes:.1f} {unit}"


def table_lines(rows: Sequence[Sequence[str]], justify: Literal["left", "right"]) -> list[str]:
    """Align rows that each start with a label. `justify` applies to the other cells.

    The lines are the same on a terminal and in a pipe: they hold no escape codes, and are never wrapped.
    """
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="left")
    for _ in rows[0][1:]:
        table.add_column(justify=justify)
    for row in rows:
        table.add_row(*(Text(short_lines(cell)) for cell in row))  # A plain string would be read as markup.
    output = io.StringIO()
    Console(file=output, width=_UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False).print(table)
    return [line.rstrip() for line in output.getvalue().splitlines()]
