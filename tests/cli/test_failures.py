"""Whatever ends a command, and on whichever rank, there is one error line."""

import errno
import re

import numpy as np
import pytest
import torch

from megafp8.cli import failures, run
from megafp8.errors import UserError
from megafp8.training.guards.watchdog import PACKAGE
from tests.runs import GPT, run_command, torchrun_command


def ended(command, capsys):
    with pytest.raises(SystemExit) as stop:
        run(lambda argv: command(), [])
    return stop.value.code, capsys.readouterr().err


def raising(error):
    def command():
        raise error

    return command


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        (lambda: torch.empty(10**18, dtype=torch.uint8), 1, "out of host memory when it asked for 1000000000.0 GB"),
        (lambda: torch.empty(2**40, 2**40), 1, "out of host memory"),
        (lambda: np.empty(10**18, np.uint8), 1, "out of host memory"),
        (lambda: bytes(10**18), 1, "out of host memory"),
        (raising(OSError(errno.ENOMEM, "Cannot allocate memory")), 1, "out of host memory"),
        (raising(torch.OutOfMemoryError("CUDA out of memory")), 1, "The GPU ran out of memory"),
        (lambda: open("n" * 5000), 2, "File name too long"),  # noqa: SIM115
        (raising(OSError(errno.ENOSPC, "", "a")), 1, "a: No space left"),
    ],
)
def test_a_want_of_the_machines_is_one_line(command, status, cause, capsys):
    code, printed = ended(command, capsys)
    assert code == status and cause in printed and printed.count("\n") == 1 and printed.startswith("megafp8: error: ")


def test_a_fault_in_the_program_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="size of tensor"):
        run(lambda argv: torch.ones(2) + torch.ones(3), [])


def test_each_distinct_error_of_a_node_is_printed_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(failures, "HEAD_START_SECONDS", 0)

    def printed(rank, error, attempt=0):
        (folder := tmp_path / f"attempt_{attempt}" / str(rank)).mkdir(parents=True, exist_ok=True)
        for name, value in dict(RANK=rank, LOCAL_RANK=rank, TORCHELASTIC_ERROR_FILE=folder / "error.json").items():
            monkeypatch.setenv(name, str(value))
        return ended(raising(error), capsys)[1]

    assert printed(1, UserError("Mine.")) == "megafp8: error: Mine.\n"
    assert printed(0, UserError("Mine.")) == ""
    assert printed(1, UserError("Mine.")) == "megafp8: error: Mine.\n"  # Its script's next command.
    assert "Rank 2 ran out of host memory" in printed(2, MemoryError())
    assert printed(3, MemoryError()) == ""
    assert printed(4, RuntimeError("Connection closed by peer")) == ""
    assert "Another rank has ended" in printed(4, RuntimeError("Connection closed by peer"), attempt=1)
    assert "Mine." in printed(0, UserError("Mine."), attempt=1)


def test_under_another_launcher_a_rank_speaks_of_what_it_may_be_alone_in(monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert ended(raising(UserError("Agreed.")), capsys) == (2, "")
    assert "out of host memory" in ended(raising(MemoryError()), capsys)[1]


GREEDY = """
import torch, megafp8

class Greedy(megafp8.Callback):
    def after_step(self, run):
        if run.rank == 1:
            torch.empty(10**18, dtype=torch.uint8)

IT = megafp8.Extension(callbacks=[Greedy()])
"""


@pytest.mark.slow
def test_a_rank_that_alone_runs_out_of_memory_says_so_and_the_other_adds_nothing(corpus, tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    result = run_command(torchrun_command(2, GPT, corpus, "--extension greedy.py:IT"), cwd=tmp_path)
    (message,) = re.findall("megafp8: error: .*", result.stderr)
    assert "Rank 1 ran out of host memory" in message
    assert result.stderr.count("Traceback") == 1 and PACKAGE not in result.stderr  # The one is torchrun's own.
