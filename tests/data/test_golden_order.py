"""Every stream must give the samples, masks and positions that Megatron-LM gave for the same flags."""

import hashlib
import json

import numpy as np
import pytest

from megafp8.config import Config
from megafp8.data.cyclic import Cycle
from megafp8.data.loader import build_streams, requested_samples
from megafp8.tokenizer.tokenizers import build_tokenizer

CASES = """blend blend_one_weighted blend_unweighted int32 masks mock multi_epoch_merged_last multi_epoch_separate_last
per_split ragged single split split_fractional split_half_to_even"""


def hidden(batch):
    """Megatron's mask: row is the query, and 1 hides the key."""
    steps = np.arange(batch.tokens.size)
    starts = [0] if batch.document_starts is None else batch.document_starts
    document = np.searchsorted(starts, steps, "right")
    return (steps > steps[:, None]) | (document != document[:, None])


def test_no_case_is_left_out(golden):
    assert sorted(path.stem for path in (golden / "order").glob("*.json")) == sorted(CASES.split())


@pytest.mark.parametrize("name", CASES.split())
def test_samples_match_megatron(golden, monkeypatch, name):
    monkeypatch.chdir(golden)
    case = json.loads((golden / "order" / f"{name}.json").read_text())
    config = Config.from_args([*case["argv"], "--micro-batch-size", "1"])
    streams = build_streams(config, build_tokenizer(config.tokenizer), None, {})
    for split, expected in case["splits"].items():
        stream = getattr(streams, split)
        if expected is None:
            assert stream is None
            continue
        assert requested_samples(config)[split] == expected["requested"]
        assert stream.samples.order.length == expected["length"]
        batches = stream.microbatches(0, expected["hashed"], 0)
        fields = {
            "text": [np.append(b.tokens, b.labels[0, -1]) for b in batches],
            "loss_mask": [b.loss_mask for b in batches],
            "position_ids": [b.position_ids for b in batches],
            "attention_mask": [hidden(b) for b in batches],
        }
        for field, digest in expected["sha256"].items():
            assert hashlib.sha256(np.stack(fields[field]).tobytes()).hexdigest() == digest, (split, field)
        assert all((b.tokens[:, 1:] == b.labels[:, :-1]).all() for b in batches)
    streams.close()


def test_ranks_get_the_samples_of_megatrons_samplers(golden):
    for case in json.loads((golden / "sampler.json").read_text()):
        size, dp, start = case["micro_batch_size"], case["dp"], case["consumed"]
        config = Config.from_args(f"--mock-data --seq-length 2048 --micro-batch-size {size} --eval-iters 0".split())
        config = config.replace(world_size=dp, tokenizer_type="NullTokenizer", vocab_size=9)
        streams = build_streams(config, build_tokenizer(config.tokenizer), None, {})
        for rank, expected in enumerate(case["per_rank_until_pass_ends"]):
            count = len(expected) * size * dp
            numbers = np.stack([batch.sample_ids for batch in streams.train.microbatches(start, count, rank)])
            if case["dataloader_type"] == "cyclic":
                numbers = Cycle(case["length"], size, dp, case["data_sharding"]).indices(0, start + count)[numbers]
            assert numbers.tolist() == expected
        streams.close()
