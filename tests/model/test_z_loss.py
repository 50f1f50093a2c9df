"""`--z-loss-coeff` in whole steps and runs. tests/model/test_loss.py has it in the head alone."""

import pytest

import megafp8
from megafp8.errors import UserError
from tests import engines
from tests.ranks import run_ranks
from tests.reference import Variant, assert_tensors_close, reference_step
from tests.runs import GPT, LLAMA, config, layout, rows, train

Z_LOSS = "--z-loss-coeff 0.05"


class WithZLoss(Variant):
    def __init__(self, extended=False):
        self.extended = extended

    def on_logits(self, logits, labels, losses):
        losses["output_z_loss"] = 0.05 * logits.logsumexp(-1).square()
        if self.extended:
            losses["pull"] = 0.1 * logits.gather(-1, labels[..., None])[..., 0].square()


def first_step(*flags, extension=None):
    run = engines.build(*flags, extension=extension)
    engines.set_weights(run, engines.random_weights(run))
    outcome = engines.step(run, apply=False)
    return outcome.losses, engines.gradients(run, outcome)


def in_float64(*flags, variant):
    run = engines.build(*flags)
    return reference_step(run.config, engines.random_weights(run), engines.next_batch(run), variant=variant)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks"),
    [(f"{LLAMA} --calculate-per-token-loss", layout(tp=2, sp=True, pp=2)), (GPT, layout(tp=2, cp=2))],
    ids=["TP, SP and PP", "TP and CP"],
)
def test_a_step_matches_float64_across_ranks(model, ranks, corpus):
    flags = model, corpus, "--eod-mask-loss", Z_LOSS
    losses, gradients = run_ranks(4, first_step, *flags, ranks)[0]
    expected_losses, expected_gradients = in_float64(*flags, variant=WithZLoss())
    assert losses == pytest.approx(expected_losses, rel=1e-6)
    assert_tensors_close(gradients, expected_gradients)


def test_it_adds_up_with_an_extensions_losses(corpus):
    extension = megafp8.Extension(losses={"pull": lambda logits: 0.1 * logits.target.square()})
    losses, gradients = first_step(LLAMA, corpus, Z_LOSS, extension=extension)
    expected_losses, expected_gradients = in_float64(LLAMA, corpus, variant=WithZLoss(extended=True))
    assert losses == pytest.approx(expected_losses, rel=1e-6)
    assert_tensors_close(gradients, expected_gradients)


def test_an_extension_s_loss_may_not_take_its_name(corpus):
    extension = megafp8.Extension(losses={"output_z_loss": lambda logits: logits.target.square()})
    with pytest.raises(UserError, match=r"a loss called output_z_loss.* another name"):
        engines.build(LLAMA, corpus, Z_LOSS, extension=extension)


def test_it_is_logged_apart_from_the_language_loss(corpus, tmp_path, capsys):
    flags = LLAMA, corpus, "--train-iters 1 --eval-iters 1"
    train(*flags, "--z-loss-coeff 0 --metrics-file", tmp_path / "plain")
    assert "output_z_loss" not in capsys.readouterr().out + (tmp_path / "plain").read_text()
    train(*flags, "--use-z-loss --metrics-file", tmp_path / "z")
    (plain,), (step,) = rows(tmp_path / "plain"), rows(tmp_path / "z")
    assert step["lm_loss"] == plain["lm_loss"] and step["grad_norm"] != plain["grad_norm"]
    assert f"| output_z_loss: {step['output_z_loss']:.6E} |" in capsys.readouterr().out
    for row in step, *rows(tmp_path / "z", "valid"):  # An untrained model's logsumexp is close to its loss.
        assert row["output_z_loss"] == pytest.approx(1e-4 * row["lm_loss"] ** 2, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "coefficient"),
    [("", 0), ("--use-z-loss", 1e-4), ("--z-loss-coeff 1e-3 --use-z-loss", 1e-3), ("--use-z-loss --z-loss-coeff 0", 0)],
)
def test_a_given_coefficient_wins_over_the_forks_switch(flags, coefficient):
    assert config(LLAMA, flags).optimizer.z_loss == coefficient
