"""--use-mpi makes one job of the processes that mpirun starts. Here they get its variables by hand."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from megafp8.errors import UserError
from megafp8.parallel.mpi import take_mpi_ranks
from tests.runs import GPT, ROOT, assert_identical, free_port, stored_state, train, words
from tests.training.faults import started


def open_mpi(rank, size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % 2, "LOCAL_SIZE": 2}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@pytest.mark.slow
@pytest.mark.parametrize("program", [(ROOT / "pretrain_gpt.py",), ("-m megafp8 train",)], ids=["script", "train"])
def test_two_processes_train_as_two_ranks(program, corpus, tmp_path):
    command = words(Path(sys.executable), *program, GPT, corpus, "--use-mpi --save", tmp_path / "mpi")
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with (
        started(command, env=shared | open_mpi(0, 2), cwd=ROOT, stdout=subprocess.PIPE) as first,
        started(command, env=shared | open_mpi(1, 2), cwd=ROOT) as second,
    ):
        assert "2 x cpu: TP 1, CP 1, PP 1, DP 2" in first.communicate(timeout=200)[0]
        assert (first.returncode, second.wait(200)) == (0, 0)
    train(GPT, corpus, "--save", tmp_path / "ranks", ranks=2)
    assert_identical(stored_state(tmp_path / "mpi"), stored_state(tmp_path / "ranks"))


def test_open_mpis_numbers_replace_stale_ones():
    with patch.dict(os.environ, open_mpi(5, 8) | {"RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}):
        assert take_mpi_ranks()
        assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == [*"5812"]


def test_the_ranks_of_a_torchrun_under_mpirun_stay():
    with patch.dict(os.environ, open_mpi(1, 2) | {"TORCHELASTIC_RUN_ID": "job", "RANK": "9", "WORLD_SIZE": "16"}):
        assert not take_mpi_ranks() and (os.environ["RANK"], os.environ["WORLD_SIZE"]) == ("9", "16")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (open_mpi(0, 2), "needs MASTER_ADDR and MASTER_PORT"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "needs a number in OMPI_COMM_WORLD_RANK"),
        ({"PMI_SIZE": "2"}, "PMI_SIZE is 2, so each process would train alone"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "would train alone"),
    ],
)
def test_processes_that_cannot_meet_are_refused(variables, message, corpus):
    with patch.dict(os.environ, variables), pytest.raises(UserError, match=message):
        train(GPT, corpus, "--use-mpi")


def test_the_flag_without_mpirun_and_mpirun_without_the_flag_are_named(corpus, capsys):
    train(GPT, corpus, "--use-mpi")
    assert "--use-mpi (mpirun did not start this process)" in capsys.readouterr().out
    with patch.dict(os.environ, open_mpi(0, 2)):
        train(GPT, corpus)
    assert "mpirun started 2 processes, and each trains alone" in capsys.readouterr().err
