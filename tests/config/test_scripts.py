"""Megatron's example scripts run as they stand, and the flags that other trainers dropped in silence act."""

import dataclasses
import json
import math

import pytest
import torch

from megafp8.cli import main
from megafp8.config.checks import checked
from tests.data.corpora import write_dataset
from tests.engines import build, logits, masters, next_batch
from tests.ranks import run_ranks
from tests.runs import GPT, LLAMA, assert_identical, config, layout, rows, train, words

SMALL = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --device cpu --eval-iters 1"


@pytest.fixture
def scripts(golden, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return json.loads((golden / "example-argv.json").read_text())


@pytest.mark.parametrize(("name", "ranks"), [("llama3_fp8", 8), ("gpt3", 128), ("gpt3", 1024)])
def test_an_example_is_accepted_as_it_stands(scripts, name, ranks):
    final = checked(config(*scripts[name]).replace(world_size=ranks))
    assert final.precision.recipe == ("delayed" if name == "llama3_fp8" else None)


def test_the_llama_example_trains_and_lists_its_idle_flags_once(scripts, capsys):
    sizes = "--ffn-hidden-size 64 --num-query-groups 2 --kv-channels 8 --vocab-size 64 --global-batch-size 2"
    length = "--train-samples 16 --lr-decay-samples 16 --lr-warmup-samples 2 --metrics-file metrics"
    train(*scripts["llama3_fp8"], SMALL, sizes, length)
    losses, log = [row["lm_loss"] for row in rows("metrics")], capsys.readouterr().out
    assert len(losses) == 8 and losses[0] == pytest.approx(math.log(64), abs=0.1) and losses[-1] < losses[0]
    for flag in ("--sequence-parallel", "--tiktoken-pattern", "--use-mcore-models", "--manual-gc", "--split"):
        assert log.count(flag) == 1, flag
    main(words("samples", *scripts["llama3_fp8"], SMALL, sizes, length, "--iteration 8"))
    assert [json.loads(line)["index"] for line in capsys.readouterr().out.splitlines()] == [14, 15]


def test_the_gpt3_example_trains_through_its_first_overflows(scripts, corpus):
    batches = "--step-batch-size-schedule 0:1 64:2 --global-batch-size 2 --train-iters 30 --lr-decay-iters 30"
    data = f"{corpus} --tokenizer-type NullTokenizer --vocab-size 67 --metrics-file metrics"
    train(*scripts["gpt3"], SMALL, layout(), batches, data)
    steps = rows("metrics")
    assert [row["consumed_samples"] for row in steps] == [1, 2, 3, *range(4, 57, 2)]
    assert steps[0]["grad_norm"] is None and steps[-1]["grad_norm"] > 0 and steps[-1]["learning_rate"] > 0


def initial_weights(*flags):
    return masters(build(*flags))


@pytest.mark.parametrize(("count", "virtual"), [(5, 1), (10, 2)])
def test_an_uneven_pipeline_builds_the_whole_model(corpus, count, virtual):
    flags = (GPT, corpus, "--num-layers", count)
    whole = initial_weights(*flags)
    assert f"layers.{count - 1}.down.weight" in whole
    assert_identical(run_ranks(2, initial_weights, *flags, layout(pp=2, virtual=virtual))[0], whole)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "flash", "fused", "unfused", "local"])
@pytest.mark.parametrize(
    ("mask", "separates"),
    [
        ("", False),
        ("--reset-attention-mask", True),
        ("--reset-attention-mask --no-create-attention-mask-in-dataloader", True),
        ("--dataloader-inter-document-masking", True),
    ],
)
def test_a_masked_document_does_not_see_the_one_before(tmp_path, backend, mask, separates):
    data = write_dataset(tmp_path / "data", [[*range(9), 66]] * 20)
    run = build(LLAMA, "--split 1 --micro-batch-size 1 --data-path", data, mask, "--attention-backend", backend)
    sample = next(batch for batch in next_batch(run) if batch.tokens[0, 0] != 66)
    second = sample.tokens[0].tolist().index(66) + 1
    changed = dataclasses.replace(sample, tokens=sample.tokens.copy())
    changed.tokens[0, 0] = 40
    before, after = logits(run, sample)[0], logits(run, changed)[0]
    assert not torch.equal(before[:second], after[:second])
    assert torch.equal(before[second:], after[second:]) == separates
