"""The optimizer door: PyTorch's own classes on our shards must do what they do on whole tensors."""

import pytest
import torch

import megafp8
from megafp8.errors import UserError
from megafp8.optim import torch_rule
from tests import engines
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import GPT, LLAMA, assert_identical, config, layout, stored_state
from tests.training.faults import TINY, injected, nan_gradient, resumable


class Inherited(torch.optim.AdamW):
    """Its signature does not show that it decays the weights."""

    def __init__(self, params, **options):
        super().__init__(params, **{"weight_decay": 0.5, **options})


RULES = {
    "inherited": megafp8.Rule(Inherited, eps=1e-4),
    "sgd": megafp8.Rule(torch.optim.SGD),
    "nesterov": megafp8.Rule(torch.optim.SGD, momentum=0.9, dampening=0, nesterov=True, lr_scale=10),
    "amsgrad": megafp8.Rule(torch.optim.AdamW, amsgrad=True, eps=1e-4),
    "own decay": megafp8.Rule(torch.optim.Adam, weight_decay=0.3, eps=1e-4),
    "adagrad": megafp8.Rule(torch.optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.5),
    "radam": megafp8.Rule(torch.optim.RAdam, betas=(0.5, 0.9)),
    "no epsilon": megafp8.Rule(torch.optim.RMSprop, eps=0.0),
}


def everywhere(rule):
    return megafp8.Extension(optimizer=lambda parameter: rule)


def ours_and_pytorchs(name, *flags):
    """The changes to the weights over seven steps. PyTorch is given the run's own gradients."""
    rule = RULES[name]
    chosen = megafp8.Extension(optimizer=lambda p: rule if name != "no epsilon" or p.name == "output.weight" else None)
    run = engines.build(
        LLAMA, "--mock-data --train-iters 7 --weight-decay 0.1 --clip-grad 0.5", *flags, extension=chosen
    )
    start = engines.masters(run)
    weights = {
        key: torch.nn.Parameter(start[key].clone()) for key in (["output.weight"] if name == "no epsilon" else start)
    }
    options = rule.options | ({} if "weight_decay" in rule.options else {"weight_decay": 0})
    optimizer = rule.optimizer(weights.values(), lr=1, **options)
    for _ in range(7):
        lr = optimizer.param_groups[0]["lr"] = run.schedule.at(run.progress.consumed_samples).lr * rule.lr_scale
        outcome = engines.step(run, apply=False)
        for key, grad in engines.gradients(run, outcome).items():
            if key in weights:
                weights[key].grad = grad * min(1, 0.5 / (outcome.grad_norm + 1e-6))
                if grad.dim() > 1 and "weight_decay" not in rule.options:
                    weights[key].data *= 1 - lr * 0.1
        optimizer.step()
        assert engines.step(run).finite
    ours = engines.masters(run)
    return [{key: each[key].detach() - start[key] for key in weights} for each in (ours, weights)]


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("precision", ["", "--bf16 --grad-reduce-in-bf16"], ids=["fp32", "bf16"])
def test_a_class_updates_the_masters_as_it_would_whole_tensors(name, precision, monkeypatch):
    """A change is about 1e-3 of a weight, so FP32's rounding of the weights is 1e-4 of it."""
    monkeypatch.setattr(torch_rule, "CHUNK", 1000)
    assert_tensors_close(*ours_and_pytorchs(name, precision), 1e-3)


@pytest.mark.slow
def test_also_with_sharded_state_and_weights_that_are_held_in_fp8():
    flags = "--bf16 --fp8-format hybrid --fp8-param-gather --global-batch-size 6", layout(sharded=True)
    assert_tensors_close(*run_ranks(3, ours_and_pytorchs, "amsgrad", *flags)[0], 1e-3)


def described(*flags):
    seen = set()
    engines.build(LLAMA, "--mock-data", *flags, extension=megafp8.Extension(optimizer=seen.add))
    return seen


def test_the_door_is_told_of_whole_parameters_under_any_layout():
    seen = described()
    assert {("layers.1.qkv.weight", (64, 32), "matrix"), ("output.weight", (67, 32), "words")} < seen
    assert run_ranks(2, described, layout(tp=2)) == [seen, seen]


class Normalised(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad /= weight.grad.norm()
        super().step()


class Counting(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for weight in self.param_groups[0]["params"]:
            weight.grad /= self.steps
        super().step()


class Reading(torch.optim.SGD):
    def step(self):
        if self.param_groups[0]["params"][0].grad.isfinite().all():
            super().step()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Normalised, "Normalised gives other weights on flat shards"),
        (Counting, "keep all of its state in self.state"),
        (Reading, "on the host"),
        (torch.optim.NAdam, "NAdam keeps 'mu_product'"),
        (torch.optim.Adafactor, "Adafactor keeps"),
        (torch.optim.LBFGS, "without a closure"),
    ],
)
def test_a_class_that_cannot_be_sharded_is_refused(kind, message):
    with pytest.raises(UserError, match=message):
        engines.build(GPT, "--mock-data", extension=everywhere(megafp8.Rule(kind)))


def test_the_door_must_return_a_rule_without_a_rate():
    with pytest.raises(UserError, match=r"returned <class 'torch.optim.sgd.SGD'>. Return megafp8.Rule"):
        engines.build(GPT, "--mock-data", extension=everywhere(torch.optim.SGD))
    with pytest.raises(UserError, match="Give lr_scale"):
        megafp8.Rule(torch.optim.SGD, lr=0.1)
    with pytest.raises(UserError, match="sets fused"):
        megafp8.Rule(torch.optim.AdamW, fused=True)


def test_another_rules_state_is_never_taken_for_this_ones(tmp_path, capsys):
    """PyTorch's Adam has the same names for its state as ours."""
    flags, adam = (GPT, "--mock-data --load", tmp_path, "--save", tmp_path), everywhere(RULES["own decay"])
    megafp8.train(config(*flags, "--exit-interval 2"))
    with pytest.raises(UserError, match=r"updated by Adam\(exp_avg, exp_avg_sq\), and was by AdamW"):
        megafp8.train(config(*flags), adam)
    assert megafp8.train(config(*flags, "--no-load-optim --adam-beta2 0.9"), adam).iteration == 4
    assert "no effect on the extension's optimizer, whose state is FP32: --adam-beta2" in capsys.readouterr().out


def test_nor_by_a_rollback_to_a_step_from_before_the_rule_changed(tmp_path, capsys):
    flags = TINY, "--mock-data --train-iters 12 --spike-action rollback", *resumable(tmp_path)
    megafp8.train(config(*flags, "--exit-interval 2"))
    with injected({(4, 5, 6): nan_gradient}):
        assert megafp8.train(config(*flags, "--no-load-optim"), everywhere(RULES["adagrad"])).iteration == 12
    assert "Step 2 gives no optimizer state (embedding.weight is updated by Adagrad(sum)" in capsys.readouterr().err


def test_state_that_does_not_start_at_zero_resumes_exactly(tmp_path):
    adagrad = everywhere(RULES["adagrad"])
    megafp8.train(config(GPT, "--mock-data --save", tmp_path / "whole"), adagrad)
    for stop in "--exit-interval 1", "":
        megafp8.train(config(GPT, "--mock-data --save", tmp_path / "cut", "--load", tmp_path / "cut", stop), adagrad)
    assert_identical(stored_state(tmp_path / "cut"), state := stored_state(tmp_path / "whole"))
    assert state["sum/layers.0.q.weight"].min() >= 0.1
