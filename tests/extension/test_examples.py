"""The four examples: against their equations in float64, and under each layout against one process."""

import functools
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import megafp8
from megafp8.data.loader import Microbatch
from tests import engines
from tests.ranks import run_ranks
from tests.reference import Variant, assert_tensors_close, reference_step
from tests.runs import GPT, LLAMA, ROOT, assert_identical, config, layout, rows, stored_state, train

FOLDER = ROOT / "examples/extensions"
# Adam divides by the gradient's size, so with a tiny epsilon it would magnify the rounding of a gradient near zero.
STEADY = "--adam-eps 1e-3 --global-batch-size 8"
MODELS = {
    "xielu": f"{GPT} {STEADY}",
    "branch_norms": f"{LLAMA} {STEADY}",
    "ademamix": f"{LLAMA} {STEADY} --weight-decay 0.1",
    "addition": f"{GPT} {STEADY} --vocab-size 13 --seq-length 12",
}


def flags_of(name, corpus):
    return MODELS[name], "" if name == "addition" else corpus, "--extension", FOLDER / f"{name}.py:EXTENSION"


class Xielu(Variant):
    def activate(self, weights, at, standard, x):
        positive, negative = (F.softplus(weights[f"{at}mlp_core.{name}"]) for name in ("positive", "negative"))
        negative = negative + 0.5
        return torch.where(x > 0, positive * x**2, negative * (x.exp() - 1) - negative * x) + 0.5 * x


class BranchNorms(Variant):
    def after(self, weights, name, branch):
        return weights[f"{name}.weight"] * branch / (branch.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def test_each_is_short_and_the_manual_quotes_only_what_they_hold():
    sources = {path.stem: path.read_text() for path in FOLDER.glob("*.py")}
    assert sources.keys() == MODELS.keys() and all(len(text.splitlines()) < 60 for text in sources.values())
    quotes = re.findall(r"```python\n# (\w+)\.py\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert {name for name, _ in quotes} == sources.keys()
    assert [part for name, text in quotes for part in text.split("\n\n") if part.strip() not in sources[name]] == []


@pytest.mark.parametrize(("name", "variant"), [("xielu", Xielu()), ("branch_norms", BranchNorms())])
def test_a_layer_has_the_gradients_of_its_equations(name, variant, corpus):
    run = engines.build(*flags_of(name, corpus))
    engines.set_weights(run, weights := engines.random_weights(run))
    losses, expected = reference_step(run.config, weights, engines.next_batch(run), variant=variant)
    outcome = engines.step(run, apply=False)
    assert outcome.losses == pytest.approx(losses, rel=1e-5)
    assert_tensors_close(engines.gradients(run, outcome), expected)


def test_xielu_starts_at_the_papers_curvatures(corpus):
    weights = engines.masters(engines.build(*flags_of("xielu", corpus)))
    found = [float(F.softplus(weights[f"layers.1.mlp_core.{name}"])) for name in ("positive", "negative")]
    assert found == pytest.approx([0.8, 0.8 - 0.5])


def test_ademamix_follows_the_papers_update(corpus):
    """A short warm-up gives the slow mean some weight. The gradients are float64's, along float64's own path."""
    flags = *flags_of("ademamix", corpus)[:2], "--clip-grad 0 --train-iters 6"
    example = config(*flags_of("ademamix", corpus)).user_code
    kind = example.optimizer(megafp8.ParameterInfo("any", (2, 2), "matrix")).optimizer

    def quickly_warm(parameter):
        return example.optimizer(parameter) and megafp8.Rule(kind, alpha=8.0, warmup=4)

    run = engines.build(*flags, extension=megafp8.Extension(optimizer=quickly_warm))
    start = engines.masters(run)
    weights = {name: weight.double() for name, weight in start.items()}
    fast, slow, square = ({name: 0 for name in weights} for _ in range(3))
    for step in range(1, 7):
        lr, share = run.schedule.at(run.progress.consumed_samples).lr, min(1, step / 4)
        beta3 = math.exp(math.log(0.9) * math.log(0.9999) / ((1 - share) * math.log(0.9999) + share * math.log(0.9)))
        gradients = reference_step(run.config, {k: v.clone() for k, v in weights.items()}, engines.next_batch(run))[1]
        for name, grad in gradients.items():
            fast[name] = 0.9 * fast[name] + 0.1 * grad
            slow[name] = beta3 * slow[name] + (1 - beta3) * grad
            square[name] = 0.999 * square[name] + 0.001 * grad**2
            alpha, eps, decay = (8 * share, 1e-8, 0.1) if grad.dim() > 1 else (0, 1e-3, 0)
            mean, root = fast[name] / (1 - 0.9**step) + alpha * slow[name], (square[name] / (1 - 0.999**step)).sqrt()
            weights[name] = weights[name] - lr * (mean / (root + eps) + decay * weights[name])
        engines.step(run)
    ours = engines.masters(run)
    assert_tensors_close(ours, weights)
    assert_tensors_close(*({name: each[name] - start[name] for name in start} for each in (ours, weights)), 1e-3)


def test_the_sums_take_their_loss_on_the_answers_alone(corpus):
    run = engines.build(*flags_of("addition", corpus))
    engines.set_weights(run, weights := engines.random_weights(run))
    written = []
    for batch in engines.next_batch(run):
        digits = batch.tokens[:, [0, 1, 3, 4]]
        sums = [f"{a}{b}+{c}{d}={10 * (a + c) + b + d:03}." for a, b, c, d in digits]
        ids = np.array([["0123456789+=.".index(symbol) for symbol in text] for text in sums])
        answers = np.broadcast_to(np.arange(9) >= 5, (2, 9))
        written.append(Microbatch(ids[:, :-1], ids[:, 1:], np.tile(np.arange(9), (2, 1)), answers, None, None))
    losses, expected = reference_step(run.config, weights, written)
    outcome = engines.step(run, apply=False)
    assert outcome.tokens == 8 * 4 and outcome.losses == pytest.approx(losses, rel=1e-5)
    assert_tensors_close(engines.gradients(run, outcome), expected)


def stops_when_learned(folder, *flags):
    settings = config(*flags, "--train-iters 30 --eval-iters 1 --eval-interval 2 --save", folder, "--load", folder)
    callback = settings.user_code.callbacks[0]
    callback.target, callback.patience, callback.streak = 100.0, 3, 0
    return megafp8.train(settings)


@pytest.mark.slow
def test_the_callback_stops_the_run_and_keeps_its_count_across_a_resume(corpus, tmp_path):
    flags = flags_of("addition", corpus)
    assert run_ranks(1, stops_when_learned, tmp_path, *flags, "--exit-interval 3")[0].iteration == 3
    for result in run_ranks(2, stops_when_learned, tmp_path, *flags, layout(pp=2)):
        assert (result.iteration, result.checkpoint) == (6, tmp_path / "iter_0000006")
        assert [row["streak"] for row in result.metrics if row["kind"] == "callback"] == [2, 3]


@functools.cache
def one_process(*flags):
    return engines.trajectory(*flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [layout(tp=2, sp=True), layout(pp=2), layout(cp=2), layout(sharded=True)],
    ids=["tp sp", "pp", "cp", "sharded"],
)
@pytest.mark.parametrize("name", MODELS)
def test_a_layout_follows_one_process(name, split, corpus):
    expected, (ours, _) = (
        one_process(*flags_of(name, corpus)),
        run_ranks(2, engines.trajectory, *flags_of(name, corpus), split),
    )
    assert (ours.losses, ours.norms) == (
        pytest.approx(expected.losses, rel=1e-5),
        pytest.approx(expected.norms, rel=1e-5),
    )
    assert_tensors_close(ours.gradients, expected.gradients)
    assert_tensors_close(ours.weights, expected.weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_in_fp8_it_learns_and_resumes_exactly(name, corpus, tmp_path):
    flags = *flags_of(name, corpus), "--bf16 --fp8-format hybrid --train-iters 12 --lr 1e-2 --adam-eps 1e-8"
    train(*flags, "--save", tmp_path / "whole", "--metrics-file", tmp_path / "metrics")
    for stop in "--exit-interval 7", "":
        train(*flags, "--save", tmp_path / "cut", "--load", tmp_path / "cut", stop)
    assert_identical(stored_state(tmp_path / "cut"), stored_state(tmp_path / "whole"))
    losses = [row["lm_loss"] for row in rows(tmp_path / "metrics")]
    assert losses[-1] < losses[0] - 0.2
