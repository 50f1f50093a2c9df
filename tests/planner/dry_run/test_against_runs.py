"""A plan's bytes are those of a real run, of the operating system, and of a dry run that takes no shortcut."""

import ctypes
import platform
import random
from pathlib import Path

import pytest

from megafp8.engine.memory import measured
from megafp8.errors import UserError
from megafp8.hardware import GPUS
from megafp8.optim import Rates
from megafp8.planner.dry_run.step import blank_microbatch, dry_engine, dry_run, microbatch_count
from tests.planner.plans import NARROW, planned, settled
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, GPT, LLAMA, layout, rows, train

pytestmark = pytest.mark.slow

M_MMAP_THRESHOLD = -3
FP8 = "--bf16 --fp8-format hybrid"
FULL = "--recompute-granularity full"
SELECTIVE = "--recompute-granularity selective --recompute-modules mlp core_attn"
# Activations and state are of a size here, so that an error in either shows in the peak. The MLP is wide because
# gloo's thread may hold a message for a moment after its transfer, and that should stay well under 1%.
SIZES = "--num-layers 4 --ffn-hidden-size 512 --seq-length 64 --global-batch-size 16 --train-iters 1"
MESSAGE_BYTES = 2 * 64 * 32 * 2
LARGE = "--hidden-size 512 --ffn-hidden-size 1408 --num-layers 24"
RESIDENT = "parameter_bytes", "gradient_bytes", "optimizer_bytes", "host_bytes"
RUNS = {
    "fp32": (1, GPT, "--hidden-dropout 0.1 --attention-dropout 0.1"),
    "fp16": (1, GPT, "--fp16 --loss-scale 128"),
    "fp8-storage": (1, LLAMA, f"{FP8} {NARROW}"),
    "fp8-cache": (1, LLAMA, f"{FP8} --fp8-weight-cache --fp8-recipe delayed"),
    "blockwise-full": (1, LLAMA, f"{FP8} --fp8-recipe blockwise {FULL}"),
    "documents": (1, LLAMA, f"--bf16 --reset-attention-mask --reset-position-ids --qk-layernorm {SELECTIVE}"),
    "tp2": (2, GPT, f"--bf16 {layout(tp=2)}"),
    "tp2-sp-fp8": (2, LLAMA, f"{FP8} {layout(tp=2, sp=True)} {SELECTIVE}"),
    "tp2-overlap": (2, LLAMA, f"{FP8} {layout(tp=2, sp=True)} --tp-comm-overlap --fp8-weight-cache"),
    "cp2": (2, LLAMA, f"--bf16 {layout(cp=2, sharded=True)}"),
    "pp2-tied": (2, GPT, f"--bf16 {layout(pp=2)}"),
    "pp2-interleaved": (2, LLAMA, f"{FP8} {layout(pp=2, virtual=2)}"),
    "dp2": (2, GPT, f"--bf16 --fp8-activations {FULL} --recompute-method block"),
    "dp2-narrow": (2, LLAMA, f"{FP8} {NARROW} {layout(sharded=True)}"),
    "dp4-fp8-gather": (4, LLAMA, f"{FP8} --fp8-param-gather {layout(sharded=True)}"),
    "tp2-pp2": (4, GPT, f"{FP8} {NARROW} {layout(tp=2, pp=2, sp=True)} {FULL} --ffn-hidden-size 2048"),
    "pp2-dp2-uneven": (4, LLAMA, f"--bf16 {layout(pp=2, sharded=True)} --decoder-first-pipeline-num-layers 1"),
    "offloaded": (1, LLAMA, f"{FP8} {NARROW} {EVERYTHING}"),
    "pp2-offloaded": (2, GPT, f"--bf16 {layout(pp=2, virtual=2)} {EVERYTHING} --ffn-hidden-size 2048"),
    "pp2-fp32-stream": (
        2,
        LLAMA,
        f"--bf16 --fp32-residual-connection {layout(pp=2)} --no-rope-freq 2 --window-size 7,0",
    ),
    "dp2-fsdp": (2, LLAMA, f"{FP8} {NARROW} --use-megatron-fsdp"),
    # With so few tokens the peak is that of Muon's buffers.
    "muon": (1, LLAMA, "--bf16 --optimizer muon --seq-length 4"),
    "muon-tp2-dp2": (4, LLAMA, f"--bf16 --optimizer dist_muon --seq-length 4 {layout(tp=2)} --offload optimizer"),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_plan_matches_a_real_run(name, corpus, tmp_path):
    ranks, model, flags = RUNS[name]
    train(model, SIZES, flags, corpus, "--metrics-file", tmp_path / "metrics", ranks=ranks)
    (real,) = rows(tmp_path / "metrics", "memory")
    plan = planned(model, SIZES, flags, corpus, "--gpus", ranks)
    print(f"{name}: planned {plan['peak_bytes']:,}, real {real['peak_bytes']:,}")
    assert plan["peak_bytes"] == pytest.approx(real["peak_bytes"], rel=0.01)
    assert [plan[field] for field in RESIDENT] == [real[field] for field in RESIDENT]
    late = 2 * MESSAGE_BYTES if ranks > 1 else 0  # A collective's input and output.
    assert plan["activation_bytes"] == pytest.approx(real["activation_bytes"], rel=0.001, abs=late)


def resident_peak(trimmed, *flags):
    """Of this process, over a run's first two steps. The second holds whatever the first left behind."""
    if trimmed:  # glibc then gives every freed tensor back, instead of leaving holes among the saved activations.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    train(*flags)
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(line.split()[1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads /proc and tunes glibc")
@pytest.mark.parametrize(
    ("sizes", "depths", "trimmed"),
    [
        ("--bf16 --hidden-size 512 --ffn-hidden-size 1408 --micro-batch-size 1 --global-batch-size 1", (1, 6), False),
        (f"{FP8} {NARROW} --hidden-size 256 --ffn-hidden-size 768 --micro-batch-size 4", (2, 14), True),
    ],
    ids=["mostly-state", "with-activations"],
)
def test_the_peak_grows_with_depth_as_the_operating_system_sees_it(corpus, sizes, depths, trimmed):
    shallow, deep = ((LLAMA, corpus, sizes, "--seq-length 128 --train-iters 2 --num-layers", n) for n in depths)
    real = run_ranks(1, resident_peak, trimmed, *deep)[0] - run_ranks(1, resident_peak, trimmed, *shallow)[0]
    growth = planned(*deep)["peak_bytes"] - planned(*shallow)["peak_bytes"]
    print(f"growth: planned {growth:,}, real {real:,}, {growth / real - 1:+.1%}")
    assert growth == pytest.approx(real, rel=0.05)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads /proc and tunes glibc")
@pytest.mark.parametrize("offload", ["", EVERYTHING], ids=["sharded", "offloaded too"])
def test_each_of_four_sharded_ranks_peaks_as_the_operating_system_sees_it(corpus, offload):
    """Beyond a tiny model's peak, which is the interpreter's and the libraries'. A CPU is its own host."""
    common = LLAMA, corpus, FP8, NARROW, "--use-megatron-fsdp --micro-batch-size 1 --global-batch-size 8", offload
    tiny, large = ((*common, sizes, "--train-iters 2") for sizes in ("", LARGE))
    real = [run_ranks(4, resident_peak, True, *flags) for flags in (tiny, large)]
    plans = [planned(*flags, "--gpus 4") for flags in (tiny, large)]
    before, after = (plan["peak_bytes"] + plan["host_bytes"] for plan in plans)
    for low, high in zip(*real, strict=True):
        print(f"planned {after - before:,}, real {high - low:,}, {(after - before) / (high - low) - 1:+.1%}")
        assert after - before == pytest.approx(high - low, rel=0.05)


def random_config(seed):
    pick = random.Random(seed).choice
    while True:
        tp, cp, pp, dp = pick([1, 2, 4]), pick([1, 1, 2]), pick([1, 2, 3]), pick([1, 2, 3])
        flags = [
            pick([GPT, LLAMA]),
            layout(tp, cp, pp, virtual=pick([1, 2]), sp=pick([False, True]), sharded=pick([False, True])),
            pick(["--bf16", FP8, f"{FP8} --fp8-weight-cache", f"{FP8} --fp8-recipe delayed --fp8-param-gather"]),
            pick(["", NARROW]),
            pick(["", FULL, SELECTIVE]),
            "--tp-comm-overlap" if seed % 2 else "",
            ["", "--use-megatron-fsdp", EVERYTHING][seed % 3],
            f"--num-layers {pick([2, 3, 6])} --global-batch-size {2 * dp * pick([1, 2, 5, 11, 12])} --device cuda",
        ]
        try:
            return settled(*flags, gpus=tp * cp * pp * dp)
        except UserError:
            continue


def assert_shortcuts_change_nothing(settings):
    count, card = microbatch_count(settings), GPUS["h100"]
    for rank in range(settings.parallel.pp):
        engine, _ = dry_engine(settings, card, rank)
        with measured(engine) as whole:
            engine.apply(engine.compute_gradients([blank_microbatch(settings)] * count, 1), 1, Rates(0, 0, 0))
        short = dry_run(settings, card, rank, count).memory
        for field in "peak_bytes", "activation_bytes", "host_bytes":
            assert getattr(short, field) == getattr(whole, field), field


@pytest.mark.parametrize("seed", range(10))
def test_the_dry_runs_shortcuts_change_no_byte(seed):
    assert_shortcuts_change_nothing(random_config(seed))


def test_a_step_long_enough_for_stochastic_sums_is_planned_with_them():
    flags = LLAMA, "--bf16 --num-layers 1 --ffn-hidden-size 512 --micro-batch-size 1", NARROW, "--global-batch-size"
    assert planned(*flags, 129)["peak_bytes"] > planned(*flags, 128)["peak_bytes"]
    assert_shortcuts_change_nothing(settled(*flags, 129))
