"""Whole runs on a GPU, held to the same runs on the CPU's plain PyTorch definitions."""

import functools
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import megafp8
from benchmarks import steppers
from megafp8.parallel import HostLink, Traffic
from megafp8.parallel.trail import Trail
from tests.extension import zoo
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import (
    EVERYTHING,
    GPT,
    LLAMA,
    assert_identical,
    layout,
    relative_error,
    rows,
    run_command,
    stored_state,
    torchrun_command,
    train,
)

pytestmark = pytest.mark.gpu

CARD, CPU = "--device cuda --kernels native", "--device cpu --kernels reference"
# Two blocks of 128 wide, and long enough for a ragged tile of attention. Hidden dropout is the same on every device.
SIZES = "--hidden-size 256 --ffn-hidden-size 384 --seq-length 80 --init-method-std 0.03 --hidden-dropout 0.1"
MODELS = {
    "gpt": f"{GPT} {SIZES}",
    "llama": f"{LLAMA} {SIZES} --reset-attention-mask --eod-mask-loss",
    "extended": f"{LLAMA} {SIZES} --reset-attention-mask {zoo.FLAG}",
}
LEAN = "--use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"
PRECISIONS = {
    "fp32": "",
    "fp16": "--fp16 --loss-scale 1024",
    "bf16": "--bf16",
    "tensorwise": "--bf16 --fp8-format hybrid",
    "delayed": "--bf16 --fp8-format hybrid --fp8-recipe delayed --fp8-weight-cache",
    "blockwise": "--bf16 --fp8-format e4m3 --fp8-recipe blockwise",
}
LAYOUTS = {
    "DP": f"{layout(sharded=True)} --ddp-bucket-size 300000 --grad-reduce-in-bf16",
    "FSDP": "--use-megatron-fsdp --grad-reduce-in-bf16",
    "FSDP, offloaded": f"--use-megatron-fsdp {EVERYTHING}",
    "TP": layout(tp=2, sp=True),
    "TP-overlap": f"{layout(tp=2, sp=True)} --tp-comm-overlap",
    "CP": layout(cp=2),
    "PP": f"{layout(pp=2, virtual=2)} --account-for-loss-in-pipeline-split --account-for-embedding-in-pipeline-split",
}


@pytest.fixture(scope="module")
def start(corpus, tmp_path_factory):
    """For a model, the flags of a run from fixed weights. From a seed alone, each kind of device draws its own."""

    @functools.cache
    def flags(model):
        folder = tmp_path_factory.mktemp(model)
        train(MODELS[model], corpus, CPU, "--train-iters 1 --save", folder)
        return f"{MODELS[model]} {corpus} --pretrained-checkpoint {folder} --train-iters 1 --clip-grad 0"

    return flags


@pytest.fixture(scope="module")
def on_cpu(start, tmp_path_factory):
    @functools.cache
    def gradients_of(model, precision):
        folder = tmp_path_factory.mktemp("cpu")
        train(start(model), PRECISIONS[precision], CPU, "--save", folder)
        return gradients(folder)

    return gradients_of


def gradients(folder):
    """After one step, Adam's first moment is a fixed multiple of the gradient."""
    prefix = "exp_avg/"
    return {name.removeprefix(prefix): x for name, x in stored_state(folder).items() if name.startswith(prefix)}


def assert_as_exact_as_the_cpu(folder, on_cpu, model, precision):
    """Rounding differs between devices, so each is judged by its distance from FP32."""
    ours, exact = gradients(folder), on_cpu(model, "fp32")
    # Fused attention rounds its weights and their gradient, which the definition keeps in FP32.
    allowed = 2 * relative_error(on_cpu(model, precision), exact)
    allowed += 5e-3 if torch.backends.cuda.matmul.allow_tf32 else 2e-5  # NVIDIA's containers turn TF32 on.
    assert relative_error(ours, exact) < allowed
    assert_tensors_close(ours, exact, 3 * allowed)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", MODELS)
def test_gradients_are_as_exact_as_the_cpu_s(model, precision, start, on_cpu, tmp_path):
    train(start(model), PRECISIONS[precision], CARD, "--save", tmp_path)
    assert_as_exact_as_the_cpu(tmp_path, on_cpu, model, precision)


@pytest.mark.parametrize("model", MODELS)
def test_so_are_they_with_offload_under_the_attention_that_is_chosen(model, start, on_cpu, tmp_path):
    """Each library's graph then finds its saved tensors in other memory than it left them in."""
    train(start(model), PRECISIONS["bf16"], CARD, EVERYTHING, "--save", tmp_path)
    assert_as_exact_as_the_cpu(tmp_path, on_cpu, model, "bf16")


def test_fp8_with_fp8_moments_learns_as_on_the_cpu(start, tmp_path):
    for name, device in ("card", CARD), ("cpu", CPU):
        flags = start("llama"), PRECISIONS["delayed"], LEAN, "--train-iters 16 --lr 1e-3"
        train(*flags, device, "--metrics-file", tmp_path / name)
    ours, theirs = ([row["lm_loss"] for row in rows(tmp_path / name)] for name in ("card", "cpu"))
    assert theirs[-1] < 0.7 * theirs[0]
    assert ours == pytest.approx(theirs, rel=0.03)


@pytest.mark.parametrize(("model", "extension"), [("gpt", ""), ("extended", zoo.RANDOM)], ids=["gpt", "extended"])
def test_a_restart_changes_no_bit(model, extension, start, tmp_path):
    flags = (
        start(model),
        extension,
        PRECISIONS["delayed"],
        LEAN,
        CARD,
        "--deterministic-mode --attention-dropout 0.1 --train-iters 4",
    )
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*flags, "--save", whole)
    for _ in range(2):
        train(*flags, "--save", broken, "--load", broken, "--exit-interval 2 --async-save")
    assert_identical(stored_state(broken, 4), stored_state(whole, 4))


def test_a_loaded_model_gives_the_cpu_s_logits(start, tmp_path):
    train(start("llama"), CARD, "--save", tmp_path)
    tokens = torch.arange(2 * 33).view(2, 33)
    logits = megafp8.load_model(tmp_path, torch.bfloat16).to("cuda")(tokens.cuda())
    assert relative_error(logits.cpu(), megafp8.load_model(tmp_path)(tokens)) < 2e-2  # Two layers of BF16.


def new_step(precision, *flags):
    device = torch.device("cuda", torch.cuda.current_device())
    flags = MODELS["gpt"], PRECISIONS[precision], "--kernels native --attention-dropout 0.1", *flags
    return steppers.our_step(steppers.settings(" ".join(flags), device), device)


def waits_in(step):
    """The lines at which it waits for the device."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@pytest.mark.parametrize("offload", ["", EVERYTHING], ids=["on the card", "offloaded"])
@pytest.mark.parametrize("precision", ["bf16", "tensorwise", "delayed", "blockwise"])
def test_a_step_waits_for_the_device_once(precision, offload):
    step = new_step(precision, offload)
    step()
    assert len(waits := waits_in(step)) == 1, waits


def test_all_work_goes_to_the_current_stream():
    """A kernel launched on the default stream instead would run long after those that need its result."""
    first, second = (new_step("tensorwise", "--deterministic-mode") for _ in range(2))
    expected = [first() for _ in range(3)]
    torch.cuda.synchronize()
    torch.cuda._sleep(4 * 10**9)  # Clock cycles.
    with torch.cuda.stream(torch.cuda.Stream()):
        losses = [second() for _ in range(3)]
    torch.cuda.synchronize()
    assert losses == expected


@pytest.mark.parametrize("slow", ["copies to the card", "copies to the host", "computation"])
@pytest.mark.parametrize("precision", ["bf16", "tensorwise"])
def test_offloading_changes_no_bit_whichever_stream_falls_behind(precision, slow, start, tmp_path, monkeypatch):
    """A missing wait then reads a buffer too early, or lets its memory be used again too early."""
    flags = start("gpt"), PRECISIONS[precision], CARD, "--deterministic-mode --global-batch-size 6"
    if precision == "tensorwise":
        flags += LEAN, "--eval-iters 1 --eval-interval 1"
    train(*flags, "--train-iters 3 --save", tmp_path / "card")
    enqueue, begin = HostLink._enqueue, HostLink._start

    def late_copy(link, source, target):
        if slow == ("copies to the card" if target.is_cuda else "copies to the host"):
            torch.cuda._sleep(4 * 10**6)  # Clock cycles: a few milliseconds, and many times what a block takes here.
        enqueue(link, source, target)

    def late_computation(link, *arguments):
        works = begin(link, *arguments)
        if slow == "computation":
            torch.cuda._sleep(4 * 10**6)
        return works

    monkeypatch.setattr(HostLink, "_enqueue", late_copy)
    monkeypatch.setattr(HostLink, "_start", late_computation)
    folder = tmp_path / "host"
    for _ in range(2):
        train(*flags, EVERYTHING, "--train-iters 3 --exit-interval 2 --async-save --save", folder, "--load", folder)
    assert_identical(stored_state(folder, 3), stored_state(tmp_path / "card", 3))


def test_the_hosts_buffers_are_pinned_and_no_larger_than_asked():
    link = HostLink(torch.device("cuda", torch.cuda.current_device()), Traffic())
    for _ in range(3):  # Pages that were not unpinned could not be pinned again.
        buffer = link.zeros(3 << 20, torch.bfloat16, on_host=True)
        assert buffer.is_pinned() and buffer.untyped_storage().nbytes() == 6 << 20 and not buffer.any()
        del buffer


@pytest.mark.parametrize("in_a_wait", [True, False])
def test_another_thread_learns_where_the_gpu_stands_while_the_host_is_blocked(in_a_wait):
    """As the watchdog does in a stall. A long kernel is the stuck one, and the launches behind it fill the queue."""
    trail, x = Trail(), torch.zeros(1, device="cuda")
    x += 1  # Loading a kernel at its first launch may wait for the GPU.
    trail.mark(starts="tp")
    torch.cuda.synchronize()
    torch.cuda._sleep(6 * 10**9)  # Clock cycles.
    trail.mark(ends_wait=in_a_wait)
    trail.mark(starts="data")
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(lambda: (time.sleep(1), trail.position())[1])
        for _ in range(2000):
            x += 1
            trail.mark()
    assert asked.result() == (in_a_wait, {"data": 1})
    torch.cuda.synchronize()
    assert trail.position() is None


def train_each(runs):
    for flags in runs:
        train(*flags)


@pytest.mark.parametrize("precision", ["bf16", "tensorwise"])
def test_two_ranks_share_a_card_over_gloo(precision, start, on_cpu, tmp_path):
    common = start("llama"), PRECISIONS[precision], CARD, "--distributed-backend gloo"
    run_ranks(2, train_each, [(*common, flags, "--save", tmp_path / name) for name, flags in LAYOUTS.items()])
    for name in LAYOUTS:
        assert_as_exact_as_the_cpu(tmp_path / name, on_cpu, "llama", precision)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")
@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_on_two_cards_over_nccl(name, start, on_cpu, tmp_path):
    flags = start("llama"), PRECISIONS["tensorwise"], CARD, LAYOUTS[name], "--distributed-timeout-minutes 1"
    done = run_command(torchrun_command(2, *flags, "--save", tmp_path))
    assert done.returncode == 0, done.stderr
    assert_as_exact_as_the_cpu(tmp_path, on_cpu, "llama", "tensorwise")


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="the order of a sum matters from three ranks on")
def test_a_restart_over_nccl_changes_no_bit(start, tmp_path):
    flags = start("llama"), PRECISIONS["bf16"], CARD, "--deterministic-mode --global-batch-size 6 --train-iters 2"
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    for folder, stops in (whole, ""), (broken, "--exit-interval 1"), (broken, ""):
        done = run_command(torchrun_command(3, *flags, stops, "--save", folder, "--load", folder))
        assert done.returncode == 0, done.stderr
    assert_identical(stored_state(broken, 2), stored_state(whole, 2))
