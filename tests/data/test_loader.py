"""Microbatches, masks, whole-pass validation and the start-up checks."""

import json

import numpy as np
import pytest

from megafp8.config import Config
from megafp8.data.loader import requested_samples
from megafp8.errors import UserError
from tests.data.corpora import EOD, open_streams, read, unique_dataset, write_dataset


@pytest.fixture
def data(tmp_path):
    return unique_dataset(tmp_path / "a", 0, 401)


def only_sample(tmp_path, tokens, *flags):
    prefix = write_dataset(tmp_path / "one", [tokens])
    streams = open_streams("--train-data-path", prefix, "--seq-length", len(tokens) - 1, "--train-samples", 1, *flags)
    return streams.train.sample(0)


def test_a_batch_is_the_same_at_every_layout_and_after_any_jump(data):
    flags = ["--data-path", data, "--split", "1"]
    expected = read(open_streams(*flags).train, 0, 240)
    for size, dp in [(1, 4), (2, 3), (12, 1)]:
        stream = open_streams(*flags, "--micro-batch-size", size, dp=dp).train
        for start in (0, 12, 24, 120, 12, 12, 24, 228):
            assert read(stream, start, 12, dp) == expected[start : start + 12]


def test_the_next_batch_is_read_ahead_on_another_thread(data, monkeypatch):
    stream = open_streams("--data-path", data, "--split", "1").train
    expected = read(stream, 0, 8)
    read(stream, 0, 4)
    for future in stream._ahead.values():
        future.result()
    monkeypatch.setattr(stream, "_read", None)
    assert read(stream, 4, 4) == expected[4:]


def test_each_eod_flag_acts_alone(tmp_path):
    tokens = [5, EOD, 6, 7, EOD, EOD, 8]
    plain = only_sample(tmp_path, tokens)
    assert plain.loss_mask.all() and plain.position_ids.tolist() == [[*range(6)]] and plain.document_starts is None
    assert only_sample(tmp_path, tokens, "--eod-mask-loss").loss_mask.tolist() == [[1, 0, 1, 1, 0, 0]]
    positions = only_sample(tmp_path, tokens, "--reset-position-ids")
    assert positions.position_ids.tolist() == [[0, 1, 0, 1, 2, 0]] and positions.document_starts is None
    masked = only_sample(tmp_path, tokens, "--reset-attention-mask")
    assert masked.document_starts.tolist() == [0, 2, 5, 6] and masked.position_ids.tolist() == [[*range(6)]]


def test_inter_document_masking_restarts_at_each_stored_sequence(tmp_path):
    lengths = [3, 1, 0, 7, 2, 0, 0, 5, 20, 1, 1, 4]
    prefix = write_dataset(tmp_path / "a", [100 * index + np.arange(count) for index, count in enumerate(lengths)])
    flags = ["--dataloader-inter-document-masking", "--seq-length", 6, "--micro-batch-size", 3]
    for batch in open_streams("--train-data-path", prefix, *flags).train.microbatches(0, 30, 0):
        starts = (batch.tokens % 100 == 0) | (np.arange(6) == 0)
        assert batch.document_starts.dtype == np.int32
        assert batch.document_starts.tolist() == [*np.flatnonzero(starts), 18]
        assert (batch.position_ids == np.minimum(batch.tokens % 100, np.arange(6))).all()


def test_padding_has_no_loss_unless_its_id_is_the_eod(tmp_path):
    padded = only_sample(tmp_path, [5, 6, 9, 9, EOD], "--null-tokenizer-pad-id", 9)
    assert padded.tokens.tolist() == [[5, 6, 0, 0]] and padded.labels.tolist() == [[6, 0, 0, EOD]]
    assert padded.loss_mask.tolist() == [[1, 0, 0, 1]]
    flags = ["--null-tokenizer-pad-id", EOD]
    shared = only_sample(tmp_path, [5, EOD, 7], *flags)
    assert shared.loss_mask.all() and shared.tokens.tolist() == [[5, EOD]]
    assert only_sample(tmp_path, [5, EOD, 7], *flags, "--allow-ambiguous-pad-tokens").loss_mask.tolist() == [[0, 1]]


@pytest.mark.parametrize("pad", [9, EOD])
def test_one_samples_mask_never_reaches_another(tmp_path, pad):
    prefix = write_dataset(tmp_path / "a", [[1, 2, pad, pad, 3, 4, 5, 6, 7]])
    flags = ["--train-data-path", prefix, "--null-tokenizer-pad-id", pad, "--train-samples", 2]
    for order in ([0, 1, 0], [1, 0, 1]):
        stream = open_streams(*flags).train
        for position in order:
            (batch,) = stream.microbatches(position, 1, 0)
            padded = batch.tokens[0, 0] == 1 and pad != EOD
            assert batch.loss_mask.tolist() == [[1, 0, 0, 1] if padded else [1, 1, 1, 1]]
            assert batch.position_ids.tolist() == [[0, 1, 2, 3]]
            batch.loss_mask[:] = batch.position_ids[:] = batch.tokens[:] = 0


@pytest.mark.parametrize("loader", ["single", "cyclic"])
def test_full_validation_gives_every_rank_the_same_steps_and_each_sample_once(data, tmp_path, loader):
    three, two = unique_dataset(tmp_path / "three", 1000, 13), unique_dataset(tmp_path / "two", 2000, 9)
    flags = ["--train-data-path", data, "--valid-data-path", 9, three, 1, two, "--dataloader-type", loader]
    stream = open_streams(*flags, "--full-validation", "--micro-batch-size", 2, dp=2).valid
    assert stream.pass_length == 5
    batches = [stream.microbatches(start, 4, rank, limit=5) for start in (0, 4) for rank in (0, 1)]
    assert [[batch.loss_mask.sum() for batch in rank] for rank in batches] == [[8], [8], [4], [0]]
    seen = np.concatenate([batch.labels[batch.loss_mask] for (batch,) in batches])
    alone = open_streams(*flags, "--full-validation").valid.microbatches(0, 5, 0, limit=5)
    assert seen.tolist() == np.concatenate([batch.labels[0] for batch in alone]).tolist()
    assert len(set(seen)) == 20


def test_an_id_beyond_the_vocabulary_stops_the_batch_that_holds_it(tmp_path):
    tokens = np.ones(20_001, int)
    tokens[2] = 60_000  # The start-up check sees only the end of a sequence.
    flags = ["--train-data-path", write_dataset(tmp_path / "a", [tokens]), "--seq-length", 2000]
    stream, errors = open_streams(*flags).train, []
    for position in range(10):
        try:
            stream.microbatches(position, 1, 0)
        except UserError as error:
            errors.append((position, str(error)))
    ((position, message),) = errors
    assert f"Sample {position}, from {tmp_path / 'a'}, has the token id 60000" in message


@pytest.mark.parametrize(
    ("sequences", "flags", "warning"),
    [
        ([[n, 40_000, 2] for n in range(9)], [], "end in id 2, not the tokenizer's EOD 59999"),
        ([[1, 2, n] for n in range(9)], ["--eod-mask-loss"], "--append-eod"),
        ([[*range(2000), EOD]] * 9, [], "under half"),
        ([[1, 2, 3, 4, 5]], ["--vocab-size", 128256], "uint16 ids, too narrow"),
        ([[n, 40_000, EOD] for n in range(9)], ["--eod-mask-loss"], None),
    ],
)
def test_signs_of_another_tokenizer_are_reported(tmp_path, sequences, flags, warning):
    lines = open_streams("--train-data-path", write_dataset(tmp_path / "a", sequences), *flags).summary()
    assert warning in lines[1] if warning else len(lines) == 1


def test_a_pad_id_in_the_data_is_reported_however_many_other_warnings_there_are(tmp_path):
    foreign = [write_dataset(tmp_path / f"x{index}", [[n, 40_000, 2] for n in range(10, 19)]) for index in range(9)]
    padded = write_dataset(tmp_path / "padded", [[1, 2, 9, EOD]] * 3)
    flags = ["--train-data-path", *foreign, padded, "--null-tokenizer-pad-id"]
    _, ends, pad = open_streams(*flags, 9).summary()
    assert ends.endswith("and 6 more like these")
    assert pad.startswith(f"warning: {padded} holds the tokenizer's pad id 9, which is fed as id 0")
    for harmless in (8, EOD):
        assert "pad id" not in str(open_streams(*flags, harmless).summary())


def test_data_that_is_not_read_is_named(data):
    first, second = open_streams("--data-path", 1, data, 0, "old", "--split", "8,1,1").summary()
    assert first.endswith("; valid and test not read") and second == "warning: old has the weight 0 and is not read"


def test_small_splits_are_reported(data, tmp_path):
    tiny = write_dataset(tmp_path / "tiny", [[1, 2, 3]])
    default = open_streams("--data-path", data, "--eval-iters", 1)
    assert default.test is None and "test split" in default.summary()[1]
    repeating = open_streams("--train-data-path", data, "--valid-data-path", tiny, "--eval-iters", 1)
    assert "has 3 tokens" in repeating.summary()[1] and len(read(repeating.valid, 0, 20)) == 20
    assert open_streams("--data-path", data, "--split", "999,1").valid is None  # Nothing evaluates.


def test_the_summary_gives_the_epochs_of_each_source_and_stays_short(data):
    (line,) = open_streams("--train-data-path", 3, data, 1, data, "--train-samples", 400).summary()
    assert line.endswith(f"epochs ({data} 3, {data} 1)")
    blend = [word for weight in range(1, 201) for word in (weight, data)]
    (line,) = open_streams("--train-data-path", *blend, "--train-samples", 201_000).summary()
    assert line.count(f"{data} ") == 10 and line.endswith("190 more from 0.1 to 19)")


def test_the_summary_counts_passes_and_says_when_megatron_would_run_out(data):
    assert open_streams("--train-data-path", data, "--train-samples", 250).summary() == [
        f"{data}: train 401 tokens, 2.5 epochs"
    ]
    assert open_streams("--train-data-path", data, "--train-samples", 100).summary()[0].endswith(", 1 epoch")
    assert (
        "Megatron would run out" in open_streams("--train-data-path", data, data, "--train-samples", 201).summary()[1]
    )


def test_mock_data_serves_a_run_of_any_length(monkeypatch):
    monkeypatch.setattr("megafp8.data.mixture._MOCK_EPOCHS", 3)
    streams = open_streams("--mock-data", "--train-samples", 1953125000, "--seq-length", 8192)
    assert "not in Megatron's order" in streams.summary()[1]
    assert streams.train.sample(1953124999).tokens.shape == (1, 8192)


def test_argument_files_stand_for_the_flags(data, tmp_path):
    other = unique_dataset(tmp_path / "b", 1000, 200)
    expected = read(open_streams("--data-path", 1, data, 3, other, "--split", "1").train, 0, 20)
    (tmp_path / "words").write_bytes(f"1 {data}\r\n3\t{other}\r\n".encode("utf-8-sig"))
    assert read(open_streams("--data-args-path", tmp_path / "words", "--split", "1").train, 0, 20) == expected
    (tmp_path / "table").write_text(json.dumps({"train": [1, data, "3", other], "valid": other, "test": None}))
    streams = open_streams("--per-split-data-args-path", tmp_path / "table", "--eval-iters", 1)
    assert read(streams.train, 0, 20) == expected and streams.valid.pass_length == 49 and streams.test is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"train": 400, "valid": 72, "test": 12}),
        ("--start-eval-at-iter 45", {"train": 400, "valid": 48, "test": 12}),
        ("--skip-train --eval-global-batch-size 8", {"valid": 24, "test": 24}),
    ],
)
def test_requests_follow_the_evaluation_flags(flags, expected):
    base = "--micro-batch-size 4 --train-iters 100 --eval-interval 20 --eval-iters 3 "
    assert requested_samples(Config.from_args((base + flags).split())) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "There is no data"),
        ("--data-path a --mock-data", "both name the data"),
        ("--train-data-path a --split 9,1", "--split does not apply"),
        ("--valid-data-path a", "no training data"),
        ("--data-path a --split 0,1", "no training data"),
        ("--data-path a.bin", "Leave the suffix out: a"),
        ("--data-path .", "Did you mean a"),
        ("--data-path 1 a a", "1 looks like a weight"),
        ("--data-path -1 a 2 a", "not negative"),
        ("--data-path nan a", "finite"),
        ("--data-path a --split 9,-1", "plain numbers"),
        ("--data-path a --split 1.2.3", "plain numbers"),
        (f"--data-path a --split {'9' * 400},1", "^--split 9{100} must be"),
        ("--data-path 1 a --mid-level-dataset-surplus 1e15", "sample indices would take"),
        ("--data-path a --split 0,0", "not all 0"),
        ("--data-path a --split 999,1 --eval-iters 1", "valid split of a has 0 tokens"),
        ("--data-path a --seq-length 401", "one sample takes 402"),
        ("--data-path a --vocab-size 300", "outside the vocabulary of 300"),
        ("--data-path a --dataloader-type cyclic --micro-batch-size 200", "too few for a microbatch"),
        ("--data-args-path missing", "No such file"),
        ("--per-split-data-args-path a.idx", "a.idx"),
    ],
)
def test_bad_flags_name_their_cause(data, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        open_streams(*flags.split())
