"""Outputs appear whole, and whatever else is at their place survives."""

import os
import stat

import numpy as np
import pytest

from megafp8.data.indexed import IndexedDataset, writing
from megafp8.errors import UserError
from megafp8.files import replace_synced, staged


def write(path, data=b"new"):
    with staged(path, as_typed=True) as file:
        file.write(data)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_the_file_behind_it_is_written(exists, tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "link").symlink_to("far/file")
    if exists:
        (tmp_path / "far/file").write_bytes(b"old")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "far/file").read_bytes() == b"new"


def test_a_run_s_own_file_is_not_written_through_a_link(tmp_path):
    """A folder made with `cp -s` links to the other run's files."""
    (tmp_path / "theirs").write_bytes(b"old")
    (tmp_path / "ours").symlink_to("theirs")
    replace_synced(tmp_path / "ours", b"new")
    assert [(tmp_path / name).read_bytes() for name in ("theirs", "ours")] == [b"old", b"new"]


def test_a_dataset_is_not_written_through_links_to_a_shared_one(tmp_path):
    for suffix in (".bin", ".idx"):
        (tmp_path / f"shared{suffix}").write_bytes(b"old")
        (tmp_path / f"ours{suffix}").symlink_to(f"shared{suffix}")
    with writing(str(tmp_path / "ours"), np.dtype("<u2")) as writer:
        writer.add(np.arange(3), np.array([3]), np.array([1]))
    assert IndexedDataset(tmp_path / "ours").sequence(0).tolist() == [0, 1, 2]
    assert [path.read_bytes() for path in tmp_path.glob("shared*")] == [b"old", b"old"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(tmp_path / "pipe")
        assert reader.read() == b"new" and (tmp_path / "pipe").is_fifo()


def test_a_private_file_with_the_longest_name_stays_private(tmp_path):
    path = tmp_path / ("n" * 255)
    path.touch(mode=0o600)
    write(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.read_bytes() == b"new"


def test_a_failure_leaves_the_old_file_and_no_other(tmp_path):
    write(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize(
    ("target", "name", "message"),
    [("unmounted", "link/file", "is a link to unmounted, which is not there"), ("link", "link", "back to itself")],
)
def test_a_link_to_nowhere_is_named(target, name, message, tmp_path):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(UserError, match=message):
        write(tmp_path / name)
    assert os.listdir(tmp_path) == ["link"] and (tmp_path / "link").is_symlink()
