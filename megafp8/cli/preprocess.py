"""`megafp8 preprocess`: turn text into Megatron's token files."""

import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from megafp8.config import TokenizerConfig
from megafp8.config.flags import build
from megafp8.config.idle import idle_among, tokenizer_cases
from megafp8.config.megatron import MegatronParser, idle_line
from megafp8.errors import UserError
from megafp8.preprocess.documents import DocumentReader, InputConfig
from megafp8.preprocess.encode import OutputConfig, Tally, preprocess
from megafp8.tokenizer.tokenizers import build_tokenizer


def main(argv: Sequence[str]) -> None:
    values = _read_flags(argv)
    config, output = build(InputConfig, values), build(OutputConfig, values)
    reader, tokenizer = DocumentReader(config), build_tokenizer(build(TokenizerConfig, values))
    console, began, logged = Console(stderr=True), time.monotonic(), 0
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal)
    task, drawn = bar.add_task("starting", total=reader.total_bytes or None), began

    def report(tally: Tally) -> None:
        nonlocal logged, drawn
        if console.is_terminal and time.monotonic() > drawn + 0.2:
            drawn = time.monotonic()
            bar.update(task, completed=reader.done_bytes, description=f"{tally.documents:,} documents", refresh=True)
        elif not console.is_terminal and tally.documents >= logged + output.log_interval:
            logged = tally.documents
            print(f"Processed {logged:,} documents, {reader.done_bytes / 1e6:,.0f} MB.", file=sys.stderr)

    # A scheduler's SIGTERM must also remove the unfinished files.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with bar:
            tally = preprocess(reader, tokenizer, config, output, report)
    finally:
        signal.signal(signal.SIGTERM, previous)
    _summarise(tally, reader, time.monotonic() - began, output.append_eod)


def _read_flags(argv: Sequence[str]) -> dict[str, Any]:
    description = "Turn JSON Lines, JSON, Parquet or plain text into .bin and .idx files."
    parser = MegatronParser("megafp8 preprocess", description, "preprocess")
    for section in (InputConfig, OutputConfig, TokenizerConfig):
        parser.add_section(section)
    values = parser.read(argv)
    if not values.get("output_prefix"):
        raise UserError("Give --output-prefix: the files will be PREFIX_text_document.bin and .idx.")
    cases = [*tokenizer_cases(build(TokenizerConfig, values).tokenizer_type), (True, "", "padded_vocab_size")]
    if idle := dict(values["idle"]) | idle_among(values, cases):
        print(f"No effect here: {idle_line(idle.items())}.", file=sys.stderr)
    return values


def _summarise(tally: Tally, reader: DocumentReader, seconds: float, append_eod: bool) -> None:
    files = f"{len(reader.files):,} file{'s' * (len(reader.files) != 1)}"
    print(f"Read {tally.documents:,} documents from {files} ({reader.total_bytes / 1e6:,.1f} MB) in {seconds:.1f} s.")
    if reader.passed_over:
        print(f"Passed over {len(reader.passed_over):,} other files, such as {reader.passed_over[0]}.")
    if tally.skipped:
        print(f"Skipped {tally.skipped:,} bad documents, first {tally.first_skipped}")
    if tally.decomposed:
        print(f"{tally.decomposed:,} documents are not in Unicode's composed form (NFC). They were kept as they are.")
    for prefix, tokens in tally.tokens.items():
        empty = f" ({tally.empty[prefix]:,} empty documents)" if tally.empty[prefix] else ""
        print(f"Wrote {tokens:,} tokens{empty}. Train with --data-path {prefix}")
    if not append_eod:
        print("Nothing marks where a document ends: --append-eod does that.")
