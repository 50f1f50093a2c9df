"""A save is whole or absent, whenever it is killed and whatever fails."""

import contextlib
import io
import itertools
import os
import resource
import shutil
import signal
import threading

import pytest
import torch.distributed as dist

from megafp8.checkpoint import lock, save
from megafp8.checkpoint.folder import TRACKER, saved_steps
from megafp8.engine import Engine
from megafp8.errors import UserError
from megafp8.files import SCRATCH
from megafp8.parallel.control import Control
from tests.ranks import run_ranks, start_ranks
from tests.runs import LLAMA, assert_identical, layout, rows, stored_state, train

RUN = f"{LLAMA} --num-layers 1 --bf16 --hidden-dropout 0.1 --kernels reference --train-iters 3 --save-interval 1"


def in_folder(folder):
    return "--save", folder, "--load", folder


def die_at(phase, victim, *flags):
    """Train, and on one rank die as the `phase`th of the saves' writes, syncs, renames and removals begins."""
    count, write_tensors = itertools.count(), save.write_tensors

    def tick():
        if dist.get_rank() == victim and next(count) == phase:
            os.kill(os.getpid(), signal.SIGKILL)

    def ticking(chunks):
        for index, chunk in enumerate(chunks):
            if index == 20:
                tick()
            yield chunk

    for name in ("fsync", "rename", "replace", "rmdir"):
        real = getattr(os, name)
        setattr(os, name, lambda *args, real=real, **options: tick() or real(*args, **options))
    save.write_tensors = lambda path, layout, chunks: write_tensors(path, layout, ticking(chunks))
    train(*flags)


def was_killed(ranks, victim, phase, folder, *flags):
    (rendezvous := folder.with_suffix(".ranks")).mkdir()
    processes = start_ranks(ranks, rendezvous, die_at, phase, victim, *flags, *in_folder(folder))
    processes[victim].join(120)
    for process in processes:
        process.kill()
        process.join()
    assert processes[victim].exitcode in (0, -signal.SIGKILL)
    return processes[victim].exitcode != 0


@pytest.mark.slow
def test_a_kill_at_each_phase_of_a_save_changes_no_bit(corpus, tmp_path):
    flags = RUN, corpus, "--keep-checkpoints 1"
    train(*flags, *in_folder(tmp_path / "whole"))
    train(*flags, *in_folder(tmp_path / "first"), "--exit-interval 1")
    survivors = set()
    for phase in itertools.count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(phase))
        if not was_killed(1, 0, phase, folder, *flags, "--exit-interval 2"):
            break
        survivors.add(((folder / TRACKER).read_text(), *saved_steps(folder)))
        for step in saved_steps(folder):
            stored_state(folder, step)
        train(*flags, *in_folder(folder))
        assert_identical(stored_state(folder), stored_state(tmp_path / "whole"))
        assert saved_steps(folder) == [3] and not list(folder.glob(f"{SCRATCH}*"))
    assert survivors == {("1", 1), ("1", 1, 2), ("2", 1, 2), ("2", 2)}


def test_one_rank_killed_in_its_first_background_save(corpus, tmp_path):
    flags, folder = (RUN, corpus, layout(sharded=True), "--async-save"), tmp_path / "killed"
    train(*flags, *in_folder(tmp_path / "whole"), ranks=2)
    assert was_killed(2, 1, 1, folder, *flags)
    assert not saved_steps(folder)
    train(*flags, *in_folder(folder), ranks=2)
    assert_identical(stored_state(folder), stored_state(tmp_path / "whole"))


@pytest.mark.parametrize("state", ["", "--bf16 --use-precision-aware-optimizer --exp-avg-dtype fp8"])
def test_a_background_save_holds_the_step_at_which_it_began(state, corpus, tmp_path, monkeypatch):
    flags = RUN.replace("--bf16", state), corpus
    train(*flags, *in_folder(tmp_path / "at once"))
    second_step, write, apply = threading.Event(), save._write, Engine.apply

    def apply_and_tell(engine, outcome, step, rates):
        apply(engine, outcome, step, rates)
        if step == 2:
            second_step.set()

    def write_late(*args):
        assert second_step.wait(60), "training waited for the writer"
        return write(*args)

    monkeypatch.setattr(Engine, "apply", apply_and_tell)
    monkeypatch.setattr(save, "_write", write_late)
    train(*flags, *in_folder(tmp_path / "later"), "--async-save")
    for step in (1, 2, 3):
        assert_identical(stored_state(tmp_path / "later", step), stored_state(tmp_path / "at once", step))


def fill_the_last_rank_s_disk(*flags):
    """The limit makes `write` fail part of the way, as a full disk does."""
    limits, errors = resource.getrlimit(resource.RLIMIT_FSIZE), []
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    for mode in ("", "--async-save"):
        with pytest.raises(UserError) as caught, contextlib.redirect_stdout(io.StringIO()):  # It may be a file too.
            train(*flags, mode)
        errors.append(str(caught.value))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return errors


def test_a_full_disk_stops_all_ranks_and_leaves_the_last_checkpoint(corpus, tmp_path):
    flags = RUN, corpus, *in_folder(tmp_path), "--keep-checkpoints 1"
    train(*flags, "--exit-interval 1")
    before = stored_state(tmp_path)
    for error in itertools.chain(*run_ranks(2, fill_the_last_rank_s_disk, *flags)):
        assert "Cannot save step 2" in error and "Earlier checkpoints are intact" in error
    assert saved_steps(tmp_path) == [1] and not list(tmp_path.glob(f"{SCRATCH}*"))
    assert_identical(stored_state(tmp_path), before)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", [1, 2, 3, 4, 5]),
        ("--keep-checkpoints 2 --async-save", [4, 5]),
        ("--save-retain-interval 2", [2, 4, 5]),
        ("--save-retain-interval 2 --keep-checkpoints 3", [2, 3, 4, 5]),
    ],
)
def test_pruning(flags, kept, corpus, tmp_path):
    train(RUN, corpus, "--train-iters 5", flags, *in_folder(tmp_path), "--metrics-file", tmp_path / "metrics")
    assert saved_steps(tmp_path) == kept
    assert [row["iteration"] for row in rows(tmp_path / "metrics", "event") if row["event"] == "save"] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_another_program_s_checkpoints_are_never_removed(corpus, tmp_path):
    flags = RUN, corpus, *in_folder(tmp_path), "--keep-checkpoints 1"
    train(*flags, "--exit-interval 1")
    for step in (0, 2):
        (tmp_path / f"iter_000000{step}").mkdir()
        (tmp_path / f"iter_000000{step}" / "common.pt").write_text("theirs")
    train(*flags)
    assert saved_steps(tmp_path) == [0, 3]
    assert len(list(tmp_path.glob("*/common.pt"))) == 2


def test_two_jobs_cannot_share_a_folder(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)
    with lock.claimed(tmp_path, Control()), pytest.raises(UserError, match="Another job is saving"):
        train(RUN, corpus, *in_folder(tmp_path))
