"""The preprocess, merge, train-tokenizer and samples commands."""

import json
import os
import pydoc_data.topics
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from megafp8.cli import main
from megafp8.data.indexed import IndexedDataset
from tests.data.corpora import EOD, NULL, open_streams, read, unique_dataset

TOOLS = Path(__file__).parents[2] / "tools"
GOOD = b'{"text": ""}\n{"text": "1 2"}\n\n'
BAD = {
    b'{"text": "3 4': "not valid JSON",
    b'{"body": "3", "id": 1}': "Keys found: body, id",
    b'{"text": null}': "holds null",
    b'{"text": "3 \xff"}': "not valid UTF-8",
    b'{"text": "\\ud83d"}': "surrogate",
    b'{"text": "60000"}': "do not fit --vocab-size",
    b'{"text": "three"}': "whole numbers",
    b'{"text": "' + b"1 " * 100 + b'"}': "longer than --max-document-chars",
}


def command(*words):
    main([str(word) for word in words])


def failure(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        command(*words)
    assert stop.value.code == 2
    return capsys.readouterr().err


def pair(prefix):
    return [Path(f"{prefix}_text_document{suffix}").read_bytes() for suffix in (".bin", ".idx")]


@pytest.fixture
def preprocess(tmp_path, monkeypatch):
    """The command's words for in.jsonl, in batches so small that the workers share even a short file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("megafp8.preprocess.encode._BATCH_RECORDS", 2)
    return ["preprocess", *NULL, "--input", "in.jsonl", "--output-prefix", "out", "--append-eod"]


@pytest.mark.parametrize("run", range(9))
def test_preprocessing_matches_megatron_byte_for_byte(golden, tmp_path, monkeypatch, run):
    monkeypatch.chdir(golden / "data")
    runs = json.loads(Path("preprocess.json").read_text())["runs"]
    assert len(runs) == 9
    argv = runs[run]["argv"]
    for index, word in enumerate(argv):
        if word.startswith("GPT2/"):
            try:
                argv[index] = pytest.importorskip("huggingface_hub").hf_hub_download("openai-community/gpt2", word[5:])
            except OSError as error:
                pytest.skip(f"cannot download GPT-2's tokenizer: {error}")
    command("preprocess", *argv, "--output-prefix", tmp_path / "out")
    assert pair(tmp_path / "out") == pair(argv[argv.index("--output-prefix") + 1])


@pytest.mark.parametrize("line", BAD, ids=BAD.values())
def test_a_bad_line_is_named_and_leaves_no_output(preprocess, capsys, line):
    Path("in.jsonl").write_bytes(GOOD + line + b"\n" + GOOD + b"later nonsense\n")
    message = failure(capsys, *preprocess, "--workers", 3, "--max-document-chars", 100)
    assert "in.jsonl, line 4: " in message and BAD[line] in message
    assert os.listdir() == ["in.jsonl"]


@pytest.mark.parametrize("workers", [1, 3])
def test_bad_lines_are_skipped_and_counted_on_request(preprocess, capsys, workers):
    good = [b'{"text": ""}\n', *(b'{"text": "%d"}\n' % number for number in range(len(BAD) - 1))]
    Path("in.jsonl").write_bytes(b"".join(kept + bad + b"\n" for kept, bad in zip(good, BAD, strict=True)))
    command(*preprocess, "--workers", workers, "--max-document-chars", 100, "--skip-bad-lines")
    summary = capsys.readouterr().out
    assert "Skipped 8 bad documents, first in.jsonl, line 2" in summary and "14 tokens (1 empty" in summary
    dataset = IndexedDataset("out_text_document")
    assert dataset.tokens.tolist() == [token for number in range(7) for token in (number, EOD)]
    assert dataset.boundaries.tolist() == [0, *range(8)]


def test_workers_do_not_change_the_bytes(preprocess):
    rows = [{"text": [f"{number} " * (number % 7), "5"][: number % 3]} for number in range(300)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command(*preprocess, "--workers", 1)
    command(*preprocess, "--workers", 3, "--output-prefix", "three")
    assert pair("out") == pair("three")


def test_each_key_gets_its_own_dataset(preprocess):
    Path("in.jsonl").write_text('{"a": "1", "b": ["2", "", "3 4"]}')
    command(*preprocess, "--json-keys", "a", "b")
    assert IndexedDataset("out_a_document").tokens.tolist() == [1, EOD]
    assert IndexedDataset("out_b_document").lengths.tolist() == [1, 3]


def test_megatrons_other_flags_are_reported_or_refused(preprocess, capsys):
    Path("in.jsonl").write_bytes(GOOD)
    command(*preprocess, "--partitions", 4, "--keep-sequential-samples", "--log-interval", 1)
    errors = capsys.readouterr().err
    assert "No effect here: --partitions, --keep-sequential-samples" in errors and "Processed 2 documents" in errors
    assert "Cannot honour --split-sentences" in failure(capsys, *preprocess, "--split-sentences")
    assert "Cannot write" in failure(capsys, *preprocess, "--output-prefix", "in.jsonl/out")
    before = pair("out")
    Path("in.jsonl").write_text("\n")
    assert "no documents with text" in failure(capsys, *preprocess)
    assert pair("out") == before


def test_decomposed_accents_are_kept_and_counted(preprocess, capsys, golden):
    Path("in.jsonl").write_text('{"text": "caf\\u00e9"}\n{"text": "cafe\\u0301"}\n')
    command(*preprocess, "--tokenizer-type", "HFTokenizer", "--tokenizer-model", golden / "data/hf_tokenizer")
    assert "1 documents are not in Unicode's composed form" in capsys.readouterr().out
    dataset = IndexedDataset("out_text_document")
    assert dataset.sequence(0).tolist() != dataset.sequence(1).tolist()


def wait_until_asleep(process):
    """Python puts off a signal that comes just before a read until that read ends, which here is never."""
    states = ""
    while not states.endswith("SSS"):
        time.sleep(0.01)
        assert process.poll() is None
        states += Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0]


def test_a_terminated_run_leaves_nothing(preprocess):
    os.mkfifo("in.jsonl")
    words = [sys.executable, TOOLS / "preprocess_data.py", *preprocess[1:]]
    # The pipe opens once the command is reading, with its drafts and workers in place.
    with subprocess.Popen(words) as process, open("in.jsonl", "wb"):
        assert len(os.listdir()) == 3
        wait_until_asleep(process)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert os.listdir() == ["in.jsonl"]


def test_text_becomes_a_merged_dataset_without_torch(tmp_path):
    text = pydoc_data.topics.topics["specialnames"][:20_000] + ".\n"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    tokenizer = "--tokenizer-type SentencePieceTokenizer --tokenizer-model t.model"
    steps = [
        (["-m", "megafp8", "train-tokenizer"], "--input a.txt --vocab-size 400 --output t.model"),
        ([TOOLS / "preprocess_data.py"], f"--input a.txt --output-prefix parts/a {tokenizer}"),
        ([TOOLS / "merge_datasets.py"], "--input parts --output-prefix all"),
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(TOOLS.parent)])}
    for program, flags in steps:
        subprocess.run([sys.executable, *program, *flags.split()], cwd=tmp_path, env=environment, check=True)
    model = pytest.importorskip("sentencepiece").SentencePieceProcessor(str(tmp_path / "t.model"))
    tokens = IndexedDataset(tmp_path / "all").tokens.tolist()
    assert model.vocab_size() == 400 and model.decode(tokens) == text and tokens == model.encode(text)


def test_train_tokenizer_never_replaces_its_input(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("words")
    assert "one of the input" in failure(capsys, "train-tokenizer", "--input", tmp_path, "--output", tmp_path / "a.txt")
    assert "at most" in failure(capsys, "train-tokenizer", "--input", tmp_path, "--output", tmp_path / "t.model")
    assert os.listdir(tmp_path) == ["a.txt"]


def test_samples_prints_what_training_reads(tmp_path, capsys):
    flags = ["--data-path", unique_dataset(tmp_path / "a", 0, 400), "--split", "1", "--train-samples", 300]
    flags += ["--seq-length", 4, "--micro-batch-size", 2, "--global-batch-size", 6, "--rampup-batch-size", 2, 2, 8]
    expected = read(open_streams(*flags).train, 0, 14)

    def rows(*more):
        command("samples", *NULL, *flags, *more)
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    assert rows("--start", 3, "--count", 1) == [
        {"index": 3, "tokens": list(expected[3]), "loss_mask": [1] * 4, "position_ids": [0, 1, 2, 3]}
    ]
    fourth = rows("--iteration", 4, "--decode")  # After batches of 2, 2 and 4.
    assert [row["text"] for row in fourth] == [" ".join(map(str, sample)) for sample in expected[8:]]
    assert "no valid split" in failure(capsys, "samples", *NULL, *flags, "--which", "valid")
