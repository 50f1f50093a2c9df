"""A mistake gives one message, exit status 2 and no output."""

import os
from pathlib import Path

import pytest

from megafp8.cli import main
from tests.runs import GPT, words

OUTPUTS = "--save out/run --metrics-file out/metrics.jsonl --tensorboard-dir out/events"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hiden-size 8", "Did you mean --hidden-size?"),
        ("--mtp-num-layers 8", "Cannot honour --mtp-num-layers 8"),
        ("--hidden-size 30", "not a multiple of --num-attention-heads 4"),
        ("--global-batch-size 5", "Use 4 or 6"),
        ("--tensor-model-parallel-size 2", "the job has 1"),
        ("--lr-warmup-iters 9", "warm-up"),
        ("--data-path absent", "There is no file absent.idx"),
        ("--tokenizer-type Llama2Tokenizer --tokenizer-model absent", "tokenizer file absent"),
        ("--vocab-size 20", "outside the vocabulary of 20"),
        ("--seq-length 100000", "one sample takes 100,001"),
        ("--load ./absent", "does not exist"),
    ],
)
def test_training_stops_before_it_writes(corpus, tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(words("pretrain", GPT, corpus, OUTPUTS, flags))
    printed, (message,) = (streams := capsys.readouterr()).out, streams.err.splitlines()
    assert stop.value.code == 2 and not printed and message.startswith("megafp8: error: ") and cause in message
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("preprocess --input absent.jsonl", "absent.jsonl matches no file"),
        ("preprocess --input bad.jsonl", "bad.jsonl, line 2: not valid JSON"),
        ("train-tokenizer --input bad.jsonl --output out/new/model", "bad.jsonl, line 2: not valid JSON"),
        ("merge --input absent --output-prefix out/new/data", "absent is not a folder"),
    ],
)
def test_a_data_command_leaves_no_file_and_no_folder(tmp_path, monkeypatch, capsys, command, cause):
    monkeypatch.chdir(tmp_path)
    Path("bad.jsonl").write_text('{"text": "1"}\n{"text": \n')
    more = "--output-prefix out/new/data --tokenizer-type NullTokenizer --vocab-size 9" * ("preprocess" in command)
    with pytest.raises(SystemExit) as stop:
        main(words(command, more))
    (message,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and cause in message and os.listdir() == ["bad.jsonl"]
