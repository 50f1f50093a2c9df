"""The layer of experts on a GPU, held to the same runs on the CPU's definitions."""

import functools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import megafp8
from tests.model.experts.mixtures import experts
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, assert_identical, layout, relative_error, run_command, torchrun_command, train
from tests.test_on_gpu import CARD, CPU, MODELS, PRECISIONS, gradients, new_step, train_each, waits_in

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 128 --moe-aux-loss-coeff 0.01"
MODEL = f"""{MODELS["llama"]} {EXPERTS} --moe-shared-expert-intermediate-size 256 --moe-shared-expert-gate
    --train-iters 1 --clip-grad 0"""
EVERY = "--moe-router-topk 4 --moe-aux-loss-coeff 0"  # So that no rounding can change a choice.
E4M3 = "--bf16 --fp8-format e4m3"  # It and BF16 multiply all experts in one launch.
RECIPES = PRECISIONS | {"e4m3": E4M3}


@pytest.fixture(scope="module")
def start(corpus, tmp_path_factory):
    """The flags of a run from fixed weights, in which each token takes every expert."""
    folder = tmp_path_factory.mktemp("start")
    train(MODEL, EVERY, corpus, CPU, "--save", folder)
    return f"{MODEL} {EVERY} {corpus} --pretrained-checkpoint {folder}"


@pytest.fixture(scope="module")
def on_cpu(start, tmp_path_factory):
    @functools.cache
    def gradients_in(precision):
        folder = tmp_path_factory.mktemp("cpu")
        train(start, RECIPES[precision], CPU, "--save", folder)
        return gradients(folder)

    return gradients_in


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("other cards may loop over the experts")


def assert_as_exact_as_the_cpu(folder, on_cpu, precision):
    """Of the layer's own tensors. Fused attention, and one launch for all experts, each add a rounding."""
    exact = {name: x for name, x in on_cpu("fp32").items() if any(s in name for s in ("experts", "shared", "router"))}
    assert relative_error(gradients(folder), exact) < 2 * relative_error(on_cpu(precision), exact)


@pytest.mark.parametrize("precision", ["bf16", "e4m3", "delayed", "blockwise"])
def test_gradients_are_as_exact_as_the_cpu_s(precision, start, on_cpu, tmp_path):
    train(start, RECIPES[precision], CARD, "--save", tmp_path)
    assert_as_exact_as_the_cpu(tmp_path, on_cpu, precision)


@pytest.fixture
def without_tf32():
    """NVIDIA's containers turn it on."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, False
    yield
    matmul.allow_tf32 = before


def test_in_fp32_it_makes_the_cpu_s_choices(corpus, tmp_path, without_tf32):
    """With a capacity, so that the runs are uneven and some pairs have no row."""
    flags = MODEL, corpus, "--moe-expert-capacity-factor 1"
    train(*flags, CPU, "--save", tmp_path / "start")
    for name, device in ("cpu", CPU), ("card", CARD):
        train(*flags, device, "--pretrained-checkpoint", tmp_path / "start", "--save", tmp_path / name)
    assert relative_error(gradients(tmp_path / "card"), gradients(tmp_path / "cpu")) < 1e-4
    tokens, model = torch.arange(2 * 33).view(2, 33), megafp8.load_model(tmp_path / "start")
    expected = model(tokens)
    assert relative_error(model.to(DEVICE)(tokens.to(DEVICE)).cpu(), expected) < 1e-4


def test_recomputing_and_offloading_change_no_bit(corpus, tmp_path):
    flags = MODEL, corpus, E4M3, CARD, "--deterministic-mode --no-fp8-activations"
    for name, saving in ("plain", ""), ("recomputed", "--moe-layer-recompute"), ("offloaded", EVERYTHING):
        train(*flags, saving, "--save", tmp_path / name)
        assert_identical(gradients(tmp_path / name), gradients(tmp_path / "plain"))


@pytest.mark.parametrize("precision", ["--bf16", E4M3])
def test_a_step_with_one_rank_waits_for_the_device_once(precision, hopper):
    step = new_step("bf16", EXPERTS, precision)
    step()
    assert len(waits := waits_in(step)) == 1, waits


def launches(count):
    step = new_step("bf16", EXPERTS, E4M3, f"--num-experts {count}")
    step()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        step()
    return sum(event.device_type.name == DEVICE.upper() for event in profiler.events())


def test_launches_do_not_grow_with_the_experts(hopper):
    """A library may split a product of another shape in two. One launch for each expert would add 224."""
    few, many = launches(8), launches(64)
    if not few:
        pytest.skip("the profiler cannot see this card's kernels")
    assert many < few + 56


def test_two_ranks_on_one_card_exchange_tokens_over_gloo(start, on_cpu, tmp_path):
    layouts = {"EP": experts(ep=2), "ETP": f"{experts(etp=2)} {layout(tp=2, sp=True)}"}
    common = start, E4M3, CARD, "--distributed-backend gloo"
    run_ranks(2, train_each, [(*common, flags, "--save", tmp_path / name) for name, flags in layouts.items()])
    for name in layouts:
        assert_as_exact_as_the_cpu(tmp_path / name, on_cpu, "e4m3")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
def test_two_ranks_on_two_cards_exchange_tokens_over_nccl(start, on_cpu, tmp_path):
    flags = start, E4M3, CARD, experts(ep=2), "--distributed-timeout-minutes 1 --save", tmp_path
    done = run_command(torchrun_command(2, *flags))
    assert done.returncode == 0, done.stderr
    assert_as_exact_as_the_cpu(tmp_path, on_cpu, "e4m3")
