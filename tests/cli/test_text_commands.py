"""What preprocess and train-tokenizer say of their input, and what they leave on the disk."""

import errno
import itertools
import json
import multiprocessing
import os
import pydoc_data.topics
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece

from megafp8.cli import main
from megafp8.data.indexed import IndexedDataset
from tests.preprocess.samples import saved

PROSE = pydoc_data.topics.topics["specialnames"][:5000]
PREPROCESS = "preprocess --tokenizer-type NullTokenizer --vocab-size 100 --workers 1 --input in --output-prefix out/a"
TRAIN = "train-tokenizer --vocab-size 350 --input in --output out/t.model"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        try:
            main(line.split())
        except SystemExit as stop:
            assert stop.code == status, capsys.readouterr().err
        else:
            assert status == 0
        return capsys.readouterr()

    return run


def write_rows(*rows):
    saved(Path("in/a.jsonl"), "".join(json.dumps(row) + "\n" for row in rows))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_both_commands_name_what_they_leave_out_in_the_same_words(run):
    write_rows({"\ud800": "a"}, {"text": PROSE}, {"text": None})
    saved(Path("in/b.csv"), "a,b")
    saved(Path("in/c.txt"), "")
    learned = run(f"{TRAIN} --skip-bad-lines").out.splitlines()
    tokenizer = "--tokenizer-type SentencePieceTokenizer --tokenizer-model out/t.model"
    assert run(f"{PREPROCESS} {tokenizer} --skip-bad-lines").out.splitlines()[1:5] == learned[:4]
    assert learned[:2] == ["Passed over 1 other files, such as in/b.csv.", "Found nothing in 1 files: in/c.txt."]
    assert learned[2].startswith("Skipped 2 bad documents, first in/a.jsonl, line 1") and "line 3" in learned[3]
    assert "sample" not in "".join(learned)
    assert "sample of the 5,000 characters" in run(f"{TRAIN} --skip-bad-lines --sample-chars 3000").out


def test_a_deeply_nested_item_of_an_array_can_be_skipped(run):
    saved(Path("in/a.json"), '[{"text": "1", "meta": ' + "[" * 600 + "]" * 600 + '}, {"text": "2"}]')
    assert "line 1: the JSON is nested more than 500" in run(PREPROCESS, status=2).err
    run(f"{PREPROCESS} --skip-bad-lines")
    assert IndexedDataset("out/a_text_document").sequence(0).tolist() == [2]


def test_a_list_of_texts_gets_a_warning(run):
    write_rows({"text": ["1"]}, {"text": ["", "2"]})
    assert "warning" not in run(PREPROCESS).err
    write_rows({"text": "1"}, {"text": ["2", "3"]}, {"text": ["4", "5"]})
    assert "warning: 2 documents hold a list of texts, first in/a.jsonl, line 2." in run(PREPROCESS).err


def test_text_that_the_tokenizer_cannot_spell_gets_a_warning(run):
    sentences = iter(PROSE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix="t", vocab_size=99, minloglevel=2
    )
    line = f"{PREPROCESS} --tokenizer-type SentencePieceTokenizer --tokenizer-model t.model"
    write_rows({"text": "a class"})
    assert "warning" not in run(line).err
    write_rows({"text": "a 東 class 京"})
    assert "warning: 2 tokens are the tokenizer's unknown token" in run(line).err


@pytest.mark.parametrize("line", [f"{PREPROCESS} --json-keys a b", f"{TRAIN} --json-keys prose"])
def test_a_full_disk_at_any_file_keeps_all_the_older_outputs(run, monkeypatch, line):
    write_rows({"a": "1", "b": "2", "prose": PROSE})
    run(line)
    before = contents("out")
    write_rows({"a": "3 4", "b": "5 6", "prose": PROSE[:4000]})
    for space in range(len(before)):
        synced = set()

        def fsync(descriptor, space=space, synced=synced):
            synced.add(os.fstat(descriptor).st_ino)
            if len(synced) > space:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        [message] = run(line, status=2).err.splitlines()[-1:]
        assert "Cannot write out/" in message and "No space left" in message
        assert contents("out") == before


@pytest.mark.parametrize("line", [PREPROCESS, TRAIN])
def test_a_linked_output_folder_keeps_its_link_and_other_files(run, line):
    write_rows({"text": PROSE if line == TRAIN else "1 2"})
    saved(Path("elsewhere/notes.txt"), "mine")
    Path("out").symlink_to("elsewhere")
    run(line)
    assert Path("out").is_symlink() and contents("elsewhere").pop("notes.txt") == b"mine"
    assert len(contents("elsewhere")) == (2 if line == TRAIN else 3)


def test_train_tokenizer_tries_its_output_before_it_reads(run):
    saved(Path("in/a.jsonl"), "not JSON")
    saved(Path("out"), "a file")
    assert "Cannot write out/t.model" in run(TRAIN, status=2).err


def test_workers_that_cannot_start_are_named_and_ended(run, monkeypatch):
    write_rows({"text": "1"})
    assert "limit of 1,024" in run(f"{PREPROCESS} --workers 100000", status=2).err
    forks = itertools.count()

    def fork(real=os.fork):
        if next(forks):
            raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
        return real()

    earlier = set(multiprocessing.active_children())
    monkeypatch.setattr(os, "fork", fork)
    assert "Cannot start 2 workers" in run(f"{PREPROCESS} --workers 2", status=2).err
    assert set(multiprocessing.active_children()) <= earlier and not Path("out").exists()


def test_train_tokenizer_writes_the_same_bytes_in_another_process_on_other_cores(run, monkeypatch):
    write_rows({"text": PROSE})
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-m", "megafp8", *TRAIN.split()], env=environment, check=True)
    first = contents("out")
    monkeypatch.setattr(os, "cpu_count", lambda: 7)
    run(TRAIN)
    assert contents("out") == first
