"""Through real training: a resume with other flags neither repeats nor drops samples, and `samples` shows them."""

import json

import pytest

from megafp8.cli import main
from megafp8.engine import Engine
from tests.data.corpora import unique_dataset
from tests.runs import GPT, train, words

MODEL = GPT.replace("--train-iters 4", "") + " --num-layers 1 --seq-length 4 --vocab-size 1000 --split 1"


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """The samples that reach the model, by step. No token occurs twice in the datasets `a` (below 500) and `b`."""
    monkeypatch.chdir(tmp_path)
    unique_dataset("a", 0, 401)
    unique_dataset("b", 500, 401)
    seen, compute = {}, Engine.compute_gradients

    def spy(engine, microbatches, iteration, *rest, **options):
        seen[iteration] = [tuple(row) for microbatch in microbatches for row in microbatch.tokens.tolist()]
        return compute(engine, microbatches, iteration, *rest, **options)

    monkeypatch.setattr(Engine, "compute_gradients", spy)
    return seen


def leg(*flags):
    return words(MODEL, "--save run --load run --metrics-file metrics --override-opt-param-scheduler", *flags)


def stream(steps):
    return [sample for step in sorted(steps) for sample in steps[step]]


def printed(capsys, *flags):
    capsys.readouterr()
    main(["samples", *flags])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def inputs(rows):
    return [tuple(row["tokens"][:-1]) for row in rows]


def test_a_run_extended_twice_sees_each_token_of_an_epoch_once(steps):
    for iterations in (5, 12, 25):
        train(*leg("--data-path a --train-iters", iterations))
    tokens = [token for sample in stream(steps) for token in sample]
    assert len(tokens) == len(set(tokens)) == 400


@pytest.mark.parametrize("size", [2, 10])
def test_a_new_batch_size_reads_the_same_samples_up_to_the_same_end(steps, size):
    train(MODEL, "--data-path a --train-samples 60")
    unbroken = stream(steps)
    steps.clear()
    train(*leg("--data-path a --train-samples 60 --exit-interval 5"))
    train(*leg("--data-path a --train-samples 60 --global-batch-size", size))
    assert stream(steps) == unbroken and len(steps) == 5 + 40 // size


def test_a_new_blend_goes_on_in_each_corpus(steps):
    train(MODEL, "--data-path 1 a 1 b --train-iters 30")
    unbroken = stream(steps)
    steps.clear()
    train(*leg("--data-path 1 a 1 b --train-iters 30 --exit-interval 6"))
    train(*leg("--data-path 3 a 1 b --train-iters 16"))
    for in_corpus, count in ((lambda sample: sample[0] < 500, 12 + 30), (lambda sample: sample[0] >= 500, 12 + 10)):
        assert list(filter(in_corpus, stream(steps))) == list(filter(in_corpus, unbroken))[:count]


def test_samples_finds_every_step_of_a_run_whose_blend_and_batch_changed(steps, capsys):
    train(*leg("--data-path 1 a 1 b --train-iters 3"))
    flags = leg("--data-path 1 a 4 b --train-iters 7 --global-batch-size 6")
    train(*flags, "--exit-interval 5")
    shown = {step: inputs(printed(capsys, *flags, "--iteration", str(step))) for step in range(1, 8)}
    train(*flags)
    assert shown == steps
    assert inputs(printed(capsys, *flags, "--start", "10", "--count", "4")) == stream(steps)[10:14]
    with pytest.raises(SystemExit):
        printed(capsys, *flags, "--iteration", "2", "--metrics-file", "lost")
    assert "other batch sizes before step 7" in capsys.readouterr().err


def test_samples_follows_what_the_run_takes_from_a_checkpoint(steps, capsys):
    train(*leg("--data-path a --train-iters 3"))
    data = words("--data-path a --split 1 --seq-length 4 --global-batch-size 4 --train-iters 40 --eval-iters 0")
    resumed = printed(capsys, *data, "--load", "run", "--iteration", "2", "--iterations-to-skip", "2")
    assert inputs(resumed) == steps[2] and all(row["skipped"] for row in resumed)
    fresh = printed(capsys, *data, "--tokenizer-type", "NullTokenizer", "--vocab-size", "1000")
    assert printed(capsys, *data, "--load", "run", "--finetune") == fresh
    assert inputs(fresh)[4:] != steps[2]
