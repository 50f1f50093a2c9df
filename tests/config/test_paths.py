"""Every path of every command means the same, and an unset shell variable never passes for "no flag"."""

import os
from pathlib import Path

import pytest

from megafp8 import Config
from megafp8.cli import main
from megafp8.config.config import sections
from megafp8.config.flags import flag_fields, spelling
from megafp8.errors import UserError
from tests.runs import config, words

FIELDS = {field.name: (part, field) for part, section in sections().items() for field in flag_fields(section)}
PATHS = [name for name, (_, field) in FIELDS.items() if field.metadata["path"]]
TOKENIZER = "--tokenizer-type NullTokenizer --vocab-size 9"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in "home", "here":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


def test_a_flag_that_is_named_like_a_path_is_one():
    named = {name for name in FIELDS if name.endswith(("_path", "_dir", "_file"))}
    assert set(PATHS) == named | {"save", "load", "pretrained_checkpoint", "tokenizer_model"}


@pytest.mark.parametrize("name", PATHS)
def test_a_training_path_starts_at_home(name, home):
    value = getattr(getattr(config(f"{spelling(name)}=~/a/~"), FIELDS[name][0]), name)
    assert value in (f"{home}/a/~", (f"{home}/a/~",))


def test_the_data_commands_read_and_write_at_home(home):
    (home / "a.jsonl").write_text('{"text": "1 2"}\n')
    main(words("preprocess --input ~/a.jsonl --output-prefix=~/parts/a --workers 1", TOKENIZER))
    main(words("merge --input ~/parts --output-prefix ~/whole"))
    main(words("inspect ~/whole"))
    assert (home / "whole.bin").read_bytes() == (home / "parts/a_text_document.bin").read_bytes()
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(
            (f"pretrain {flag} EMPTY", flag)
            for flag in words(
                """--save --load --pretrained-checkpoint --metrics-file --tensorboard-dir --data-cache-path
                --data-args-path --per-split-data-args-path --valid-data-path --window-size --split"""
            )
        ),
        ("pretrain --valid-data-path --test-data-path a", "--valid-data-path"),
        ("pretrain --test-data-path a EMPTY", "--test-data-path"),
        ("samples --load EMPTY", "--load"),
        ("plan --model EMPTY", "--model"),
        ("plan --model gpt2 --gpu-memory EMPTY", "--gpu-memory"),
        ("preprocess --input a EMPTY --output-prefix b", "--input"),
        ("preprocess --input a --json-keys --output-prefix b", "--json-keys"),
        ("train-tokenizer --input a --output EMPTY", "--output"),
        ("merge --input EMPTY --output-prefix b", "--input"),
        ("merge --input a --output-prefix EMPTY", "--output-prefix"),
        ("convert a EMPTY", "DEST"),
        ("generate EMPTY", "CHECKPOINT"),
        ("inspect EMPTY", "PATH"),
        ("report a EMPTY", "METRICS_FILE"),
        ("report a --output EMPTY", "--output"),
    ],
)
@pytest.mark.parametrize("empty", ["", " "])
def test_an_empty_value_is_refused(command, name, empty, capsys):
    with pytest.raises(SystemExit) as stop:
        main([empty if word == "EMPTY" else word for word in command.split()])
    assert stop.value.code == 2 and f"error: {name} has an empty value" in capsys.readouterr().err
    assert os.listdir() == []


def test_an_empty_value_that_loses_nothing_is_named():
    given = ["--wandb-project", "", "--vocab-file", "", "--iterations-to-skip"]
    assert dict(Config.from_args(given).idle) == dict.fromkeys(filter(None, given), "its value is empty")
    assert Config.from_args(["--save", "", "--save", "run"]).checkpoint.save == "run"


@pytest.mark.parametrize(
    ("word", "cause"),
    [("~no-such-user/run", "no user no-such-user"), ("s3://bucket/run", "is a URL"), ("run\r", "carriage return")],
)
def test_a_word_that_would_become_a_strange_folder_is_refused_unless_that_exists(word, cause):
    with pytest.raises(UserError, match=f"--save: .*{cause}"):
        Config.from_args(["--save", word])
    Path(word).mkdir(parents=True)
    assert Path(Config.from_args(["--save", word]).checkpoint.save).expanduser().samefile(word)


def test_a_list_from_a_file_with_windows_line_ends_is_the_same_list():
    assert Config.from_args(["--data-path", "1", "a\r", "2", "b\r"]).data.data_path == ("1", "a", "2", "b")
