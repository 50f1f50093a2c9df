"""Small inputs of every kind, and a way to run a command beside them."""

import base64
import functools
import io
import json
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import tokenizers

from megafp8.cli import main
from megafp8.kernels import Kernels
from tests.data.corpora import write_dataset
from tests.runs import GPT, train, words
from tests.tokenizer.folders import END, PROSE

SPECIAL = f"{END} <s> <fim_prefix> <fim_middle> <fim_suffix> <fim_pad> <file> <spare> <|im_start|> <|im_end|>"
TEXTS = [f"aB the {PROSE[start : start + 40]}<file>aB {PROSE[start + 40 : start + 60]}" for start in range(0, 900, 60)]


class Outcome(NamedTuple):
    status: int
    printed: str
    files: dict[str, bytes]


@pytest.fixture(scope="package")
def outcome(tmp_path_factory):
    """What a `megafp8` command comes to. It runs in an empty folder, and the inputs are one level up."""
    folder = tmp_path_factory.mktemp("inputs")
    with chdir(folder), redirect_stdout(io.StringIO()), plain_kernels_unless_asked():
        write_tokenizers()
        write_texts()
        write_runs()

    @functools.cache
    def run(*flags):
        (here := folder / "here").mkdir()
        printed, status = io.StringIO(), 0
        try:
            with chdir(here), redirect_stdout(printed), redirect_stderr(printed), plain_kernels_unless_asked():
                main(words(*flags))
        except SystemExit as stop:
            status = stop.code
        finally:
            files = {str(path.relative_to(here)): path.read_bytes() for path in here.rglob("*") if path.is_file()}
            shutil.rmtree(here)
        return Outcome(status, printed.getvalue(), dict(sorted(files.items())))

    return run


def plain_kernels_unless_asked():
    """Checking the native ones would take most of each command's time."""
    select = Kernels.select

    def plain(device, mode, *others, **options):
        return select(device, "reference" if mode == "auto" else mode, *others, **options)

    return patch.object(Kernels, "select", plain)


def write_tokenizers():
    """Two folders that serve as Hugging Face's and as GPT-2's, and a file for tiktoken."""
    for name, size in ("bpe", 300), ("other", 280):
        model = tokenizers.ByteLevelBPETokenizer()
        model.train_from_iterator(TEXTS, size, special_tokens=SPECIAL.split(), show_progress=False)
        Path(name).mkdir()
        model.save_model(name)
        model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        model.save(f"{name}/tokenizer.json")
        Path(name, "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "bos_token": "<s>"}))
    vocabulary = list(json.loads(Path("bpe/vocab.json").read_text()))
    Path("reversed.json").write_text(json.dumps({token: number for number, token in enumerate(reversed(vocabulary))}))
    pieces = [*(bytes([byte]) for byte in range(256)), b"aB", b"th", b"the"]
    entries = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    Path("tiktoken.json").write_text(json.dumps(entries))


def write_texts():
    def write_rows(name, rows):
        Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    write_rows("words.jsonl", [{"text": text, "title": text[7:] * 2} for text in TEXTS])
    write_rows("numbers.jsonl", [{"text": "12 7 30 5 9 " * count} for count in range(1, 5)])
    write_rows("broken.jsonl", [{"text": 3}, *({"text": text} for text in TEXTS)])
    Path("lines.txt").write_text("Café\n" + "\n".join(TEXTS), encoding="utf-8")
    chats = [
        {"messages": [{"role": "user", "content": text[7:12]}, {"role": "assistant", "content": text[12:20]}]}
        for text in TEXTS
    ]
    write_rows("chats.jsonl", chats)
    write_rows("broken_chats.jsonl", [{"messages": 3}, *chats])
    turns = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|im_end|>{% endfor %}"
    for name, opening in ("one", ""), ("two", "Listen. "):
        Path(f"{name}.jinja").write_text(opening + turns + "{% if add_generation_prompt %}assistant: {% endif %}")
    for name, stride in ("a", 3), ("b", 7):
        Path(name).mkdir()
        write_dataset(f"{name}/ids", [[token * stride % 66 for token in range(first, 50)] for first in range(30)])
    flags = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model bpe --append-eod --workers 1"
    main(words("preprocess --input words.jsonl --output-prefix words", flags))
    # Tokenized again, these take fewer tokens.
    main(words("preprocess --input words.jsonl --output-prefix bytes", flags, "--tokenizer-model other"))


def write_runs():
    """Two steps of a dense model, one of a mixture, and one of a model with a user's layers."""
    run = f"""{GPT} --num-layers 1 --init-method-std 0.3 --seq-length 32 --data-path a/ids --split 1 --lr 3e-2
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model bpe --position-embedding-type rope --swiglu
        --normalization RMSNorm --disable-bias-linear --min-lr 3e-2"""
    train(run, "--train-iters 2 --save-interval 1 --save model --metrics-file metrics.jsonl")
    train(run, "--train-iters 1 --num-experts 2 --save mixture")
    train(run, "--train-iters 1 --extension tests.extension.zoo:EVERYTHING --save gated")
