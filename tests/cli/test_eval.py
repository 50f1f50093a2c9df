"""`megafp8 eval` on text and token files, against transformers."""

import contextlib
import gzip
import io
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import megafp8
from megafp8.data.indexed import IndexedDataset
from megafp8.inference import network
from tests.checkpoint.models import NULL, command, random_model, refusal
from tests.extension import zoo
from tests.ranks import run_ranks
from tests.runs import LLAMA, config, free_port, run_command, words

EOD = 66
DOCUMENTS = [np.random.default_rng(length).integers(EOD, size=length).tolist() for length in (1, 7, 8, 9, 30, 16, 9)]
TEXTS = [" ".join(map(str, document)) for document in DOCUMENTS]


def evaluated(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        command("eval", *flags, "--device cpu --json")
    return json.loads(output.getvalue() or "null")


def nearly(results, rel):
    return {name: pytest.approx(x, rel=rel) if isinstance(x, float) else x for name, x in results.items()}


def nats(logits_of, tokens, seq_length):
    """One token at a time, each after those before it in its window."""
    total = 0.0
    for place in range(1, len(tokens)):
        context = tokens[(place - 1) // seq_length * seq_length : place]
        total -= logits_of(torch.tensor([context]))[0, -1].double().log_softmax(0)[tokens[place]].item()
    return total


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, and its logits by transformers."""
    folder, model = tmp_path_factory.mktemp("model"), random_model("GPT2")
    model.save_pretrained(folder)
    return folder, lambda tokens: model(tokens).logits


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.jsonl").write_text("".join(f"{json.dumps({'text': each})}\n" for each in TEXTS))
    return path


@pytest.fixture
def token_file(text, tmp_path):
    command("preprocess --workers 1 --append-eod --input", text, "--output-prefix", tmp_path / "data", NULL)
    return tmp_path / "data_text_document"


@pytest.mark.parametrize("seq_length", [1, 8, 16])
def test_every_token_of_a_text_is_scored_once_at_any_batch_size(saved, text, seq_length):
    folder, logits_of = saved
    expected = sum(nats(logits_of, [EOD, *document], seq_length) for document in DOCUMENTS)
    tokens, size = sum(map(len, DOCUMENTS)), sum(map(len, TEXTS))
    for batch in ("", "--batch-size 1", "--batch-size 3"):
        found = evaluated(folder, NULL, "--input", text, "--seq-length", seq_length, batch)
        assert (found["tokens"], found["bytes"], found["documents"]) == (tokens, size, len(DOCUMENTS))
        assert found["lm_loss"] == pytest.approx(expected / tokens, rel=1e-6)
        assert found["perplexity"] == pytest.approx(math.exp(expected / tokens), rel=1e-5)
        assert found["bits_per_byte"] == pytest.approx(expected / size / math.log(2), rel=1e-6)


def test_a_token_file_is_one_stream_and_needs_no_tokenizer(saved, token_file):
    folder, logits_of = saved
    stream = [token for document in DOCUMENTS for token in (*document, EOD)]
    found = evaluated(folder, "--data-path", token_file)
    assert (found["tokens"], found["seq_length"], found["bits_per_byte"]) == (len(stream) - 1, 16, None)
    assert found["lm_loss"] == pytest.approx(nats(logits_of, stream, 16) / (len(stream) - 1), rel=1e-6)
    assert evaluated(folder, "--data-path", token_file, NULL)["bytes"] == sum(map(len, TEXTS))


def test_limit_takes_the_first_documents(saved, text, token_file):
    assert evaluated(saved[0], NULL, "--input", text, "--limit 3")["tokens"] == 1 + 7 + 8
    assert evaluated(saved[0], "--data-path", token_file, "--limit 3")["tokens"] == 2 + 8 + 9 - 1


def test_logits_exist_only_a_chunk_at_a_time(saved, text, monkeypatch):
    whole, rows, logits = evaluated(saved[0], NULL, "--input", text), [], network.Network.logits
    monkeypatch.setattr("megafp8.model.loss.CPU_CHUNK_BYTES", 1)
    monkeypatch.setattr(network.Network, "logits", lambda self, x: rows.append(len(x)) or logits(self, x))
    assert evaluated(saved[0], NULL, "--input", text)["lm_loss"] == pytest.approx(whole["lm_loss"], rel=1e-6)
    assert rows == [64, 16]


def test_any_container_gives_the_same_loss(saved, text, tmp_path):
    import pyarrow.parquet

    (tmp_path / "lines.txt.gz").write_bytes(gzip.compress("\r\n".join(TEXTS).encode("utf-16")))
    pyarrow.parquet.write_table(pyarrow.table({"body": ["", *TEXTS]}), tmp_path / "table.parquet")
    expected = evaluated(saved[0], NULL, "--input", text)
    assert evaluated(saved[0], NULL, "--input", tmp_path / "lines.txt.gz", "--text-unit line") == expected
    assert evaluated(saved[0], NULL, "--input", tmp_path / "table.parquet", "--json-keys body") == expected


def test_a_bad_line_is_named_or_skipped(saved, text, capsys):
    expected = evaluated(saved[0], NULL, "--input", text)
    text.write_text(text.read_text() + '{"text": "a word"}\n{"txt": ""}\n')
    assert "text.jsonl, line 8: NullTokenizer" in refusal(capsys, "eval", saved[0], NULL, "--input", text)
    assert evaluated(saved[0], NULL, "--input", text, "--skip-bad-lines") == expected
    assert "Skipped 2 bad documents" in capsys.readouterr().err


def test_mistakes_are_explained(saved, text, token_file, tmp_path, capsys, monkeypatch):
    def refused(*flags):
        return refusal(capsys, "eval", saved[0], *flags)

    assert "one of --input, --data-path and --tasks." in refused()
    assert "not --input and --tasks" in refused("--input", text, "--tasks a")
    assert "has no tokenizer" in refused("--input", text)
    assert "more than the model's 16 positions" in refused(NULL, "--input", text, "--seq-length 17")
    assert "Leave the suffix out" in refused("--data-path", Path(f"{token_file}.bin"))
    text.write_text('{"text": ""}')
    assert "holds no text to score" in refused(NULL, "--input", text)
    text.write_text('{"text": "1 67"}')
    assert "line 1: Token ids must be from 0 to 66, but one is 67" in refused(NULL, "--vocab-size 68 --input", text)
    with open(f"{token_file}.bin", "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\xff\0")
    assert "sequence 6: Token ids must be from 0 to 66, but one is 255" in refused("--data-path", token_file)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert refused(NULL, "--tasks a").count("megafp8[eval]") == 1


def test_the_table_has_the_results_and_idle_flags_are_named(saved, text, capsys):
    loss = evaluated(saved[0], NULL, "--input", text)["lm_loss"]
    command("eval", saved[0], NULL, "--input", text, "--num-fewshot 2")
    output = capsys.readouterr()
    assert output.out.splitlines()[0].split() == ["lm", "loss", f"{loss:.4f}"]
    assert "--num-fewshot (without --tasks)" in output.err
    assert "Done with 80 of 80 tokens" in output.err


def test_a_diverged_model_gives_valid_json(text, tmp_path, capsys):
    model = random_model("GPT2")
    model.transformer.ln_f.weight[0] = torch.nan
    model.save_pretrained(tmp_path / "model")
    found = evaluated(tmp_path / "model", NULL, "--input", text)
    assert (found["lm_loss"], found["perplexity"]) == (None, None)
    assert "not finite" in capsys.readouterr().err


@pytest.mark.slow
def test_our_checkpoint_brings_its_tokenizer_and_length_and_takes_its_extension(corpus, token_file, tmp_path, capsys):
    flags = "--max-position-embeddings 64 --train-iters 2 --save-interval 1 --save", tmp_path / "run"
    megafp8.train(config(LLAMA, corpus, *flags), zoo.EVERYTHING)
    assert "--extension" in refusal(capsys, "eval", tmp_path / "run", "--data-path", token_file)
    stream = IndexedDataset(token_file).tokens.tolist()
    model = megafp8.load_model(tmp_path / "run/iter_0000001", extension=zoo.EVERYTHING)
    found = evaluated(tmp_path / "run", "--data-path", token_file, zoo.FLAG, "--ckpt-step 1")
    assert (found["seq_length"], found["bytes"]) == (16, sum(map(len, TEXTS)))
    expected = nats(lambda tokens: model(tokens.repeat(1, 2))[:, : tokens.shape[1]], stream, 16)  # Its layer needs two.
    assert found["lm_loss"] == pytest.approx(expected / found["tokens"], rel=1e-6)


def each_evaluated(commands):
    return [evaluated(*flags) for flags in commands]


@pytest.mark.slow
def test_ranks_share_the_work_and_find_what_one_does(saved, text, token_file):
    """The last leaves two ranks without a window."""
    sources = ("--input", text), ("--data-path", token_file), ("--limit 1 --input", text)
    commands = [(saved[0], NULL, "--seq-length 8", *source) for source in sources]
    first, *others = run_ranks(3, each_evaluated, commands)
    assert others == [[None] * 3] * 2
    for ours, alone in zip(first, each_evaluated(commands), strict=True):
        assert ours == nearly(alone, rel=1e-6)


@pytest.mark.slow
def test_under_torchrun_the_output_is_one_object(saved, text):
    launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 2"
    flags = saved[0], NULL, "--input", text
    done = run_command(words(Path(sys.executable), launcher, "-m megafp8 eval", *flags, "--device cpu --json"))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == nearly(evaluated(*flags), rel=1e-6)
    assert done.stderr.count("tokens on the first of 2 ranks") == 1
