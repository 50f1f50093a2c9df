"""Each mistake in an extension gets a message that names it, before the first step."""

import random
import re

import pytest
import torch
from torch import nn

import megafp8
from megafp8.errors import UserError
from tests import engines
from tests.ranks import run_ranks
from tests.runs import GPT, config, layout

MODEL = f"{GPT} --mock-data"


class Function(nn.Module):
    """It starts at zero, as many new layers do."""

    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.zeros(()))

    def forward(self, x, *others):
        out = self.function(x, *others)
        return self.scale * out if isinstance(out, torch.Tensor) and out.is_floating_point() else out


def with_layer(door, make):
    def block(site):
        if door in ("per_token", "per_sequence"):
            return [site.attention(), getattr(site, door)("mine", make), site.mlp()]
        return (
            [site.attention(core=make), site.mlp()]
            if door == "attention"
            else [site.attention(), site.mlp(**{door: make})]
        )

    return megafp8.Extension(block=block)


def with_function(door, function):
    return with_layer(door, lambda: Function(function))


def refusal(extension, *flags):
    with pytest.raises(UserError) as error:
        engines.build(MODEL, *flags, extension=extension)
    return str(error.value)


@pytest.mark.parametrize(
    ("door", "function", "message"),
    [
        ("per_token", lambda x: x[:, :8], r"layers.0.mine returned torch.float32 \[32, 8\] .* shape \[32, 32\]"),
        ("per_token", lambda x: x.mean(0), r"returned torch.float32 \[32\] "),
        ("per_token", lambda x: x > 0, "returned torch.bool"),
        ("per_token", lambda x: None, "returned a NoneType. Return a tensor, or a tensor and a dictionary"),
        ("per_token", lambda x: (x, x.sum()), "returned a tuple"),
        ("per_token", lambda x: (x, {"aux": x.mean()}), r"loss aux of layers.0.mine has the shape \[\]. .* each token"),
        ("per_token", lambda x: (x, {"aux": 0.0}), "is a float"),
        ("per_token", lambda x: (x, {"grad_norm": x[:, 0]}), "grad_norm, which is a field of the metrics"),
        ("per_token", lambda x: x @ torch.ones(5, 5), r"layers.0.mine failed at .*test_mistakes.py:\d+ \(RuntimeError"),
        ("per_token", lambda x: x * x.max().item(), r"test_mistakes.py:\d+ .* reads a tensor's values on the host"),
        ("per_token", lambda x: x if x.sum() > 0 else -x, "values on the host"),
        ("per_token", lambda x: x * len(x[x > 0]), "values on the host"),
        ("per_token", lambda x: x * x.cpu().sum(), "values on the host"),
        ("per_token", lambda x: x * x.tolist()[0][0], "values on the host"),
        ("per_token", lambda x: x * x.detach().numpy().sum(), "values on the host"),
        ("per_token", lambda x, kept=torch.ones(32): x * kept, "register_buffer"),  # noqa: B008
        ("per_token", lambda x: x.relu_(), "may not change its input"),
        ("per_token", lambda x: x - x.mean(0), "layers.0.mine mixes rows.*per_sequence"),
        ("per_token", lambda x: x + 1e-2 * x.mean(0).detach(), "mixes rows"),
        ("per_token", lambda x: x.cumsum(0), "mixes rows"),
        ("per_token", lambda x: x / len(x), "mixes rows"),
        ("per_token", lambda x: x + torch.arange(len(x)).unsqueeze(1), "mixes rows"),
        ("per_token", lambda x: x.roll(1, 0) * torch.rand_like(x), "mixes rows"),
        ("per_token", lambda x: (x, {"aux": (x - x.mean(0)).sum(1)}), "mixes rows"),
        ("per_token", lambda x: x * random.random(), "two results for one input"),
        ("after", lambda x: x.softmax(0), "layers.0.mlp_after mixes rows"),
        ("core", lambda x: x.softmax(0), "layers.0.mlp_core mixes rows"),
        ("core", lambda x: x.chunk(2, 1)[0], r"\[32, 24\] for an input of \[32, 48\]"),
        ("core", lambda x: (x, {"aux": x[:, 0]}), "core layers.0.mlp_core returned losses"),
        ("per_sequence", lambda x: x - x.mean(0), "mixes the samples"),
        ("per_sequence", lambda x: x.flatten(0, 1), r"must return floats of shape \[2, 16, 32\]"),
        ("attention", lambda q, k, v: v.transpose(1, 2), r"must return floats of shape \[2, 4, 16, 8\]"),
    ],
)
def test_a_wrong_forward_pass(door, function, message):
    assert re.search(message, refusal(with_function(door, function)))


def with_tensor(name, make_tensor):
    module = nn.Identity()
    (module.register_buffer if name == "buffer" else module.register_parameter)(name, make_tensor())
    return module


SHARED = nn.Linear(32, 32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.BatchNorm1d(32), "changes its buffer running_mean"),
        (lambda: SHARED, "same weight each time"),
        (SHARED, r"got a Linear, and needs a function"),
        (lambda: torch.tanh, "not a module"),
        (lambda: nn.LazyLinear(32), "is lazy"),
        (nn.Linear, "Building the extension's module layers.0.mine failed.*in_features"),
        (lambda: with_tensor("weight", lambda: nn.Parameter(torch.tensor(random.random()))), "default generator"),
        (lambda: with_tensor("buffer", lambda: torch.randperm(32)), "is random, and checkpoints hold no buffers"),
    ],
)
def test_a_wrongly_built_module(make, message):
    assert re.search(message, refusal(with_layer("per_token", make)))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda site: None, "For layer 0, the extension's block returned None"),
        (lambda site: [], "Return a list of the site's layers"),
        (lambda site: [site.attention, site.mlp], "Return a list of the site's layers"),
        (lambda site: [site.attention(), nn.Linear(32, 32)], "goes in through site.per_token"),
        (lambda site: [site.mlp(), site.mlp()], "two layers called mlp"),
        (lambda site: [site.per_token("a.b", nn.Tanh)], "got the name 'a.b'"),
        (lambda site: [site.mlp(), site.per_token("up", lambda: nn.Linear(32, 32))], "tensors are called layers.0.up"),
    ],
)
def test_a_wrong_block(block, message):
    assert message in refusal(megafp8.Extension(block=block))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda t: t.logsumexp.mean(), r"loss mine has the shape \[\]"),
        (lambda t: t.logsumexp - t.logsumexp.mean(), "loss mine mixes tokens"),
        (lambda t: t.target * t.target.max().item(), "loss mine failed .* on the host"),
        (lambda t: t.logits, "has no attribute 'logits'"),
    ],
)
def test_a_wrong_loss(loss, message):
    assert re.search(message, refusal(megafp8.Extension(losses={"mine": loss})))


class Misspelt(megafp8.Callback):
    def on_step_end(self, run):
        pass


@pytest.mark.parametrize(
    ("doors", "message"),
    [
        (dict(losses=[abs]), "as a dictionary"),
        (dict(losses={"lm_loss": abs}), "field of the metrics"),
        (dict(losses={"my loss": abs}), "letters, digits and underscores"),
        (dict(dataset=[1, 2]), "dataset must be a function"),
        (dict(callbacks=[Misspelt]), "instances of subclasses"),
        (dict(callbacks=[Misspelt()]), "Misspelt.on_step_end would never be called"),
    ],
)
def test_a_wrong_extension(doors, message):
    with pytest.raises(ValueError, match=message):
        megafp8.Extension(**doors)


class Stateful(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.cached = kind, 0, None
        self.weight, self.balance = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(()), requires_grad=False)
        self.listed = [self.weight]
        if kind == "hook":
            self.weight.register_hook(torch.sign)

    def forward(self, x):
        if self.kind == "counter":
            self.calls += 1
        if self.kind == "balance":
            self.balance.add_(1e-4)
        if self.kind == "cache" and self.cached is None:
            self.cached = self.weight.exp()
        return x * {"list": self.listed[0], "cache": self.cached}.get(self.kind, self.weight)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("counter", "changes its attribute calls"),
        ("balance", "changes its parameter balance"),
        ("cache", "cache nothing that depends on its input, its weights"),
        ("list", "uses its parameter weight through a list"),
        ("hook", "has a hook, which would never run"),
    ],
)
def test_state_and_weights_that_the_run_would_not_see(kind, message):
    assert message in refusal(with_layer("per_token", lambda: Stateful(kind)))


def test_values_passed_from_layer_to_layer_behind_the_stream():
    shared = {}

    def block(site):
        def attend(q, k, v):
            if site.layer == 0:
                shared["v"] = v
                return v
            return v + shared["v"]

        return [site.attention(core=lambda: Function(attend)), site.mlp()]

    assert "layers.1.attention_core depends on what another module" in refusal(megafp8.Extension(block=block))


def test_an_attention_core_must_take_the_mask_that_the_flags_ask_for():
    extension = with_function("attention", lambda q, k, v: v)
    for flags in "--window-size 4,0", "--reset-attention-mask":
        assert "takes no mask" in refusal(extension, flags)


def test_what_may_be_meant_is_a_warning_in_the_summary():
    def notes(door, function, *flags):
        return "\n".join(engines.build(MODEL, *flags, extension=with_function(door, function)).config.notes)

    assert notes("per_sequence", lambda x: x.cumsum(1)) == ""
    assert notes("per_sequence", lambda x: x.roll(-1, 1)).count("mine sees later tokens") == 1
    blocks = lambda x: x.unflatten(1, (-1, 4)).mean(2).repeat_interleave(4, 1)  # noqa: E731
    assert "sees later tokens" in notes("per_sequence", blocks)
    assert "gives no gradient to scale" in notes("per_token", lambda x: (x, {}))
    assert "may mix rows" in engines.build(MODEL, extension=with_layer("core", nn.RReLU)).config.notes[0]
    assert "looks across their borders" in notes("per_sequence", lambda x: x.cumsum(1), "--reset-attention-mask")
    attend = torch.nn.functional.scaled_dot_product_attention
    assert "attention_core sees later tokens" in notes("attention", attend)
    assert "--attention-dropout has no effect" in notes("attention", lambda q, k, v: v, "--attention-dropout 0.1")


def on_the_last_stage(site):
    mixing = [site.per_token("mine", lambda: Function(lambda x: x.cumsum(0)))] if site.layer else []
    return [site.attention(), *mixing, site.mlp()]


SPLIT = {
    "a norm over channels": (lambda: with_layer("core", nn.LayerNorm), "mlp_core mixes channels"),
    "a softmax over heads": (lambda: with_function("attention", lambda q, k, v: v.softmax(1)), "mixes heads"),
    "a fixed width": (lambda: with_layer("core", lambda: nn.PReLU(48)), "only this rank's channels"),
    "a square matrix": (lambda: with_layer("core", lambda width: nn.Linear(width, width)), "along just one axis"),
}


def refusal_of(name, *flags):
    return refusal(SPLIT[name][0]() if name in SPLIT else megafp8.Extension(block=on_the_last_stage), *flags)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT)
def test_a_core_that_needs_all_its_channels_runs_alone_and_is_refused_when_split(name):
    assert engines.step(engines.build(MODEL, extension=SPLIT[name][0]())).finite
    assert all(SPLIT[name][1] in message for message in run_ranks(2, refusal_of, name, layout(tp=2)))


@pytest.mark.slow
def test_every_rank_hears_of_a_mistake_in_another_stage():
    assert all("layers.1.mine mixes rows" in message for message in run_ranks(2, refusal_of, "", layout(pp=2)))


def test_train_takes_one_extension():
    with pytest.raises(ValueError, match=r"takes a megafp8\.Extension"):
        megafp8.train(config(MODEL), on_the_last_stage)
    with pytest.raises(ValueError, match="Keep one of them"):
        megafp8.train(config(MODEL, "--extension tests.extension.zoo:EVERYTHING"), megafp8.Extension())
