"""The timed parts of `benchmarks.gpu_check`. Each prints its figures as lines of `RESULT name: value`.

python -m benchmarks.gpu_timing kernels
python -m benchmarks.gpu_timing step --model 7B --trainer FP8 [--flags="--fp8-recipe delayed"]
"""

import argparse
import dataclasses
import functools
import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.roofline import LEAN, QWEN_1_5B, RECIPES, Call, watch
from benchmarks.steppers import our_step, settings, step_tokens, transformers_step
from megafp8 import Config
from megafp8.config.parallel import OFFLOADABLE
from megafp8.config.presets import PRESETS
from megafp8.data.memory import MAX_MEMORY_SHARE, node_bytes
from megafp8.hardware import GPUS, Gpu
from megafp8.kernels import E4M3, Fp8Tensor
from megafp8.kernels.backends.discovery import BLOCKS, has_fp8_gemm
from megafp8.model import Runtime
from megafp8.parallel import HostLink, Traffic
from megafp8.parallel.host import TO_CARD, TO_HOST
from megafp8.parallel.launch import pick_device
from megafp8.planner.fit import this_card
from megafp8.planner.plan import Plan, plan_with_cache_fitted

BATCH = "--seq-length 1024 --micro-batch-size 8 --global-batch-size 64"
MODELS = {"7B": f"{PRESETS['llama2-7b']} {BATCH} {LEAN}", "1.5B": f"{QWEN_1_5B} {BATCH}"}
MODELS["MoE"] = f"{PRESETS['qwen3-30b-a3b']} {BATCH} {LEAN} --num-layers 6"  # All 48 need eight cards.
TRAINERS = {"FP8": f"{RECIPES['FP8 tensorwise']} --fp8-weight-cache", "BF16": "--bf16", "transformers": "--bf16"}
# One step, with its state on the card and on the host. It is long, since the state crosses the link once a step.
TRAINERS["recomputed"] = f"{TRAINERS['FP8']} --recompute-granularity full --micro-batch-size 32 --global-batch-size 256"
TRAINERS["offloaded"] = f"{TRAINERS['recomputed']} --offload {' '.join(OFFLOADABLE)}"
TRAINERS["Muon"] = f"{TRAINERS['FP8']} --optimizer muon"
# What `benchmarks.roofline` finds fastest.
LARGE_MICROBATCH = "--grad-reduce-in-bf16 --micro-batch-size 32"
TUNED = {
    ("7B", "BF16"): "--fp8-activations",
    ("1.5B", "BF16"): f"{LARGE_MICROBATCH} --fp8-activations",
    ("1.5B", "FP8"): f"{LARGE_MICROBATCH} --fp8-recipe delayed",
    ("1.5B", "Muon"): f"{LARGE_MICROBATCH} --fp8-recipe delayed",
    ("MoE", "FP8"): "--fp8-format e4m3",
}
NATIVE = "--kernels native"  # So that no figure comes from a fallback.
# Between them these call every kernel that one rank can, on tensors larger than the L2 cache.
ONE_LAYER = "--num-layers 1 --seq-length 4096 --micro-batch-size 4 --global-batch-size 8"
KERNEL_RUNS = [
    *(f"{PRESETS['llama2-7b']} {LEAN} {precision}" for precision in RECIPES.values()),
    f"{PRESETS['llama2-7b']} {LEAN} {TRAINERS['FP8']}",
    f"{PRESETS['gpt3-6.7b']} --bf16 --attention-dropout 0",
    f"{PRESETS['qwen3-30b-a3b']} {LEAN} --bf16 --fp8-format e4m3 --fp8-weight-cache --moe-aux-loss-coeff 0.001",
    f"{PRESETS['mixtral-8x7b']} {LEAN} {RECIPES['FP8 blockwise']} --moe-router-load-balancing-type sinkhorn",
]
SMALL = "route", "sinkhorn", "sort_pairs"  # They move too few bytes for a rate to say anything.
# On the CPU the figures mean nothing, and only show that the code runs.
REHEARSAL = """--num-layers 1 --hidden-size 128 --ffn-hidden-size 128 --num-attention-heads 2 --vocab-size 128
    --seq-length 32 --micro-batch-size 1 --global-batch-size 2"""
REHEARSED_EXPERTS = "--num-experts 8 --moe-ffn-hidden-size 128 --num-query-groups 2"
BANDWIDTH_GOAL = 0.8
ANY_GPU = GPUS["h100"]  # The planner wants a card, but its counts of bytes and operations are the same for all.
REPEATS = 10


def report(name: str, text: str) -> None:
    print(f"RESULT {name}: {text}", flush=True)


class Clock:
    """Marks are events in a GPU's stream, so taking one waits for nothing."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"

    def mark(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        if not self.on_gpu:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def seconds(self, work: Callable[[], object], repeats: int = REPEATS) -> float:
        """The mean of several calls, after one that warms up."""
        work()
        start = self.mark()
        for _ in range(repeats):
            work()
        return self.between(start, self.mark()) / repeats


def ceilings(device: torch.device, clock: Clock) -> dict[str, float]:
    """What PyTorch reaches on this card, in bytes or operations a second. Zeros would flatter the products."""
    side = 8192 if clock.on_gpu else 64
    source, target = torch.randn(2, 4 * side, side, device=device)
    a, b = source[: 2 * side].bfloat16().chunk(2)
    found = {"copy": 2 * source.nbytes / clock.seconds(lambda: target.copy_(source))}
    found["BF16"] = 2 * side**3 / clock.seconds(lambda: a @ b.t())
    report("ceiling: copy", f"{found['copy'] / 1e9:,.0f} GB/s")
    report("ceiling: BF16 product", f"{found['BF16'] / 1e12:,.0f} TFLOP/s")
    link = HostLink(device, Traffic())
    on_host, on_card = link.zeros(source.numel(), source.dtype, on_host=True), source.view(-1)
    for direction, pair in (TO_HOST, (on_card, on_host)), (TO_CARD, (on_host, on_card)):
        seconds = clock.seconds(functools.partial(_copied, link, *pair, direction))
        report(f"ceiling: copy {direction}", f"{source.nbytes / seconds / 1e9:,.1f} GB/s")
    if has_fp8_gemm(device):
        operands = a.to(E4M3), b.to(E4M3).t(), *[torch.ones(1, device=device)] * 2
        product = clock.seconds(lambda: torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True))
        found["FP8"] = 2 * side**3 / product
        report("ceiling: FP8 product", f"{found['FP8'] / 1e12:,.0f} TFLOP/s")
    return found


def _copied(link: HostLink, source: torch.Tensor, target: torch.Tensor, direction: str) -> None:
    link.copy(source, target, direction, "timing").wait()


def sized_for(clock: Clock, flags: str) -> str:
    if clock.on_gpu:
        return flags
    return f"{flags} {REHEARSAL} {REHEARSED_EXPERTS if '--num-experts' in flags else ''}"


def source_of(operation: str, runtime: Runtime) -> str:
    return runtime.attention.name if operation.startswith("attention") else runtime.kernels.sources[operation]


def timed_calls(flags: str, device: torch.device, clock: Clock) -> list[Call]:
    """The calls of a few real steps, so that shapes, data and the cache's state are those of training.

    Each is named after its operation and the source of the kernel that ran it.
    """
    calls: list[Call] = []
    runtimes: list[Runtime] = []

    def adapt(runtime: Runtime) -> None:
        runtimes.extend([dataclasses.replace(runtime), runtime])
        watch(runtime, ANY_GPU, calls, clock.mark)

    config = settings(sized_for(clock, f"{flags} {NATIVE} {ONE_LAYER}"), device)
    step, (unwatched, watched) = our_step(config, device, adapt), runtimes
    kernels = watched.kernels
    exact = torch.randn(config.parallel.ddp_bucket_size if clock.on_gpu else 1024, device=device)
    shards = exact.bfloat16().repeat(8, 1)
    cast = Fp8Tensor(shards.to(E4M3), torch.ones(1, device=device))
    rows = shards.view(-1)[: shards.numel() // 2048 * 2048].view(-1, 2048)
    order = torch.randperm(len(rows), dtype=torch.int32, device=device)
    for index in range(4):
        step()
        kernels.sum_shards(shards[1:], shards[0])  # These need other ranks, a very long step, or another card.
        kernels.add_stochastically(exact, shards[0], index)
        kernels.dequantize(cast, shards)
        if config.model.num_experts:
            kernels.gather_rows(rows, order, torch.empty_like(rows))
        if not index:
            calls.clear()
    return [call._replace(operation=f"{call.operation} ({source_of(call.operation, unwatched)})") for call in calls]


def time_kernels(device: torch.device) -> None:
    clock = Clock(device)
    peaks = ceilings(device, clock)
    times: dict[tuple[str, int, int, int], list[float]] = defaultdict(list)
    for run, flags in enumerate(KERNEL_RUNS):
        gc.collect()  # An engine's parts refer to each other, so the last run's memory is still held.
        for operation, work, start, end in timed_calls(flags, device, clock):
            times[operation, run, work.moved_bytes, work.flops].append(clock.between(start, end))
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for (operation, run, moved, flops), samples in sorted(times.items()):
        seconds = statistics.median(samples)  # A call that found the stream empty also waited for the host.
        print(f"{operation}, run {run}: {moved / 1e6:.1f} MB and {flops / 1e9:.0f} GFLOP in {seconds * 1e6:.0f} us")
        if operation.startswith(SMALL):
            report(f"{operation}, run {run}", f"{seconds * 1e6:,.0f} us a call")
            continue
        totals[operation][0] += (flops or moved) * len(samples)
        totals[operation][1] += seconds * len(samples)
    for operation, (amount, seconds) in totals.items():
        rate = amount / seconds
        if operation.startswith(("gemm", "grouped", "attention")):
            kind = "FP8" if "fp8" in operation else "BF16"
            report(operation, f"{rate / 1e12:,.0f} TFLOP/s, {rate / peaks[kind]:.0%} of the {kind} ceiling")
        else:
            share = rate / peaks["copy"]
            verdict = f", under the goal of {BANDWIDTH_GOAL:.0%}" * (share < BANDWIDTH_GOAL)
            report(operation, f"{rate / 1e9:,.0f} GB/s, {share:.0%} of a copy{verdict}")


def fitted(config: Config, gpu: Gpu) -> Plan:
    """Halve the micro-batch until the plan fits, or it cannot be halved."""
    plan = plan_with_cache_fitted(config, gpu)
    if plan.fits or config.batch.micro_batch_size % 2:
        return plan
    return fitted(config.replace(micro_batch_size=config.batch.micro_batch_size // 2), gpu)


def kernels_in_words(runtime: Runtime, config: Config) -> str:
    products = {None: "gemm", "blockwise": BLOCKS}.get(config.precision.recipe, "gemm_fp8")
    sources = {"kernels": "norm_forward", "products": products, "attention": "attention"}
    return ", ".join(f"{label}: {source_of(operation, runtime)}" for label, operation in sources.items())


def time_step(model: str, trainer: str, flags: str, device: torch.device) -> None:
    clock, losses, runtimes = Clock(device), [], []
    if trainer in ("FP8", "Muon") and not has_fp8_gemm(device):
        print("SKIPPED this card has no FP8 GEMMs")
        return
    tuned = f"{MODELS[model]} {TRAINERS[trainer]} {TUNED.get((model, trainer), '')} {NATIVE}"
    config = settings(sized_for(clock, f"{tuned} {flags}"), device)
    plan = fitted(config, this_card() if clock.on_gpu else ANY_GPU)
    if not plan.fits:
        print(f"SKIPPED it needs {plan.needed_bytes / 2**30:.1f} GiB, too much for this card")
        return
    if max(plan.host_bytes) > MAX_MEMORY_SHARE * node_bytes():
        print(f"SKIPPED it needs {max(plan.host_bytes) / 2**30:.1f} GiB, too much for this host")
        return
    config = plan.config
    if trainer == "transformers":
        step = transformers_step(config, device, by_block=True)
    else:
        step = our_step(config, device, runtimes.append)
    seconds = clock.seconds(lambda: losses.append(step()), repeats=2)
    assert all(loss < 2 * losses[0] for loss in losses), f"the losses are {losses}"
    facts = [f"{step_tokens(config) / seconds:,.0f} tokens/s", f"micro-batch {config.batch.micro_batch_size}"]
    facts.append(f"third loss {losses[-1]:.3f}")
    if clock.on_gpu:
        facts.append(f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    if trainer != "transformers":
        facts.append(f"planned {plan.largest_rank.memory.peak_bytes / 2**30:.1f} GiB")
        if config.precision.recipe:
            facts.append(f"{config.precision.recipe}, {plan.largest_rank.cached_layers} layers cached")
        facts.append(kernels_in_words(runtimes[0], config))
    report(f"{model} {trainer}", ", ".join(facts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kernels", "step"])
    parser.add_argument("--model", choices=MODELS, default="7B")
    parser.add_argument("--trainer", choices=TRAINERS, default="FP8")
    parser.add_argument("--flags", default="", help="training flags that override the step's")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    device = pick_device(args.device)
    time_kernels(device) if args.what == "kernels" else time_step(args.model, args.trainer, args.flags, device)


if __name__ == "__main__":
    main()
