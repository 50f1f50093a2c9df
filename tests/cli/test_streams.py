"""What becomes of a command when its output cannot be written, and what reaches a terminal."""

import contextlib
import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from megafp8 import stdio
from megafp8.checkpoint.folder import saved_steps
from megafp8.cli import main
from megafp8.console import print_verbatim, say, warn_alone
from megafp8.parallel.control import Control
from tests.ranks import start_ranks
from tests.runs import GPT, ROOT, train, words
from tests.training.faults import train_with

TOKENIZER = "--tokenizer-type NullTokenizer --vocab-size 67"


@contextlib.contextmanager
def broken(kind):
    """A stream on a full disk, or into a pipe that nobody reads. Closing it fails if it still holds bytes."""
    if kind == "pipe":
        reader, writer = os.pipe()
        os.close(reader)
    with open(writer if kind == "pipe" else "/dev/full", "w") as stream:
        yield stream


@pytest.fixture(autouse=True)
def no_failure_so_far(monkeypatch):
    monkeypatch.setattr(stdio, "_failing", set())


@pytest.mark.parametrize("kind", ["full", "pipe"])
def test_training_goes_on_without_its_log_and_says_so_once(kind, corpus, tmp_path, capsys):
    with broken(kind) as stream, contextlib.redirect_stdout(stream):
        train(GPT, corpus, "--log-interval 1 --save", tmp_path)
    assert saved_steps(tmp_path) == [4] and capsys.readouterr().err.count("Cannot write the log") == 1


def test_the_log_goes_on_when_it_can_be_written_again(tmp_path):
    with broken("full") as stream, contextlib.redirect_stdout(stream), open(tmp_path / "log", "w") as freed:
        say(Control(), "lost")
        os.dup2(freed.fileno(), stream.fileno())
        say(Control(), "kept")
    assert (tmp_path / "log").read_text() == "kept\n"


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["> /dev/full 2>&1", ">&- 2>&-"])
def test_a_run_whose_own_code_prints_ends_with_status_0(redirection, corpus, tmp_path):
    (tmp_path / "loud.py").write_text("import megafp8\nprint('hello', flush=True)\nIT = megafp8.Extension()\n")
    flags = words(GPT, corpus, "--save run --extension loud.py:IT")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, ROOT / "pretrain_gpt.py", *flags]
    assert subprocess.run(command, cwd=tmp_path, timeout=300).returncode == 0
    assert saved_steps(tmp_path / "run") == [4]


def stalling_on_a_full_disk(*flags):
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
    train_with({2: lambda *_: threading.Event().wait()}, *flags)


@pytest.mark.slow
def test_a_stalled_run_exits_though_it_cannot_say_why(corpus, tmp_path):
    ranks = start_ranks(2, tmp_path, stalling_on_a_full_disk, GPT, corpus, "--stall-timeout-seconds 2")
    try:
        for rank in ranks:
            rank.join(60)
        assert [rank.exitcode for rank in ranks] == [1, 1]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(("kind", "status", "lines"), [("full", 1, 1), ("pipe", 141, 0)])
@pytest.mark.parametrize(
    "command", ["--version", "inspect --help", f"samples --mock-data --seq-length 900 {TOKENIZER}"]
)
def test_a_command_fails_if_its_result_is_lost(command, kind, status, lines, capsys):
    with broken(kind) as stream, contextlib.redirect_stdout(stream), pytest.raises(SystemExit) as stop:
        main(words(command))
    assert stop.value.code == status
    assert capsys.readouterr().err.count("error: Cannot write to standard output: No space") == lines


def test_a_command_that_makes_files_makes_them_and_a_mistake_keeps_its_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text('{"text": "1 2"}\n')
    command = words("preprocess --output-prefix a --workers 1 --log-interval 1", TOKENIZER, "--input")
    with broken("full") as stream, contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        main([*command, "a.jsonl"])
        with pytest.raises(SystemExit) as stop:
            main([*command, "absent.jsonl"])
    assert Path("a_text_document.idx").exists() and stop.value.code == 2


@pytest.mark.parametrize("more", ["", "--skip-bad-lines"])
def test_a_files_keys_are_escaped_and_short(more, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text(json.dumps({"\x1b[2J\ud800" * 10**4: "1"}) + '\n{"text": "1"}\n')
    with contextlib.suppress(SystemExit):
        main(words("preprocess --input a.jsonl --output-prefix a --workers 1", TOKENIZER, more))
    printed = "".join(capsys.readouterr())
    assert "[2J" in printed and "\x1b" not in printed and len(printed) < 2000


def test_a_files_name_is_escaped_in_a_result(corpus, tmp_path, capsys):
    for suffix in ".bin", ".idx":
        (tmp_path / f"a\x1b[2J\n{suffix}").symlink_to(corpus.split()[1] + suffix)
    main(["inspect", str(tmp_path / "a\x1b[2J\n")])
    assert "a\\u001b[2J\\n\n" in capsys.readouterr().out


def test_the_log_and_warnings_are_escaped_and_short(capsys):
    say(Control(), "\x1b" * 10**5)
    warn_alone("\x1b" * 10**5)
    for printed in capsys.readouterr():
        assert r"\u001b" in printed and "\x1b" not in printed and len(printed) < 10**4


@pytest.mark.parametrize(("terminal", "start"), [(False, "\x1b"), (True, r"\u001b")])
def test_generated_text_is_whole_and_is_escaped_only_on_a_terminal(terminal, start):
    screen, text = io.StringIO(), "é\t\n" * 5000
    screen.isatty = lambda: terminal
    with contextlib.redirect_stdout(screen), stdio.guarded_streams(stdio.Results):
        print_verbatim(f"\x1b{text}")
    assert screen.getvalue() == f"{start}{text}\n"


def test_text_that_the_streams_encoding_lacks_is_escaped():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with contextlib.redirect_stdout(stream):
        say(Control(), "日")
    assert stream.buffer.getvalue() == b"\\u65e5\n"
