"""Under `--fp32-residual-connection` the stream is FP32 wherever it goes, and closer to float64 for it."""

import functools

import pytest
import torch

import megafp8
from megafp8.engine.observer import Observer
from megafp8.model import Gradient, unwind
from tests import engines
from tests.checkpoint.models import save
from tests.engine.test_offload import assert_same_bits, strict_trajectory
from tests.extension import zoo
from tests.planner.plans import planned
from tests.ranks import run_ranks
from tests.reference import Variant, reference_step
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, layout, relative_error, rows, stored_state, train

WIDE = "--fp32-residual-connection"
FP8 = "--bf16 --fp8-format hybrid"
FULL = "--recompute-granularity full"
STREAM_VALUES = 2 * 16 * 32  # Of a microbatch.
# Each branch is about a hundredth of the stream, as in the later layers of a trained model.
DEEP = "--num-layers 24 --embedding-init-method-std 1 --global-batch-size 2 --init-method-std 0.05"


class LastStream(Variant):
    """Keeps what the reference's final norm is given."""

    def between(self, weights, at, x, microbatch, losses):
        self.x = x.detach()
        return x

    def after(self, weights, name, branch):
        if name.endswith("mlp_after"):
            self.x = self.x + branch.detach()
        return branch


def errors(*flags):
    """Against float64: of the last block's output, and of all gradients."""
    run, variant = engines.build(*flags), LastStream()
    weights = {name: tensor.bfloat16().float() for name, tensor in engines.masters(run).items()}
    engines.set_weights(run, weights)
    (microbatch,) = engines.next_batch(run)
    _, expected = reference_step(run.config, weights, [microbatch], variant=variant)
    (stage,) = run.engine.model.stages
    x = stage.forward(None, run.engine.inputs(microbatch, 0.0, training=False), None)
    gradients = engines.gradients(run, engines.step(run, apply=False))
    return relative_error(x, variant.x.flatten(0, 1)), relative_error(gradients, expected)


@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
@pytest.mark.parametrize(("precision", "rounding"), [("--bf16", 2**-9), ("--fp16 --loss-scale 1024", 2**-12)])
def test_it_is_closer_to_float64(model, precision, rounding, corpus):
    """48 roundings of the stream add up to several of one. Without them only the small branches' own are left."""
    narrow, wide = (errors(model, DEEP, corpus, precision, flag) for flag in ("", WIDE))
    print(f"stream {narrow[0]:.1e} -> {wide[0]:.1e}, gradients {narrow[1]:.1e} -> {wide[1]:.1e}")
    assert wide[0] < rounding / 4 and narrow[0] > 4 * rounding
    assert wide[1] < narrow[1] / 2


class NormTypes(Observer):
    def __init__(self):
        self.streams, self.products = set(), set()

    def kernel(self, name, kernel):
        def watched(*arguments):
            if name == "norm_backward":  # The saved input, and the stream's gradient after it.
                self.streams |= {arguments[1].dtype, arguments[6].dtype}
            elif name == "gemm":
                self.products |= {arguments[0].dtype, arguments[1].dtype}
            kernel(*arguments)

        return watched


@pytest.mark.parametrize("flags", ["", f"{FULL} --hidden-dropout 0.1", EVERYTHING, zoo.FLAG])
def test_saved_inputs_and_their_gradients_are_fp32_and_the_products_are_not(flags):
    run, seen = engines.build(GPT, "--mock-data --bf16", WIDE, flags), NormTypes()
    with run.engine.observed_by(seen):
        engines.step(run)
    assert (seen.streams, seen.products) == ({torch.float32}, {torch.bfloat16})


def test_a_stage_gives_fp32_in_both_directions():
    run, tape = engines.build(LLAMA, "--mock-data", FP8, WIDE), []
    (stage,), inputs = run.engine.model.stages, run.engine.inputs(engines.next_batch(run)[0], 1.0, training=True)
    run.engine.optimizer.begin_step(2, iteration=1)
    x = stage.forward(None, inputs, tape)
    grad = unwind(tape, Gradient(stage.loss_gradient(x, inputs))).x
    for each in x, grad:
        assert each.dtype == torch.float32 and (each != each.bfloat16()).float().mean() > 0.5


def sent_bytes(*flags):
    run = engines.build(*flags)
    engines.step(run)
    return run.engine.grid.world.traffic.sent_bytes


def test_offloaded_inputs_have_four_bytes_a_value():
    flags = LLAMA, "--mock-data --bf16 --offload activations --num-layers 4", FULL
    narrow, wide = (sum(sent_bytes(*flags, flag).values()) for flag in ("", WIDE))
    assert wide == 2 * narrow > 0


def test_the_planner_counts_them():
    flags = LLAMA, "--mock-data --bf16 --gpus 1 --gpu h100", FULL
    narrow, wide = (planned(*flags, flag)["activation_bytes"] for flag in ("", WIDE))
    assert wide - narrow == 3 * 2 * STREAM_VALUES  # Two blocks' inputs and the head's.


@pytest.mark.slow
def test_a_pipeline_sends_fp32_and_so_changes_no_bit():
    flags = LLAMA, "--mock-data --bf16 --hidden-dropout 0.1", WIDE
    for sent in run_ranks(2, sent_bytes, *flags, layout(pp=2)):
        assert sent["pp", "send"] == 2 * 4 * STREAM_VALUES  # Two microbatches.
    assert_identical(
        run_ranks(2, engines.trajectory, *flags, layout(pp=2))[0].gradients, engines.trajectory(*flags).gradients
    )


HARD = "--mock-data --hidden-dropout 0.1 --qk-layernorm --apply-layernorm-1p"
RECIPES = {
    "bf16": "--bf16",
    "tensorwise": FP8,
    "delayed": f"{FP8} --fp8-recipe delayed --fp8-weight-cache",
    "blockwise": f"{FP8} --fp8-recipe blockwise --no-fp8-wgrad",
    "extension": f"{FP8} {zoo.FLAG}",
}
one_process = functools.cache(strict_trajectory)


@pytest.mark.parametrize("name", RECIPES)
def test_offload_and_recomputation_change_no_bit(name):
    flags = GPT, HARD, RECIPES[name], WIDE, "--no-fp8-activations"
    for saving in EVERYTHING, FULL, "--recompute-granularity selective --recompute-modules mlp core_attn":
        assert_same_bits(strict_trajectory(*flags, saving), one_process(*flags))


def first_gradients(*runs):
    return [engines.trajectory(*flags, steps=0).gradients for flags in runs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(2, f"{layout(tp=2, sp=True)} --tp-comm-overlap"), (4, f"{layout(tp=2, sp=True, cp=2)} --use-megatron-fsdp")],
)
def test_a_layout_is_as_close_to_fp32_as_one_process_without_it(ranks, flags):
    runs = [(GPT, HARD, recipe) for recipe in RECIPES.values()]
    found = run_ranks(ranks, first_gradients, *((*run, WIDE, flags) for run in runs))[0]
    for name, ours, plain in zip(RECIPES, found, first_gradients(*runs), strict=True):
        (exact,) = first_gradients((GPT, HARD, zoo.FLAG if name == "extension" else ""))
        assert relative_error(ours, exact) < 1.25 * relative_error(plain, exact), name


def test_a_restart_keeps_it_unless_told_not_to(corpus, tmp_path):
    flags = LLAMA, corpus, FP8
    train(*flags, WIDE, "--save-interval 2 --save", tmp_path / "whole")
    resumed = "--ckpt-step 2 --load", tmp_path / "whole"
    train(*flags, *resumed, "--save", tmp_path / "kept")
    train(*flags, *resumed, "--no-fp32-residual-connection --save", tmp_path / "dropped")
    assert_identical(stored_state(tmp_path / "kept"), stored_state(tmp_path / "whole"))
    assert relative_error(stored_state(tmp_path / "dropped"), stored_state(tmp_path / "whole")) > 0


def test_it_trains_with_frozen_tensors_a_z_loss_and_statistics(corpus, tmp_path):
    flags = GPT, corpus, "--bf16 --freeze norm embedding --z-loss-coeff 1e-2 --layer-stats-interval 2"
    for name, flag in ("narrow", ""), ("wide", WIDE):
        train(*flags, flag, "--metrics-file", tmp_path / name)
    narrow, wide = ([row["lm_loss"] for row in rows(tmp_path / name)] for name in ("narrow", "wide"))
    assert narrow != wide == pytest.approx(narrow, rel=2**-8)


def test_inference_has_the_logits_of_training(corpus, tmp_path):
    run = engines.build(GPT, corpus, "--bf16", WIDE)
    engines.set_weights(run, {name: each.bfloat16().float() for name, each in engines.random_weights(run).items()})
    save(run, tmp_path)
    microbatch = engines.next_batch(run)[0]
    logits = megafp8.load_model(tmp_path, torch.bfloat16)(torch.tensor(microbatch.tokens))
    assert logits.dtype == torch.bfloat16 and torch.equal(logits, engines.logits(run, microbatch))
