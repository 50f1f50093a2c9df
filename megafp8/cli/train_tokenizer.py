"""`megafp8 train-tokenizer`: train a SentencePiece tokenizer on the files that `preprocess` reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megafp8.config.flags import Parser, build, flag
from megafp8.errors import UserError
from megafp8.files import staged
from megafp8.preprocess.documents import DocumentReader, InputConfig, texts
from megafp8.tokenizer.train import sample_text, train_sentencepiece


@dataclass(frozen=True)
class TrainingConfig:
    """Tokenizer."""

    output: str = flag("", "The model file to write. Required.", path=True)
    vocab_size: int = flag(32_000, "Tokens, with the 3 special ones and the 256 bytes.", at_least=260, below=2**31)
    sample_chars: int = flag(200_000_000, "Train on a uniform sample of about this many characters.", at_least=1)


def main(argv: Sequence[str]) -> None:
    parser = Parser("megafp8 train-tokenizer", "Train a SentencePiece BPE tokenizer that keeps text exactly.")
    parser.add_section(InputConfig)
    parser.add_section(TrainingConfig)
    values = parser.read(argv)
    config = build(InputConfig, values)
    training = build(TrainingConfig, values)
    if not training.output:
        raise UserError("Give --output: the tokenizer file to write, such as tokenizer.model.")
    reader = DocumentReader(config)
    output = Path(training.output)
    if output.resolve() in [path.resolve() for path in reader.files]:
        raise UserError(f"--output {output} is one of the input files. Name another.")
    skipped = 0

    def all_texts() -> Iterator[str]:
        nonlocal skipped
        for record in reader:
            try:
                for strings in texts(record, config):
                    yield from strings
            except UserError:
                if not config.skip_bad_lines:
                    raise
                skipped += 1

    with staged(output) as file:
        pieces = sample_text(all_texts(), training.sample_chars)
        file.write(train_sentencepiece(pieces, training.vocab_size))
    if skipped:
        print(f"Skipped {skipped:,} bad documents.")
    print(
        f"Learned {training.vocab_size:,} tokens from {sum(map(len, pieces)):,} characters. "
        f"Use --tokenizer-type SentencePieceTokenizer --tokenizer-model {output}"
    )
