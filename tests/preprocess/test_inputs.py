"""The search for files ends, and names what it leaves out."""

import errno
import glob
import os
from pathlib import Path

import pytest

from megafp8.errors import UserError
from megafp8.preprocess.inputs import find_files
from tests.preprocess.samples import documents, notes, saved


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in/a.txt", "in/sub/b.txt", "in/sub-2/deep/c.txt", "beside/d.txt"):
        saved(Path(name), Path(name).stem)


def letters(*words):
    return "".join(documents(*words, text_unit="line"))


@pytest.mark.parametrize("pattern", ["in/*/*.txt", "**/*.txt", "in/**/?.txt", "*/su[b]/b.txt", "in/.*", "in/../*/d.*"])
def test_a_glob_means_what_it_does_to_python(pattern):
    saved(Path("in/.e.txt"), "e")
    assert find_files([pattern]).files == [Path(name) for name in sorted(glob.glob(pattern, recursive=True))]


@pytest.mark.parametrize("word", ["in", "in/**", "in/**/", "in/**/*.txt", "in/**/**/*.txt"])
def test_links_back_into_the_folder_give_each_file_once(word):
    Path("in/latest").symlink_to(".")
    Path("in/current").symlink_to(".")
    Path("in/sub/up").symlink_to("..")
    Path("in/sub/across").symlink_to("../sub-2")
    Path("in/sub-2/across").symlink_to("../sub")
    assert sorted(letters(word)) == ["a", "b", "c"]
    assert notes(word) == []


def test_a_linked_folder_is_read_unless_it_holds_the_link():
    Path("in/up").symlink_to("..")
    assert letters("in") == "abc" and notes("in") == ["Passed over 1 other files, such as in/up."]
    Path("in/more").symlink_to("../beside")
    assert letters("in") == "adbc"


@pytest.mark.parametrize(("target", "cause"), [("gone", "No such file"), ("z.jsonl", "Too many levels")])
@pytest.mark.parametrize("word", ["in", "in/*", "in/z.jsonl"])
def test_a_link_to_missing_data_is_refused_before_any_reading(word, target, cause):
    saved(Path("in/a.txt"), b"\xff is bad too, but is not reached")
    Path("in/z.jsonl").symlink_to(target)
    with pytest.raises(UserError, match=f"Cannot read in/z.jsonl: {cause}"):
        letters(word)


@pytest.mark.parametrize("word", ["in", "in/*/*.txt", "in/**/*.txt"])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(word, monkeypatch):
    def listdir(folder, real=os.listdir):
        if folder.name == "sub":  # Root may read whatever the mode says.
            raise PermissionError(errno.EACCES, "Permission denied", str(folder))
        return real(folder)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="Cannot read in/sub: Permission denied"):
        patch.setattr(os, "listdir", listdir)
        letters(word)


def test_every_kind_of_file_that_gives_no_text_is_named():
    for name in (".hidden.txt", "shard.jsonl.lz4", "empty.jsonl.gz", *(f"{number}.png" for number in range(50))):
        saved(Path("in", name), "")
    os.mkfifo("in/pipe.jsonl")
    Path("in/unmounted").symlink_to("gone")
    passed_over, empty = notes("in")
    assert passed_over.startswith("Passed over 54 other files") and passed_over.endswith(" and 34 more.")
    assert all(name in passed_over for name in (".hidden.txt", "shard.jsonl.lz4", "pipe.jsonl", "unmounted", "0.png"))
    assert empty == "Found nothing in 1 files: in/empty.jsonl.gz."


def test_a_flag_for_other_kinds_of_file_is_reported():
    saved(Path("a.jsonl"), '{"text": "a"}')
    assert notes("a.jsonl", text_unit="line") == ["No effect on these files: --text-unit."]
    assert notes("a.jsonl", "in", text_unit="line") == []
