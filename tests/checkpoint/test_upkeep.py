"""Pruning deletes an ancestor's own files and nothing else, and never costs the run."""

import errno
import os
import shutil

import pytest

from megafp8.checkpoint import manifest
from megafp8.checkpoint.folder import saved_steps, step_folder
from megafp8.formats.detect import open_checkpoint
from tests.runs import assert_identical, stored_state, train
from tests.training.faults import TINY, resumable

RUN = f"{TINY} --save-interval 1 --keep-checkpoints 1"


def test_a_users_files_outlast_their_step(corpus, tmp_path, capsys):
    train(RUN, corpus, *resumable(tmp_path), "--exit-interval 1")
    (step_folder(tmp_path, 1) / "export").mkdir()
    (step_folder(tmp_path, 1) / "export/model.safetensors").write_text("mine")
    train(RUN, corpus, *resumable(tmp_path))
    (left,) = tmp_path.glob("iter_0000001*")
    assert [path.read_text() for path in left.rglob("*") if path.is_file()] == ["mine"]
    assert saved_steps(tmp_path) == [4] and capsys.readouterr().err.count(str(left)) == 1


def test_a_step_that_was_moved_and_linked_back_is_resumed_and_loses_only_its_link(corpus, tmp_path):
    run, archive = tmp_path / "run", tmp_path / "archive"
    train(RUN, corpus, "--save", tmp_path / "unbroken")
    train(RUN, corpus, *resumable(run), "--exit-interval 1")
    step_folder(run, 1).symlink_to(shutil.move(step_folder(run, 1), archive))
    train(RUN, corpus, *resumable(run))
    assert [path.name for path in run.glob("iter_*")] == ["iter_0000004"] and open_checkpoint(str(archive)).verify()
    assert_identical(stored_state(run), stored_state(tmp_path / "unbroken"))


def test_a_failure_is_a_warning_and_is_made_up_for(corpus, tmp_path, capsys, monkeypatch):
    unlink = os.unlink

    def refuse_shards(path, **options):
        if ".pruned-" in str(path):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        unlink(path, **options)

    with monkeypatch.context() as patched:
        patched.setattr(os, "unlink", refuse_shards)
        train(RUN, corpus, *resumable(tmp_path), "--exit-interval 3")
    assert saved_steps(tmp_path) == [3] and capsys.readouterr().err.count("Cannot prune") == 2
    train(RUN, corpus, *resumable(tmp_path))
    assert [path.name for path in tmp_path.glob("iter_*")] == ["iter_0000004"]


@pytest.mark.parametrize("pruning", ["", "--save-retain-interval 2"])
def test_a_save_reads_no_more_as_the_folder_fills(corpus, tmp_path, monkeypatch, pruning):
    reads, read_json = [], manifest.read_json
    monkeypatch.setattr(manifest, "read_json", lambda path: reads.append(path) or read_json(path))
    train(TINY, corpus, "--save", tmp_path, "--save-interval 1 --spike-action rollback --train-iters 40", pruning)
    assert len(saved_steps(tmp_path)) == (21 if pruning else 41)
    assert 0 < len(reads) <= 40 * 6
