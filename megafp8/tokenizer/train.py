"""Train a SentencePiece BPE model that gives back exactly the text that it was given."""

import io
import os
import random
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from megafp8.errors import UserError

_PIECE = re.compile(r".{1,2000}(?=\s|\Z)|.{1,2000}", re.DOTALL)  # The trainer wants short texts; cut before a space.
# SentencePiece writes a space as U+2581, and would decode that character as a space. Escape it with a noncharacter.
_ESCAPES = [("2581", "FDD0 FDD1"), ("FDD0", "FDD0 FDD0")]
_RESERVED = "\u2585"  # The trainer leaves out any text that holds this block, which progress bars are drawn with.


def sample_text(texts: Iterable[str], max_chars: int) -> list[str]:
    """Short pieces of `texts`: all of them, or a repeatable uniform sample of about `max_chars` characters.

    This is reservoir sampling. The first pieces fill the sample. After that, the nth piece draws one of n slots, and
    replaces the piece there if the sample has such a slot. Every piece so has the same chance of being kept.
    If later pieces are so much longer than the first that the sample doubles, it gives up slots at random.
    """
    draw = random.Random(0)
    kept: list[str] = []
    chars = 0
    seen = 0
    is_full = False
    for text in texts:
        for piece in _PIECE.findall(text):
            seen += 1
            if not is_full:
                kept.append(piece)
                chars += len(piece)
                is_full = chars >= max_chars
            elif (slot := draw.randrange(seen)) < len(kept):
                chars += len(piece) - len(kept[slot])
                kept[slot] = piece
                while chars > 2 * max_chars and len(kept) > 1:
                    slot = draw.randrange(len(kept))
                    kept[slot], kept[-1] = kept[-1], kept[slot]
                    chars -= len(kept.pop())
    return kept


def train_sentencepiece(pieces: list[str], vocab_size: int) -> bytes:
    """The contents of a tokenizer.model file. Ids 0, 1 and 2 are unknown, BOS and EOS, and the 256 bytes follow."""
    if not any(piece.strip() for piece in pieces):
        raise UserError("The input holds no text to train a tokenizer on.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            trained = _train(pieces, vocab_size, Path(folder))
    except OSError as error:
        raise UserError(
            f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with space."
        ) from None
    # The model records how it was trained. Without what varies by run and machine, equal input gives equal bytes.
    model = sentencepiece_model_pb2.ModelProto.FromString(trained)  # type: ignore[attr-defined]  # Made at import.
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    model.denormalizer_spec.ClearField("normalization_rule_tsv")
    model.trainer_spec.ClearField("num_threads")
    return model.SerializeToString(deterministic=True)


def _train(pieces: list[str], vocab_size: int, folder: Path) -> bytes:
    forward = folder / "forward.tsv"
    backward = folder / "backward.tsv"
    forward.write_text("".join(f"{plain}\t{escaped}\n" for plain, escaped in _ESCAPES))
    backward.write_text("".join(f"{escaped}\t{plain}\n" for plain, escaped in _ESCAPES))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(part for piece in pieces for part in piece.split(_RESERVED)),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_tsv=str(forward),
            denormalization_rule_tsv=str(backward),
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=1 << 14,
            num_threads=min(os.cpu_count() or 1, 16),
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UserError(_explain(str(error), vocab_size)) from None
    return model.getvalue()


def _explain(message: str, vocab_size: int) -> str:
    if match := re.search(r"value <= (\d+)", message):
        return f"The input is too small for --vocab-size {vocab_size}. Use at most {match[1]}, or more text."
    if match := re.search(r"required_chars\. \d+ vs (\d+)", message):
        return f"--vocab-size {vocab_size} cannot hold the bytes and the input's characters. Use at least {match[1]}."
    return f"SentencePiece could not train on this input: {message}"
