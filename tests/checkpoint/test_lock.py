"""One job at a time claims a `--save` folder, and nothing but a living job keeps the next one out."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from megafp8.checkpoint import lock
from megafp8.errors import UserError
from megafp8.files import SCRATCH, staged
from megafp8.parallel.grid import Control

# How the first release takes the lock.
HOLD = "import fcntl, sys; fcntl.flock(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(flush=True); input()"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)


def test_a_job_of_the_first_release_excludes_ours_until_it_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(UserError, match="Another job is saving"), lock.claimed(tmp_path, Control()):
            pass
        job.kill()
    with lock.claimed(tmp_path, Control()), open(tmp_path / ".lock", "a") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_a_job_starts_and_leaves_drafts_that_may_be_another_s(code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / ".lock").touch()
    (tmp_path / f"{SCRATCH}7-draft").mkdir()
    with lock.claimed(tmp_path, Control()):
        assert (tmp_path / f"{SCRATCH}7-draft").exists()


def test_what_a_killed_job_left_is_cleared(tmp_path):
    with staged(tmp_path / "tracker.txt"):
        (draft,) = tmp_path.iterdir()
    draft.touch()
    (tmp_path / f"{SCRATCH}7-draft/tokenizer").mkdir(parents=True)
    with lock.claimed(tmp_path, Control()):
        assert sorted(os.listdir(tmp_path)) == [".lock", "tracker.txt"]


def test_a_refused_launch_leaves_no_folder(tmp_path):
    with pytest.raises(UserError, match="refused"), lock.claimed(tmp_path / "runs/new", Control()):
        raise UserError("refused")
    assert not os.listdir(tmp_path)


def test_a_lock_file_that_cannot_be_opened_is_an_error(tmp_path):
    (tmp_path / ".lock").mkdir()
    with pytest.raises(UserError, match="Cannot write to --save"), lock.claimed(tmp_path, Control()):
        pass
