"""Packing, splits, blends, epochs and the cache of tokens."""

import collections
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import megafp8.cli
from megafp8.config.batches import BatchSchedule
from megafp8.errors import UserError
from megafp8.sft import store
from megafp8.sft.packing import packed
from tests.runs import config, words
from tests.sft.chats import CHATML, LLAMA3, MISTRAL, conversations, opened, save_tokenizer, trained, turns, write


@pytest.fixture
def folder(tmp_path):
    save_tokenizer(tmp_path / "tokenizer", MISTRAL)
    return tmp_path / "tokenizer"


def numbered(path, numbers):
    return write(path, [turns("why", str(number)) for number in numbers])


def numbers_in(stream, tokenizer, positions):
    samples = (drawn.sample for drawn in stream.samples.at(positions))
    texts = (tokenizer.decode(sample.tokens[sample.loss_mask]) for sample in samples)
    return [int(word) for text in texts for word in text.split("</s>")[:-1]]


@given(st.lists(st.integers(1, 40), max_size=300))
def test_every_passage_is_in_one_row_that_holds_it(lengths):
    rows = packed(np.arange(len(lengths), dtype=np.uint32), np.array(lengths), capacity=40)
    assert sorted(rows.members.tolist()) == list(range(len(lengths)))
    assert all(0 < sum(lengths[each] for each in rows.row(index)) <= 40 for index in range(rows.size))


@pytest.mark.parametrize(("low", "high", "capacity"), [(80, 120, 513), (20, 400, 513), (10, 60, 129), (30, 300, 8193)])
def test_short_conversations_fill_97_percent(low, high, capacity):
    lengths = np.random.default_rng(0).integers(low, high, 10_000)
    rows = packed(np.arange(len(lengths), dtype=np.uint32), lengths, capacity)
    assert lengths.sum() / (rows.size * capacity) > 0.97


def test_each_epoch_has_every_conversation_once_in_a_new_order(folder, tmp_path):
    files = numbered(tmp_path / "a.jsonl", range(100)), numbered(tmp_path / "b.jsonl", range(100, 300))
    streams, tokenizer, _ = opened(folder, "--data-path", *files, "--split 8,1,1 --eval-iters 1")
    size = streams.train.pass_length
    first, second = (numbers_in(streams.train, tokenizer, range(start, start + size)) for start in (0, size))
    assert sorted(first) == sorted(second) == [*range(80), *range(100, 260)] and first != second
    valid = numbers_in(streams.valid, tokenizer, range(streams.valid.pass_length))
    assert sorted(valid) == [*range(80, 90), *range(260, 280)]


def test_weights_are_shares_of_the_samples(folder, tmp_path):
    small, large = numbered(tmp_path / "a.jsonl", range(10)), numbered(tmp_path / "b.jsonl", range(10, 110))
    blend = 3, small, 1, large, 0, "absent"
    flags = "--sft-no-packing --train-samples 80 --eval-iters 1 --multiple-validation-sets"
    streams, tokenizer, _ = opened(folder, "--train-data-path", *blend, "--valid-data-path", *blend, flags)
    counts = collections.Counter(numbers_in(streams.train, tokenizer, range(80)))
    assert [counts.pop(number) for number in range(10)] == [6] * 10 and list(counts.values()) == [1] * 20
    assert streams.summary()[0].endswith(f"epochs ({small} 6, {large} 0.2)")
    sources = [drawn.source for drawn in streams.valid.samples.at(range(8))]
    assert streams.valid.sets == 2 and sources.count(str(small)) == 4


@pytest.mark.parametrize(("flags", "steps"), [("1", 3), ("2", 5), ("0.1", 1), ("1 --rampup-batch-size 2 2 4", 4)])
def test_epochs_are_rounded_up_to_whole_steps(flags, steps, folder, tmp_path):
    data = "--train-data-path", numbered(tmp_path / "a.jsonl", range(10)), "--sft-no-packing"
    _, _, settings = opened(folder, *data, "--global-batch-size 4 --train-epochs", flags)
    assert BatchSchedule.of(settings).iterations == steps


def test_a_fraction_of_an_epoch_is_taken_as_it_was_typed(folder, tmp_path):
    data = "--train-data-path", numbered(tmp_path / "a.jsonl", range(50)), "--sft-no-packing"
    assert opened(folder, *data, "--global-batch-size 5 --train-epochs 1.1")[2].batch.train_samples == 55


def test_long_conversations_are_cut_or_dropped_and_counted(folder, tmp_path):
    long = " the" * 40
    flags = (
        "--seq-length 24 --train-data-path",
        write(tmp_path / "a.jsonl", [turns("a", long), *[turns(long, "a")] * 2]),
    )
    (passage,) = trained(folder, *flags)
    assert passage.answers[0].startswith("  the the") and "</s>" not in passage.text
    assert "1 conversations are cut at --seq-length 24, and 2 dropped" in opened(folder, *flags)[0].summary()[1]
    with pytest.raises(UserError, match=r"No answer in the train split .* starts within --seq-length 2"):
        opened(folder, *flags, "--seq-length 2")


def test_an_empty_split_is_refused_only_if_it_was_asked_for(folder, tmp_path):
    flags = "--eval-iters 1 --data-path", numbered(tmp_path / "a.jsonl", range(5))
    assert opened(folder, *flags)[0].valid is None
    with pytest.raises(UserError, match=r"valid split of .* has no conversation\. Change --split"):
        opened(folder, *flags, "--split 99,1")


def test_the_cache_is_reused_until_the_file_the_template_or_the_cache_changes(folder, tmp_path, monkeypatch):
    builds, encoded = [], store.encoded
    monkeypatch.setattr(store, "encoded", lambda *arguments: builds.append(1) or encoded(*arguments))
    flags = "--data-cache-path", tmp_path / "tokens", "--train-data-path", numbered(tmp_path / "a.jsonl", [1])
    first = trained(folder, *flags)
    assert trained(folder, *flags) == first and len(builds) == 1
    (path,) = (tmp_path / "tokens").glob("*.conversations")
    for damaged in b"\xff" + path.read_bytes()[1:], path.read_bytes()[:-9], b"":
        path.write_bytes(damaged)
        assert trained(folder, *flags) == first
    numbered(tmp_path / "a.jsonl", [2])
    assert trained(folder, *flags)[0].answers == [" 2</s>"]
    save_tokenizer(folder, LLAMA3)
    assert trained(folder, *flags)[0].answers == ["2<|eot_id|>"] and len(builds) == 6


def test_the_samples_command_shows_what_counts(folder, tmp_path, capsys):
    """The flags that act on EOS would part a conversation's turns, and have no effect."""
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder
    data = write(tmp_path / "a.jsonl", [turns("why", "yes", "how", "no")] * 2)
    idle = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
    megafp8.cli.main(words("samples --sft --seq-length 64 --count 1", idle, *tokenizer, "--train-data-path", data))
    row = json.loads(capsys.readouterr().out)
    assert row["answers"] == [" yes</s>", " no</s>"] * 2
    starts = [index for index, position in enumerate(row["position_ids"]) if position == 0]
    assert starts == row["document_starts"] and len(starts) == 2


def test_a_plan_knows_of_the_document_masks_without_the_data():
    assert config("--sft").data.masks_documents


@pytest.mark.slow
def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    """Python's and numpy's allocations, at ten times the file."""
    monkeypatch.setattr("megafp8.sft.encode._BATCH_CHARS", 1 << 14)
    monkeypatch.setattr(store, "_BLOCK_BYTES", 1 << 14)
    save_tokenizer(tmp_path / "tokenizer", CHATML)
    peaks = []
    for count in 100, 1000:
        path = write(tmp_path / f"{count}.jsonl", conversations(count, most_words=300))
        tracemalloc.start()
        opened(tmp_path / "tokenizer", "--seq-length 4096 --train-data-path", path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < path.stat().st_size / 10
