"""An absurd size is refused with its limit, before anything is walked or built."""

import pytest

from megafp8.cli import main
from megafp8.config import limits
from megafp8.config.checks import checked
from megafp8.config.config import sections
from megafp8.config.flags import flag_fields, spelling
from megafp8.config.presets import PRESETS, preset_flags
from megafp8.errors import UserError
from tests.runs import GPT, config, words

LIMITED = {
    spelling(field.name): field.metadata["at_most"]
    for section in sections().values()
    for field in flag_fields(section)
    if field.metadata["at_most"]
}
PIPELINE = "--pipeline-model-parallel-size 2"


@pytest.mark.parametrize(("name", "limit"), LIMITED.items())
def test_a_flag_takes_its_limit_and_no_more(name, limit):
    features = "--optimizer muon --num-experts 8"  # Without its feature, a flag takes any value and has no effect.
    config(features, name, limit)
    with pytest.raises(UserError, match=f"{name} .* over the limit of {limit:,}"):
        config(features, name, limit + 1)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (f"{PIPELINE} --num-virtual-stages-per-pipeline-rank {limits.MAX_STAGES}", limits.MAX_STAGES),
        (f"{PIPELINE} --global-batch-size {2 * limits.MAX_PASSES}", limits.MAX_PASSES),
        (f"--eval-global-batch-size {limits.MAX_BATCH}", limits.MAX_PASSES),
        (f"--seq-length {limits.MAX_TOKENS}", limits.MAX_TOKENS),
        (f"--max-position-embeddings {10**30}", limits.MAX_POSITIONS),
        (f"--window-size {10**30},0", limits.MAX_POSITIONS),
        (f"--rampup-batch-size 4 4 1000 --global-batch-size {limits.MAX_BATCH}", limits.MAX_BATCH_SIZES),
        (f"--step-batch-size-schedule 0:{10**30}", limits.MAX_BATCH),
        (f"--train-iters {limits.MAX_STEPS} --global-batch-size 4096", limits.MAX_SAMPLES),
    ],
)
def test_flags_that_are_too_large_together_are_refused(flags, limit):
    with pytest.raises(UserError, match=f"{limit:,}"):
        checked(config(GPT, flags).replace(world_size=2))


def test_a_checkpoints_architecture_has_the_same_limits():
    with pytest.raises(UserError, match="--num-layers 1000000 is over the limit"):
        checked(config(GPT).replace(num_layers=10**6))


@pytest.mark.parametrize("digits", [400, 5000])
@pytest.mark.parametrize(
    "flags",
    [
        "--train-iters N",
        "--log-interval N",
        "--lr N",
        "--window-size N,0",
        "--step-batch-size-schedule 0:4 N:8",
        "--step-batch-size-schedule 0:N",
        "--gpus N",
        "--gpu-memory N",
        "--tokens N",
    ],
)
def test_a_number_of_any_length_gets_a_short_message(flags, digits, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words("plan --model gpt2", flags.replace("N", "9" * digits)))
    (message,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and flags.split()[0] in message and len(message) < 1100


@pytest.mark.parametrize("name", PRESETS)
def test_real_runs_are_within_the_limits(name):
    run = "--micro-batch-size 1 --global-batch-size 16384 --train-iters 10000000 --lr 1e-4 --seq-length 1048576"
    assert checked(config(*preset_flags(name), run)).data.seq_length == 2**20
