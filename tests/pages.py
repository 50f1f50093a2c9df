"""Follow a page of the manual as its reader would: save its files, type its commands, and look for what it shows."""

import contextlib
import io
import os
import re
import shlex
import sys
from pathlib import Path

import megafp8.cli
from tests.runs import ROOT, run_command

PYTHON = Path(sys.executable)
NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?(?:[eE][-+]\d+)?"
# What stands in for each program: the environment is there already, runs are short, and traffic stays on loopback.
# `make test VENV=other` exports that name, and without one of its own the inner make would install into it.
PROGRAMS = {
    "make": f"""case $1 in
        demo) ARGS="--train-iters 60";; test) ARGS="--numprocesses 0 tests/pipeline -k known_bad";; esac
        command -p make "$@" VENV=.venv BIN={PYTHON.parent} ARGS="$ARGS" -o .venv/.package -o .venv/.extra-test""",
    "python": f'{PYTHON} "$@"',
    "torchrun": f'{PYTHON} -m torch.distributed.run --standalone --local-addr 127.0.0.1 "$@"',
    "megafp8": f'{PYTHON} -m megafp8 "$@"',
}


def fenced(text):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for kind, text in fenced((ROOT / page).read_text()) if kind == language]


def in_shell(command, **options):
    functions = [f"{name}() {{\n{body}\n}}" for name, body in PROGRAMS.items()]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST"))}
    script = "\n".join(["set -eo pipefail", *functions, command])
    done = run_command(["bash", "-c", script], **{"env": environment, "timeout": 900, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_this_process(command):
    """A process takes seconds to import torch, so `megafp8` is called here. A shell runs everything else."""
    if not command.startswith("megafp8 "):
        return in_shell(command)
    ours, _, reader = command.partition(" | ")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        megafp8.cli.main(shlex.split(ours, comments=True)[1:])
    return in_shell(reader, input=printed.getvalue()) if reader else printed.getvalue()


def assert_shown(excerpt, printed, same_numbers):
    """The excerpt's lines were printed, in its order. `...` stands for anything, and spacing does not count."""
    lines = iter(" ".join(line.split()) for line in printed.splitlines())
    for shown in excerpt.splitlines():
        pieces = re.split(rf"(\.\.\.|{NUMBER})", " ".join(shown.split()))  # The odd ones are the separators.
        pattern = "".join(
            ".*" if piece == "..." else NUMBER if index % 2 and not same_numbers else re.escape(piece)
            for index, piece in enumerate(pieces)
        )
        if shown.strip() not in ("", "..."):
            assert any(re.fullmatch(pattern, line) for line in lines), f"{shown!r} is not in:\n{printed}"


def follow(page, smaller=None, run=in_this_process, same_numbers=False):
    """Follow the page in the current folder, and return what each of its commands printed.

    `smaller` maps words of the page to others that make the work shorter. A block that opens with `# NAME.SUFFIX` is
    saved as that file, and other Python is run. A `text` block is an excerpt of what the last `sh` block printed.
    """
    text = (ROOT / page).read_text()
    for words, others in (smaller or {}).items():
        assert words in text, f"{page} no longer says {words!r}"
        text = text.replace(words, others)
    printed, latest = [], []
    for language, block in fenced(text):
        if name := re.match(r"# (\w+\.\w+)\n", block):
            Path(name[1]).write_text(block)
        elif language == "python":
            exec(block, {})
        elif language == "sh":
            latest = [run(command) for command in block.replace("\\\n", "").splitlines() if command]
            printed += latest
        elif language == "text":
            assert_shown(block, "".join(latest), same_numbers)
    return printed
