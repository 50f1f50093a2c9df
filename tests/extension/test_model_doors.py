"""A user's modules and losses: against equations in float64, under every layout, and with the other features."""

import functools
import json

import pytest
import torch
import torch.utils.checkpoint

import megafp8
import megafp8.cli
from megafp8.model import block
from tests import engines
from tests.extension import zoo
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close, reference_logits, reference_step
from tests.runs import GPT, LLAMA, assert_identical, config, layout, relative_error, rows, stored_state, train, words

DOCUMENTS = "--reset-attention-mask --eod-mask-loss"
FP8 = "--bf16 --fp8-format hybrid"
FULL, SELECTIVE = "--recompute-granularity full", "--recompute-granularity selective --recompute-modules core_attn mlp"


def errors_against_float64(*flags):
    run = engines.build(zoo.FLAG, *flags)
    engines.set_weights(run, weights := engines.random_weights(run))
    losses, expected = reference_step(run.config, weights, engines.next_batch(run), variant=zoo.Equations())
    outcome = engines.step(run, apply=False)
    found = engines.gradients(run, outcome)
    assert set(expected) - set(found) == {"layers.0.gate.fixed", "layers.1.gate.fixed"}
    return outcome, losses, found, {name: expected[name] for name in found}


@pytest.mark.parametrize(
    "flags",
    [GPT, f"{LLAMA} {DOCUMENTS} --qk-layernorm --window-size 5,0", f"{GPT} {DOCUMENTS} --calculate-per-token-loss"],
    ids=["gpt", "llama with masks", "per token"],
)
@pytest.mark.parametrize("recomputation", ["", FULL, SELECTIVE], ids=["", "full", "selective"])
def test_every_loss_and_gradient_matches_float64(flags, recomputation, corpus):
    outcome, losses, found, expected = errors_against_float64(flags, corpus, recomputation)
    assert outcome.losses == pytest.approx(losses, rel=1e-5)
    assert_tensors_close(found, expected)
    assert outcome.grad_norm == pytest.approx(
        float(torch.cat([g.flatten() for g in expected.values()]).norm()), rel=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        ("--bf16", 0.03),
        ("--fp16 --loss-scale 256", 0.004),
        (f"{FP8} --fp8-recipe tensorwise", 0.25),
        (f"{FP8} --fp8-recipe delayed", 0.25),
        (f"{FP8} --fp8-recipe blockwise", 0.2),
    ],
)
def test_in_fewer_bits_the_gradient_is_as_close_as_the_standard_models(precision, tolerance, corpus):
    """Its error may be twice that of the model without the extension, which is under `tolerance`."""
    flags = LLAMA, corpus, precision
    run = engines.build(*flags)
    engines.set_weights(run, weights := engines.random_weights(run))
    exact = reference_step(run.config, weights, engines.next_batch(run))[1]
    standard = relative_error(engines.gradients(run, engines.step(run, apply=False)), exact)
    _, _, found, expected = errors_against_float64(*flags)
    assert relative_error(found, expected) < 2 * standard < 2 * tolerance


def numbers(*flags):
    run = engines.build(*flags)
    outcome = engines.step(run, apply=False)
    evaluated = run.engine.evaluate(run.streams.train.microbatches(0, 8, run.engine.grid.dp.rank))
    return outcome.losses, outcome.grad_norm, evaluated.losses, engines.gradients(run, outcome), engines.masters(run)


@functools.cache
def one_process(*flags):
    return numbers(*flags)


LAYOUTS = {
    "tp": (2, layout(tp=2)),
    "tp sp": (4, layout(tp=4, sp=True)),
    "cp": (4, layout(cp=4)),
    "pp": (2, layout(pp=2, virtual=2)),
    "sharded": (4, layout(sharded=True)),
    "tp sp cp": (4, f"{layout(tp=2, sp=True, cp=2, sharded=True)} --tp-comm-overlap {SELECTIVE}"),
    "tp pp": (4, f"{layout(tp=2, sp=True, pp=2)} {FULL}"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
def test_a_layout_gives_the_numbers_of_one_process(model, name, corpus):
    flags = model, corpus, zoo.FLAG, DOCUMENTS, "--num-layers 4 --global-batch-size 8"
    ranks, split = LAYOUTS[name]
    losses, norm, evaluated, gradients, weights = one_process(*flags)
    for ours in run_ranks(ranks, numbers, *flags, split):
        assert ours[:3] == (pytest.approx(losses, rel=1e-5), pytest.approx(norm, rel=1e-5), pytest.approx(evaluated))
        assert_tensors_close(ours[3], gradients)
        assert_identical(ours[4], weights)


def with_wide_mlps(*flags):
    block.HIDING_WIDTH = 1
    return numbers(*flags)


@pytest.mark.slow
def test_a_wide_mlp_lends_its_weight_gradient_only_to_one_of_our_own_layers(corpus):
    flags = GPT, corpus, zoo.FLAG
    ours = run_ranks(2, with_wide_mlps, *flags, layout(tp=2, sp=True), "--tp-comm-overlap")[0]
    assert_tensors_close(ours[3], one_process(*flags)[3])


def test_random_draws_are_the_same_in_both_passes_and_under_recomputation(corpus):
    """The gradient must be that of the loss which was logged, so a small step along it shows."""
    flags = GPT, corpus, zoo.RANDOM, "--calculate-per-token-loss"
    run = engines.build(*flags)
    weights, outcome = engines.masters(run), engines.step(run, apply=False)
    gradients, totals = engines.gradients(run, outcome), []
    for length in 1e-2, -1e-2:
        moved = {name: weights[name] + length * grad / outcome.grad_norm for name, grad in gradients.items()}
        engines.set_weights(run, weights | moved)
        totals.append(sum(engines.step(run, apply=False).losses.values()))
    assert (totals[0] - totals[1]) / 2e-2 == pytest.approx(outcome.grad_norm, rel=2e-3)
    for recomputation in FULL, SELECTIVE:
        assert_identical(numbers(*flags, recomputation)[3], gradients)
    plain = numbers(*flags, zoo.FLAG)
    assert plain[0] != outcome.losses and plain[2] == numbers(*flags)[2]  # Evaluation has no dropout.


def test_initial_weights_follow_the_seed_and_the_name_and_leave_torchs_generator_alone():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    first, again, other = (
        numbers(GPT, "--mock-data --global-batch-size 8", zoo.RANDOM, "--seed", s)[4] for s in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), before)
    assert_identical(first, again)
    assert not torch.equal(first["layers.0.gate.up.weight"], other["layers.0.gate.up.weight"])
    assert not torch.equal(first["layers.0.gate.up.weight"], first["layers.1.gate.up.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, f"{FP8} --fp8-amax-history-len 2 --use-precision-aware-optimizer --exp-avg-dtype fp8 --async-save"),
        (4, f"{FP8} --fp8-recipe blockwise --grad-reduce-in-bf16 {layout(tp=2, sharded=True)}"),
    ],
    ids=["delayed", "tp sharded"],
)
def test_a_resumed_run_is_the_unbroken_one(ranks, flags, corpus, tmp_path):
    flags = LLAMA, corpus, zoo.RANDOM, flags, "--check-weight-hash-across-dp-replicas-interval 1"
    train(*flags, "--save", tmp_path / "whole", ranks=ranks)
    for stop in "--exit-interval 2", "":
        train(*flags, "--save", tmp_path / "cut", "--load", tmp_path / "cut", stop, ranks=ranks)
    state = stored_state(tmp_path / "whole")
    assert_identical(stored_state(tmp_path / "cut"), state)
    assert torch.equal(state["layers.1.gate.fixed"], engines.masters(engines.build(*flags[:3]))["layers.1.gate.fixed"])
    assert {name.partition("/")[0] for name in state if name.endswith("/layers.1.conv.weight")} == {
        "square_avg",
        "momentum_buffer",
    }


@pytest.mark.slow
def test_a_run_resumes_at_another_layout(corpus, tmp_path):
    flags = LLAMA, corpus, zoo.FLAG, "--adam-eps 1e-4"
    train(*flags, "--save", tmp_path / "whole")
    cut = "--save", tmp_path / "cut", "--load", tmp_path / "cut"
    train(*flags, *cut, "--exit-interval 2", layout(tp=2, sp=True, sharded=True), ranks=4)
    train(*flags, *cut, layout(cp=2, pp=2, sharded=True), ranks=4)
    assert_tensors_close(stored_state(tmp_path / "cut"), stored_state(tmp_path / "whole"), 1e-4)


def test_added_losses_are_logged_under_their_names(corpus, tmp_path, capsys):
    flags = GPT, corpus, "--eval-iters 1 --log-interval 1 --metrics-file", tmp_path / "metrics"
    result = megafp8.train(config(*flags), zoo.EVERYTHING)
    names, log = {"lm_loss", "gate_loss", "conv_loss", "z_loss", "focal"}, capsys.readouterr().out
    first = engines.step(engines.build(*flags, zoo.FLAG)).losses
    assert {name: rows(tmp_path / "metrics")[0][name] for name in names} == first
    assert all(names <= set(row) for row in result.metrics if row["kind"] in ("train", "valid", "test"))
    assert f"lm loss: {first['lm_loss']:.6E} | gate_loss: {first['gate_loss']:.6E}" in log and "z_loss value: " in log


@pytest.mark.slow
def test_a_checkpoint_runs_as_a_module_and_generates(corpus, tmp_path, capsys):
    result = megafp8.train(settings := config(LLAMA, corpus, "--seed 7 --save", tmp_path), zoo.EVERYTHING)
    run = engines.build(LLAMA, corpus)
    batch, weights = (
        engines.next_batch(run)[0],
        {k: v.double() for k, v in stored_state(tmp_path, moments=False).items()},
    )
    losses = dict.fromkeys(("gate_loss", "conv_loss"), 0)
    expected = reference_logits(settings.model, weights, batch, variant=zoo.Equations(), losses=losses)
    model = megafp8.load_model(result.checkpoint, extension=zoo.EVERYTHING)
    assert relative_error(model(torch.tensor(batch.tokens)), expected) < 1e-5
    capsys.readouterr()
    megafp8.cli.main([*words("generate", tmp_path, zoo.FLAG, "--temperature 0 --max-new-tokens 1 --prompt"), "5 6 7"])
    assert capsys.readouterr().out.split() == [
        "5",
        "6",
        "7",
        str(int(model(torch.tensor([[5, 6, 7]]))[0, -1].argmax())),
    ]


def planned(capsys, *flags):
    capsys.readouterr()
    megafp8.cli.main(words("plan --json", *flags))
    return json.loads(capsys.readouterr().out)


def wide_gate(site):
    wide = site.per_token("wide", lambda: torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))))
    return [site.attention(), site.mlp(), *([wide] if site.layer == site.num_layers - 1 else [])]


WIDE_LAST = megafp8.Extension(block=wide_gate)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", f"{FP8} {FULL}", f"--bf16 {SELECTIVE} --global-batch-size 10"])
def test_the_plan_has_the_runs_memory(flags, corpus, capsys):
    """PyTorch's attention takes another path on `meta`, so the extension's own attention is left out."""
    flags = LLAMA, corpus, flags, "--extension tests.extension.test_model_doors:PLANNED"
    (real,) = [row for row in megafp8.train(config(*flags)).metrics if row["kind"] == "memory"]
    plan = planned(capsys, *flags)
    for part in "parameter_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes":
        assert plan[part] == real[part]
    assert plan["peak_bytes"] == pytest.approx(real["peak_bytes"], rel=0.01)
    assert plan["peak_bytes"] > planned(capsys, *flags[:3])["peak_bytes"]


PLANNED = zoo.WITH_DROPOUT.replace(block=lambda site: [site.attention(), *zoo.block(site, 0.3)[1:]])


@pytest.mark.slow
def test_the_estimate_counts_a_modules_products_in_the_blocks_that_have_it(capsys):
    flags = GPT, "--device cuda --bf16 --hidden-size 2048 --ffn-hidden-size 8192 --seq-length 4096 --num-layers 3"
    with_it = planned(capsys, *flags, "--extension tests.extension.test_model_doors:WIDE_LAST")
    added = with_it["estimated_step_seconds"] - planned(capsys, *flags)["estimated_step_seconds"]
    # Two forward passes and two backward products, at the share of an H100's rate that the planner assumes.
    products = 4 * 2 * (4 * 4096) * (4 * 2048**2) / (0.72 * 989e12)
    assert products < added < 1.6 * products


@pytest.mark.slow
def test_the_search_works_with_an_extension(capsys):
    found = planned(capsys, LLAMA, zoo.FLAG, "--device cuda --gpus 2 --search --keep-precision")["layouts"]
    assert len(found) > 1 and all(zoo.FLAG in each["flags"] for each in found)


def reordered(site):
    return [site.mlp(name="first"), site.attention(), site.mlp()] if site.layer else [site.mlp()]


def test_layers_may_be_left_out_repeated_and_reordered_under_delayed_scaling(corpus):
    run = engines.build(GPT, corpus, FP8, "--fp8-recipe delayed", extension=megafp8.Extension(block=reordered))
    outcome = engines.step(run)
    assert outcome.primed and len(run.engine.model.fp8.history.sites) == 2 * 8
    gradients = engines.gradients(run, outcome)
    assert "layers.0.q.weight" not in gradients and gradients["layers.1.first.down.weight"].any()


def test_a_block_of_the_standard_layers_changes_no_bit(corpus):
    standard = megafp8.Extension(block=lambda site: [site.attention(), site.mlp()])
    runs = [engines.build(GPT, corpus, "--hidden-dropout 0.1", extension=each) for each in (None, standard)]
    assert_identical(*(engines.gradients(run, engines.step(run)) for run in runs))


def test_a_module_may_return_its_input_or_ignore_it(corpus):
    """Our kernels overwrite a branch, which here would be the stream itself, and a view of a weight."""

    class Constant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.unused = torch.nn.Parameter(torch.zeros(32)), torch.nn.Parameter(torch.ones(3))

        def forward(self, x):
            return self.value.expand_as(x)

    def aliasing(site):
        own = site.per_token("twice", torch.nn.Identity), site.per_sequence("constant", Constant)
        return [site.attention(after=torch.nn.Identity), *own, site.mlp(core=torch.nn.Identity)]

    class Equations(zoo.Variant):
        def between(self, weights, at, x, microbatch, losses):
            return 2 * x + weights[at + "constant.value"]

        def activate(self, weights, at, standard, inner):
            return inner

    run = engines.build(GPT, corpus, extension=megafp8.Extension(block=aliasing))
    engines.set_weights(run, weights := engines.random_weights(run))
    expected = reference_step(run.config, weights, engines.next_batch(run), variant=Equations())[1]
    found = engines.gradients(run, engines.step(run, apply=False))
    assert not any(
        found.pop(name).any() for name in list(expected) if expected[name] is None and expected.pop(name) is None
    )
    assert_tensors_close(found, expected)
    assert_identical(engines.masters(run), weights)


class ReadsItsWeightAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, module):
        ctx.module = module
        ctx.save_for_backward(x)
        return (x * weight).tanh()

    @staticmethod
    def backward(ctx, grad):
        (x,), weight = ctx.saved_tensors, ctx.module.weight
        inner = grad * (1 - (x * weight).tanh().square())
        return inner * weight, (inner * x).sum(0), None


class Idiom(torch.nn.Module):
    """The same function, written in the ways that layers are."""

    def __init__(self, idiom):
        super().__init__()
        self.idiom, self.weight = idiom, torch.nn.Parameter(torch.ones(32))

    def plain(self, x):
        return (x * self.weight).tanh()

    def forward(self, x):
        if self.idiom == "function":
            return ReadsItsWeightAgain.apply(x, self.weight, self)
        if self.idiom == "checkpoint":
            return torch.utils.checkpoint.checkpoint(self.plain, x, use_reentrant=False)
        if self.idiom == "compile":
            return torch.compile(lambda x, weight: (x * weight).tanh(), backend="aot_eager")(x, self.weight)
        with torch.autocast(x.device.type, enabled=False):
            assert torch.are_deterministic_algorithms_enabled() or x.is_meta
            return self.plain(x)


@pytest.mark.parametrize("idiom", ["function", "checkpoint", "compile", "autocast"])
def test_pytorchs_idioms_see_the_current_weights(idiom, corpus):
    class Equations(zoo.Variant):
        def between(self, weights, at, x, microbatch, losses):
            return x + (x * weights[at + "mine.weight"]).tanh()

    def block(site):
        return [site.attention(), site.per_token("mine", lambda: Idiom(idiom)), site.mlp()]

    run = engines.build(GPT, corpus, "--deterministic-mode", extension=megafp8.Extension(block=block))
    engines.set_weights(run, weights := engines.random_weights(run))
    expected = reference_step(run.config, weights, engines.next_batch(run), variant=Equations())[1]
    assert_tensors_close(engines.gradients(run, engines.step(run, apply=False)), expected)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_loss_may_have_the_name_of_one_of_the_ranks_votes(corpus):
    """Both are summed in the step's one reduction."""
    extension = megafp8.Extension(losses={"stop": lambda logits: logits.logsumexp - logits.target})
    run = engines.build(LLAMA, corpus, extension=extension)
    outcome = run.engine.compute_gradients(engines.next_batch(run), 1, votes=lambda: {"stop": False})
    assert outcome.losses["stop"] == pytest.approx(outcome.loss) and outcome.votes == {"stop": False}
