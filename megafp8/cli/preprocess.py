"""`megafp8 preprocess`: turn text into Megatron's token files."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from megafp8.cli.failures import unwinding_on_sigterm
from megafp8.config import TokenizerConfig
from megafp8.config.flags import IDLE, Parser, build
from megafp8.config.idle import cases_without_training, idle_among, name_idle_flags
from megafp8.config.megatron import MegatronParser
from megafp8.console import warn_alone
from megafp8.errors import UserError
from megafp8.preprocess.documents import DocumentReader, InputConfig
from megafp8.preprocess.encode import OutputConfig, Tally, preprocess
from megafp8.tokenizer.tokenizers import build_tokenizer

_REDRAW_SECONDS = 0.2


def make_parser() -> Parser:
    description = "Turn JSON Lines, JSON, Parquet, Arrow or plain text into .bin and .idx files."
    parser = MegatronParser("megafp8 preprocess", description, "preprocess")
    for section in (InputConfig, OutputConfig, TokenizerConfig):
        parser.add_section(section)
    return parser


def main(argv: Sequence[str]) -> None:
    values = _read_flags(argv)
    config = build(InputConfig, values)
    output = build(OutputConfig, values)
    reader = DocumentReader(config)
    tokenizer = build_tokenizer(build(TokenizerConfig, values))
    began = time.monotonic()
    display = _Display(reader, output.log_interval)
    with unwinding_on_sigterm(), display.bar:
        tally = preprocess(reader, tokenizer, config, output, report=display.update)
    _summarise(tally, reader, seconds=time.monotonic() - began, append_eod=output.append_eod)


class _Display:
    """Progress on standard error: a bar on a terminal, and otherwise a line every `log_interval` documents."""

    def __init__(self, reader: DocumentReader, log_interval: int) -> None:
        self._reader = reader
        self._log_interval = log_interval
        console = Console(stderr=True)
        self._on_terminal = console.is_terminal
        columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
        self.bar = Progress(
            *columns, console=console, transient=True, auto_refresh=False, disable=not self._on_terminal
        )
        self._task = self.bar.add_task("starting", total=reader.total_bytes or None)
        self._drawn_at = time.monotonic()
        self._logged_documents = 0

    def update(self, tally: Tally) -> None:
        done_bytes = self._reader.done_bytes
        if self._on_terminal:
            if time.monotonic() > self._drawn_at + _REDRAW_SECONDS:
                self._drawn_at = time.monotonic()
                self.bar.update(
                    self._task, completed=done_bytes, description=f"{tally.documents:,} documents", refresh=True
                )
        elif tally.documents >= self._logged_documents + self._log_interval:
            self._logged_documents = tally.documents
            print(f"Processed {tally.documents:,} documents, {done_bytes / 1e6:,.0f} MB.", file=sys.stderr)


def _read_flags(argv: Sequence[str]) -> dict[str, Any]:
    values = make_parser().read(argv)
    if not values.get("output_prefix"):
        raise UserError("Give --output-prefix: the files will be PREFIX_text_document.bin and .idx.")
    name_idle_flags(dict(values[IDLE]) | idle_among(values, cases_without_training(values)))
    return values


def _summarise(tally: Tally, reader: DocumentReader, seconds: float, append_eod: bool) -> None:
    files = "1 file" if len(reader.files) == 1 else f"{len(reader.files):,} files"
    print(f"Read {tally.documents:,} documents from {files} ({reader.total_bytes / 1e6:,.1f} MB) in {seconds:.1f} s.")
    for note in (*reader.notes(), *tally.skipped.notes()):
        print(note)
    if tally.divided:
        warn_alone(
            f"{tally.divided:,} documents hold a list of texts, first {tally.first_divided}. Each text is stored as "
            "a sequence of its own, and training shuffles sequences, so a question would be parted from its answer. "
            "Join texts that belong together into one string. To train on conversations, give --sft their files."
        )
    if tally.unknown:
        warn_alone(
            f"{tally.unknown:,} tokens are the tokenizer's unknown token, which stands for text that it cannot spell. "
            "To keep all text, use a tokenizer that falls back on bytes."
        )
    if tally.decomposed:
        print(f"{tally.decomposed:,} documents are not in Unicode's composed form (NFC). They were kept as they are.")
    for prefix, tokens in tally.tokens.items():
        empty = f" ({tally.empty[prefix]:,} empty documents)" if tally.empty[prefix] else ""
        print(f"Wrote {tokens:,} tokens{empty}. Train with --data-path {prefix}")
    if not append_eod:
        print("Nothing marks where a document ends: --append-eod does that.")
