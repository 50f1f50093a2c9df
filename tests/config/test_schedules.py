"""Batch sizes, learning rates and weight decay, against Megatron's own values and against a step-by-step walk."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megafp8.config.batches import BatchSchedule
from megafp8.errors import UserError
from megafp8.optim import Schedule
from tests.runs import config

CASES = ["cosine", "inverse_sqrt", "linear_fraction", "samples_decoupled", "step_batch", "wsd"]


def batches(*flags, dp=1, resumed=(0, 0)):
    return BatchSchedule.of(config("--micro-batch-size 2 --seq-length 10", *flags).replace(world_size=dp), *resumed)


def sizes(schedule):
    return [schedule.size_at(schedule.samples_after(step)) for step in range(schedule.iterations)]


def trace(*flags):
    """Each step's values, under the names of the golden files."""
    steps = batches(*flags)
    schedule = Schedule.of(config(*flags).rate, steps)
    rates = [schedule.at(steps.samples_after(step)) for step in range(steps.iterations + 1)]
    lr, embedding_lr, decay = map(list, zip(*rates, strict=True))
    used = dict(lr_used=lr[:-1], embedding_lr_used=embedding_lr[:-1], wd_used=decay[:-1])
    return dict(batch=sizes(steps), lr_logged=lr[1:], **used)


def test_no_case_is_left_out(golden):
    assert sorted(path.stem for path in (golden / "lr").iterdir()) == CASES


@pytest.mark.parametrize("name", CASES)
def test_rates_match_megatron(golden, name):
    case = json.loads((golden / "lr" / f"{name}.json").read_text())
    argv = case.pop("argv")
    if name == "step_batch":  # Megatron takes every step for one microbatch here. Ask for the decay that this gives.
        assert trace(*argv)["batch"] == case["batch"]
        argv = [*argv[2:-2], "--train-samples", "224", "--lr-warmup-samples", "8", "--lr-decay-samples", "80"]
    ours = trace(*argv)
    for key, values in case.items():
        assert ours[key] == pytest.approx(values, rel=1e-12, abs=1e-20), key


def test_a_growing_batch_reaches_the_floor_only_at_the_end():
    ours = trace("--train-iters 40 --step-batch-size-schedule 0:2,160:4,640:8 --lr 1 --lr-warmup-iters 10")
    assert ours["lr_logged"].index(1) == 9 and ours["lr_logged"].index(0) == 39


@pytest.mark.parametrize(
    ("style", "halfway"),
    [("linear", 0.5), ("cosine", 0.5), ("exponential", math.sqrt(2) - 1), ("minus_sqrt", 1 - math.sqrt(0.5))],
)
def test_each_tail_of_wsd(style, halfway):
    lr = trace("--train-iters 10 --lr 1 --lr-decay-style WSD --lr-wsd-decay-iters 4 --lr-wsd-decay-style", style)
    assert lr["lr_logged"][:6] == [1] * 6 and lr["lr_logged"][7::2] == pytest.approx([halfway, 0])


def test_a_warm_up_past_the_decay_is_refused():
    with pytest.raises(UserError, match="warm-up"):
        trace("--train-iters 10 --lr 1 --lr-warmup-iters 5 --lr-decay-iters 5")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.integers(1, 200))
def test_a_ramp_follows_the_formula_of_older_megatron(start, increment, count, length):
    start, increment = 2 * start, 2 * increment
    final, consumed, expected = start + count * increment, 0, []
    for _ in range(40):
        expected.append(min(final, start + increment * (consumed * count // length)))
        consumed += expected[-1]
    ours = batches("--train-iters 40 --global-batch-size", final, "--rampup-batch-size", start, increment, length)
    assert sizes(ours) == expected and ours.samples == consumed


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.dictionaries(st.integers(1, 60), st.integers(1, 9), max_size=4), st.integers(1, 9), st.integers(0, 90))
def test_a_step_schedule_runs_until_the_samples_are_reached(later, first, samples):
    entries, expected = {0: first, **later}, []
    while sum(expected) < samples:
        expected.append(2 * entries[max(threshold for threshold in entries if threshold <= sum(expected))])
    flags = (
        "--train-samples",
        samples,
        "--step-batch-size-schedule",
        *(f"{10 * t}:{2 * n}" for t, n in entries.items()),
    )
    assert sizes(batches(*flags)) == expected
    for step in range(len(expected) + 1):
        assert batches(*flags, resumed=(step, sum(expected[:step]))).iterations == len(expected)


def test_thresholds_are_tokens_with_suffixes_in_any_quoting():
    schedule = batches("--train-iters 1 --step-batch-size-schedule '0:2,1.5k:4 2M:6 2.4B:8 1T:10'")
    assert schedule.thresholds == (0, 150, 200_000, 240_000_000, 10**11) and schedule.final_size == 10


def test_a_batch_is_rounded_down_on_request():
    assert sizes(batches("--train-iters 2 --global-batch-size 14 --decrease-batch-size-if-needed", dp=3)) == [12, 12]
    assert sizes(batches("--train-iters 1", dp=3)) == [6]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--global-batch-size 7", "not a multiple of --micro-batch-size 2 times 1 .* Use 6 or 8"),
        ("--global-batch-size 1 --decrease-batch-size-if-needed", "Use 2 or 4"),
        ("--global-batch-size 8 --rampup-batch-size 2 1 10", "batch of 3"),
        ("--global-batch-size 8 --rampup-batch-size 2 4 10", "whole increments"),
        ("--global-batch-size 8 --rampup-batch-size 2 2", "START INCREMENT SAMPLES"),
        ("--rampup-batch-size 2 2 2 --step-batch-size-schedule 0:2", "not both"),
        ("--step-batch-size-schedule 0:2 5X:4", "has '5X:4'"),
        ("--step-batch-size-schedule 1K:4", "must start at 0"),
        ("--step-batch-size-schedule 0:2 1K:4 --global-batch-size 8", "ends at 4"),
    ],
)
def test_a_bad_batch_names_its_fix(flags, message):
    with pytest.raises(UserError, match=message):
        batches("--train-iters 4", flags)
