"""`megafp8 train-tokenizer`: train a SentencePiece tokenizer on the files that `preprocess` reads."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megafp8.config.flags import Parser, build, flag
from megafp8.errors import UserError
from megafp8.files import staged
from megafp8.preprocess.documents import DocumentReader, InputConfig, texts
from megafp8.preprocess.notes import SKIP_HINT, Skipped
from megafp8.tokenizer.train import sample_text, train_sentencepiece


@dataclass(frozen=True)
class TrainingConfig:
    """Tokenizer."""

    output: str = flag("", "The model file to write. Required.", path=True)
    vocab_size: int = flag(
        32_000, "Vocabulary size, with the 3 special tokens and the 256 bytes.", at_least=260, below=2**31
    )
    sample_chars: int = flag(200_000_000, "Train on a uniform sample of about this many characters.", at_least=1)


def make_parser() -> Parser:
    parser = Parser("megafp8 train-tokenizer", "Train a SentencePiece BPE tokenizer that keeps text exactly.")
    parser.add_section(InputConfig)
    parser.add_section(TrainingConfig)
    return parser


def main(argv: Sequence[str]) -> None:
    values = make_parser().read(argv)
    config = build(InputConfig, values)
    training = build(TrainingConfig, values)
    if not training.output:
        raise UserError("Give --output: the tokenizer file to write, such as tokenizer.model.")
    reader = DocumentReader(config)
    output = Path(training.output)
    if os.path.realpath(output) in map(os.path.realpath, reader.files):
        raise UserError(f"--output {output} is one of the input files. Name another.")
    _require_writable(output)
    skipped = Skipped()
    input_chars = 0

    def all_texts() -> Iterator[str]:
        nonlocal input_chars
        for record in reader:
            try:
                for text in itertools.chain.from_iterable(texts(record, config)):
                    input_chars += len(text)
                    yield text
            except UserError as error:
                if not config.skip_bad_lines:
                    raise UserError(f"{error} {SKIP_HINT}") from None
                skipped.add(str(error))

    pieces = sample_text(all_texts(), training.sample_chars)
    # Before training, since what was left out may be the reason why it finds too little text.
    for note in (*reader.notes(), *skipped.notes()):
        print(note, flush=True)
    sample_chars = sum(map(len, pieces))
    if sample_chars < input_chars:
        print(f"Took a uniform sample of the {input_chars:,} characters. --sample-chars sets its size.", flush=True)
    model = train_sentencepiece(pieces, training.vocab_size)
    with staged(output, as_typed=True) as file:
        file.write(model)
    print(
        f"Learned {training.vocab_size:,} tokens from {sample_chars:,} characters. "
        f"Use --tokenizer-type SentencePieceTokenizer --tokenizer-model {output}"
    )


class _Rehearsed(Exception):
    """Ends a trial of writing, so that the draft is deleted."""


def _require_writable(output: Path) -> None:
    """Find out before the work. A draft that was held open throughout would be left behind by a kill."""
    if os.path.exists(output) and output.is_fifo():  # Its reader would take the trial for an empty model.
        return
    with contextlib.suppress(_Rehearsed), staged(output, as_typed=True):
        raise _Rehearsed
