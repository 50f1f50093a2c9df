"""What FP8 storage and recomputation save, and that they change no more than they must."""

import gc

import pytest
import torch

from megafp8.engine.memory import cache_bytes
from megafp8.training.logs.summary import summary
from tests import engines
from tests.ranks import run_ranks
from tests.runs import GPT, LLAMA, assert_identical, layout, relative_error, rows, stored_state, train
from tests.strict import strict_transfers

SELECTIVE = "--recompute-granularity selective"
RECOMPUTATIONS = [
    SELECTIVE,
    f"{SELECTIVE} --recompute-modules core_attn mlp",
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2",
    "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
]
RECIPES = ["", *(f"--fp8-format hybrid --fp8-recipe {name}" for name in ("tensorwise", "delayed", "blockwise"))]
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"


def saved_by_a_layer(*flags):
    """Bytes for each token and hidden channel that a layer of Llama-2-7B's proportions keeps for its backward pass."""
    sizes = "--hidden-size 512 --num-query-groups 4 --ffn-hidden-size 1376 --seq-length 128 --micro-batch-size 1"
    saved = []
    for layers in (1, 2):
        run, tape = engines.build(LLAMA, "--mock-data --bf16", sizes, *flags, "--num-layers", layers), []
        inputs = run.engine.inputs(engines.next_batch(run)[0], 1.0, training=True)
        before = engines.live_bytes()
        run.engine.model.stages[0].forward(None, inputs, tape)
        saved.append(engines.live_bytes() - before)
    return (saved[1] - saved[0]) / (128 * 512)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected", "goal"),
    [
        (DROPOUT, 22.75, 23.5),  # Two norm inputs, Q, K, V and the context, and gate and up: 2 * (6 + 2 * 2.6875).
        ("--fp8-format hybrid --no-fp8-activations", 22.75, 23.5),
        ("--fp8-activations", 15.61, 16.5),  # Norm inputs, gate and up take 1 + 4/128 bytes.
        ("--fp8-format hybrid", 15.61, 16.5),
        ("--fp8-format hybrid --fp8-recipe blockwise", 15.61, 16.5),
        (f"--fp8-format hybrid {SELECTIVE}", 8.58, 11),
        (f"{SELECTIVE} --recompute-modules core_attn mlp", 4, 11),
        ("--recompute-granularity full", 2, 11),
    ],
)
def test_bytes_saved_for_backward(flags, expected, goal):
    saved = saved_by_a_layer(flags)
    assert saved == pytest.approx(expected, abs=0.01) and saved <= goal


def history_after_steps(run):
    for _ in range(3):
        engines.step(run)
    history = run.engine.model.fp8.history
    return engines.masters(run) | ({"history": history.past} if history else {})


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", [f"{GPT} --qk-layernorm", f"{LLAMA} --ffn-hidden-size 384"], ids=["gpt", "llama"])
def test_recomputation_and_the_weight_cache_change_no_bit(model, recipe, corpus):
    flags = model, corpus, "--bf16 --num-layers 3 --no-fp8-activations", recipe, DROPOUT
    plain = history_after_steps(engines.build(*flags))
    for option in (*RECOMPUTATIONS, "--fp8-weight-cache", "--fp8-weight-cache --fp8-weight-cache-layers 2"):
        assert_identical(history_after_steps(engines.build(*flags, option)), plain)


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_evaluation_and_statistics_change_no_bit(recipe, corpus, tmp_path):
    flags = LLAMA, corpus, "--bf16 --fp8-weight-cache", recipe, DROPOUT
    train(*flags, "--save", tmp_path / "plain")
    train(*flags, "--eval-iters 2 --eval-interval 1 --fp8-stats-interval 2 --save", tmp_path / "watched")
    assert_identical(stored_state(tmp_path / "watched"), stored_state(tmp_path / "plain"))


def pipelined_weights(*flags):
    with strict_transfers():
        options = "", f"--fp8-weight-cache {RECOMPUTATIONS[2]}"
        return [engines.trajectory(*flags, recipe, option).weights for recipe in RECIPES[1:] for option in options]


@pytest.mark.slow
def test_pipelining_recomputation_accumulation_and_the_cache_together_change_no_bit(corpus):
    flags = LLAMA, corpus, "--bf16 --num-layers 4 --global-batch-size 8 --no-fp8-activations", DROPOUT
    weights = run_ranks(2, pipelined_weights, *flags, layout(pp=2))[0]
    for plain, combined in zip(weights[::2], weights[1::2], strict=True):
        assert_identical(combined, plain)


def test_fp8_activations_leave_the_forward_pass_alone_and_the_gradient_close(corpus):
    """0.03 is the bound on the gradient's error with activations saved in FP8."""
    flags = LLAMA, corpus, "--bf16 --hidden-size 128 --init-method-std 0.02"
    exact = engines.trajectory(*flags, steps=1)
    for option in ("", *RECOMPUTATIONS[::3]):
        saving = engines.trajectory(*flags, "--fp8-activations", option, steps=1)
        assert saving.losses == exact.losses
        assert 0 < relative_error(saving.gradients, exact.gradients) < 0.03


@pytest.mark.parametrize(
    ("cache", "casts"),
    [("", [16, 16]), ("--fp8-weight-cache", [1, 1]), ("--fp8-weight-cache --fp8-weight-cache-layers 1", [1, 16])],
)
@pytest.mark.parametrize(("recipe", "operation"), [("tensorwise", "quantize"), ("blockwise", "quantize_blocks")])
def test_the_cache_casts_a_weight_once_a_step_and_holds_one_byte_of_it(cache, casts, recipe, operation, corpus):
    """A step has eight microbatches, each with two products that need the weight."""
    run = engines.build(
        LLAMA, corpus, f"--bf16 --fp8-format hybrid --fp8-recipe {recipe} --global-batch-size 16", cache
    )
    kernels, sources = run.engine.runtime.kernels, []
    weights = [parameter for parameter in run.engine.model.parameters if parameter.in_fp8_gemm]
    real = getattr(kernels, operation)
    setattr(kernels, operation, lambda x, *rest: (sources.append(x), real(x, *rest)))
    engines.step(run)
    engines.step(run, apply=False)
    by_layer = [sum(x is weight.data for x in sources) / 2 for weight in weights]
    assert by_layer == [count for count in casts for _ in range(4)]
    assert cache_bytes(run.engine) == casts.count(1) * sum(weight.numel for weight in weights[:4])
    assert "gain no speed from FP8" in summary(run) and ("cached in" in summary(run)) == bool(cache)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_statistics_cover_every_layer_and_tensor_whatever_the_layout(recipe, corpus, tmp_path):
    flags = LLAMA, corpus, "--bf16 --lr 0 --min-lr 0 --fp8-stats-interval 2", recipe, "--metrics-file"
    train(*flags, tmp_path / "one")
    train(*flags, tmp_path / "four", layout(tp=2, sp=True, pp=2), ranks=4)
    one, four = (
        {(r["iteration"], r["layer"], r["tensor"]): r for r in rows(tmp_path / n, "fp8")} for n in ("one", "four")
    )
    assert one.keys() == four.keys() and len(one) == 2 * (2 * 4) * 3
    for key, row in one.items():
        assert row["amax"] > 0 and 0 <= row["underflow"] < 0.01 and 0 <= row["saturated"] < 0.05
        assert four[key]["amax"] == pytest.approx(row["amax"], rel=0 if key[2] == "weight" else 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_frees_every_tensor_without_the_garbage_collector(recipe, corpus):
    run = engines.build(LLAMA, corpus, "--bf16 --qk-layernorm", recipe, SELECTIVE, DROPOUT)
    engines.step(run)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        engines.step(run)
        gc.collect()
        assert not any(type(each) is torch.Tensor for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
