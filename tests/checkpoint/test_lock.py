"""One job at a time claims a `--save` folder, and nothing but a living job keeps the next one out."""

import errno
import fcntl
import os
import socket
import subprocess
import sys
import time
from contextlib import redirect_stderr
from io import StringIO
from unittest.mock import patch

import pytest
import torch

from megafp8.checkpoint import lock
from megafp8.config import ParallelConfig
from megafp8.errors import UserError
from megafp8.files import SCRATCH, staged
from megafp8.parallel.control import Control
from megafp8.parallel.launch import connected
from tests.ranks import run_ranks

CPU = torch.device("cpu")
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
def test_without_locks_a_job_is_warned_and_leaves_drafts_that_may_be_another_s(code, tmp_path, monkeypatch, capsys):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / ".lock").touch()
    (tmp_path / f"{SCRATCH}7-0123abcd").mkdir()
    with lock.claimed(tmp_path, Control()):
        assert (tmp_path / f"{SCRATCH}7-0123abcd").exists()
    assert "has no locks, so a second job there would not be refused" in capsys.readouterr().err


def test_what_a_killed_job_left_is_cleared(tmp_path):
    with staged(tmp_path / "tracker.txt"):
        (draft,) = tmp_path.iterdir()
    draft.touch()
    (tmp_path / f"{SCRATCH}7-0123abcd/tokenizer").mkdir(parents=True)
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


def unfinished_save(root, step, hours_ago=0):
    folder = root / f"{SCRATCH}{step}-0123abcd"
    folder.mkdir()
    (folder / "rank_00000.safetensors").touch()
    for path in folder / "rank_00000.safetensors", folder:
        os.utime(path, (time.time() - 3600 * hours_ago,) * 2)
    return folder


def claim_on_two_nodes(root, lock_is_local):
    """What this rank writes to standard error."""
    rank = torch.distributed.get_rank()
    socket.gethostname = lambda: f"node{rank}"
    if lock_is_local and rank == 1:
        fcntl.flock = lambda *_: None
    with (
        connected(ParallelConfig(), CPU) as control,
        redirect_stderr(StringIO()) as errors,
        lock.claimed(root, control),
    ):
        return errors.getvalue()


@pytest.mark.parametrize("lock_is_local", [False, True])
def test_a_lock_that_binds_only_one_node_is_found_out(lock_is_local, tmp_path):
    (tmp_path / ".lock").write_text("node9\n")
    recent, old = unfinished_save(tmp_path, 7), unfinished_save(tmp_path, 5, hours_ago=2)
    first, second = run_ranks(2, claim_on_two_nodes, tmp_path, lock_is_local)
    assert ("does not hold on node1" in first) == recent.exists() == lock_is_local
    assert not old.exists() and not second


def test_jobs_of_one_node_each_spare_the_other_s_save_where_the_lock_is_local(tmp_path, monkeypatch):
    def on(host):
        return patch.object(socket, "gethostname", lambda: host)

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with on("node0"), lock.claimed(tmp_path, Control()):
        in_progress = unfinished_save(tmp_path, 7, hours_ago=2)
        (in_progress / "rank_00000.safetensors").write_text("a long save is still being written")
        for _ in range(2):
            with on("node1"), lock.claimed(tmp_path, Control()):
                assert in_progress.exists()
    with on("node1"), lock.claimed(tmp_path, Control()):  # The first job has signed off.
        assert not in_progress.exists()


def test_only_our_own_names_are_cleared_and_never_through_a_link(tmp_path, capsys):
    root, moved = tmp_path / "run", tmp_path / "other storage"
    ours = ["1-0123abcd.old", "2.abandoned", "3.pruned"]
    for folder in moved, *(root / f"{SCRATCH}{name}" for name in [*ours, "4.pruned", "thesis", "export", "a.0123abcd"]):
        (folder / "tokenizer").mkdir(parents=True)
        for name in "manifest.json", "history.json", "rank_00000.safetensors", "tokenizer/vocab.json":
            (folder / name).touch()
    for name in "probe-0123abcd", "1-0123abcd.txt", "0123abcd.rollbacks.json", "notes.txt", "4.pruned/notes.txt":
        (root / f"{SCRATCH}{name}").touch()
    (root / f"{SCRATCH}1.pruned").symlink_to(moved)
    (root / f"{SCRATCH}5.pruned").symlink_to(tmp_path / "gone")
    (root / f"{SCRATCH}6.pruned").symlink_to(f"{SCRATCH}6.pruned")
    before = sorted(moved.rglob("*"))
    with lock.claimed(root, Control()):
        left = sorted(path.name.removeprefix(SCRATCH) for path in root.glob(f"{SCRATCH}*"))
    assert left == ["4.pruned", "a.0123abcd", "export", "notes.txt", "thesis"]
    assert os.listdir(root / f"{SCRATCH}4.pruned") == ["notes.txt"] and sorted(moved.rglob("*")) == before
    (warning,) = capsys.readouterr().err.splitlines()
    assert "4.pruned" in warning and "not empty" in warning


def test_a_lock_file_that_is_a_link_is_not_written_through(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / ".lock").symlink_to("notes")
    with pytest.raises(UserError, match="Cannot write to --save"), lock.claimed(tmp_path, Control()):
        pass
    assert (tmp_path / "notes").read_text() == "mine"


def claim_on_separate_disks(root):
    refused = pytest.raises(UserError, match="Rank 1 does not see")
    with connected(ParallelConfig(), CPU) as control, refused, lock.claimed(root / str(control.rank), control):
        pass


def test_a_folder_that_a_rank_does_not_see_is_refused(tmp_path):
    run_ranks(2, claim_on_separate_disks, tmp_path)
    assert not os.listdir(tmp_path)
