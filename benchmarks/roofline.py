"""Count the launches and bytes of a layer, and estimate from them what a GPU would do. Nothing is timed.

python -m benchmarks.roofline [--gpu h100] [--seq-length 1024] [--micro-batch-size 8]
python -m benchmarks.roofline --experts [--gpu h100]

First comes Llama-2-7B at those sizes, then a model of 1.5B at its best microbatch, then the share of a 70B layer that
waits for tensor-parallel traffic. Each recipe gets the fastest flags that fit one card. `--experts` gives
Qwen3-30B-A3B on eight cards instead, with its traffic and its waits for the host.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.steppers import LLAMA, batches, settings
from megafp8.config.presets import PRESETS
from megafp8.engine import Engine
from megafp8.engine.runtime import make_runtime
from megafp8.hardware import Gpu, gpu_named
from megafp8.kernels.arguments import Kernel, tensors_in
from megafp8.kernels.attention.definition import DryAttention
from megafp8.model import Runtime
from megafp8.optim import Rates
from megafp8.parallel import Traffic
from megafp8.parallel.control import Control
from megafp8.planner.dry_run.meter import BANDWIDTH_SHARE, KERNEL_SECONDS, Meter, Work
from megafp8.planner.dry_run.step import grouped_sources, microbatch_count
from megafp8.planner.estimate import estimate as estimate_step
from megafp8.planner.estimate import exposed_traffic
from megafp8.planner.imbalance import planned_imbalance
from megafp8.planner.parts import Parts
from megafp8.planner.plan import plan_with_cache_fitted

META = torch.device("meta")
STEP_TOKENS = 524_288
QWEN_1_5B = f"""{LLAMA.replace("--untie-embeddings-and-output-weights", "")} --add-qkv-bias --num-layers 28
    --hidden-size 1536 --ffn-hidden-size 8960 --num-attention-heads 12 --group-query-attention --num-query-groups 2
    --vocab-size 151936"""  # The shape of Qwen2.5-1.5B.
LEAN = "--use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"
RECIPES = {
    "BF16": "--bf16",
    "FP8 tensorwise": "--bf16 --fp8-format hybrid",
    "FP8 delayed": "--bf16 --fp8-format hybrid --fp8-recipe delayed",
    "FP8 blockwise": "--bf16 --fp8-format e4m3 --fp8-recipe blockwise",
}
QWEN_MOE = f"""{PRESETS["qwen3-30b-a3b"]} {LEAN} --expert-model-parallel-size 8 --use-distributed-optimizer
    --moe-aux-loss-coeff 1e-3"""  # As in examples/qwen3_30b_a3b.sh.
QWEN_MOE_BATCH, QWEN_MOE_RANKS = 512, 8
EXPERT_RECIPES = {
    "FP8 tensorwise": "--bf16 --fp8-format e4m3 --fp8-weight-cache --micro-batch-size 2",
    "FP8 delayed": "--bf16 --fp8-format e4m3 --fp8-recipe delayed --fp8-weight-cache --micro-batch-size 2",
    "FP8 hybrid, looped": "--bf16 --fp8-format hybrid --fp8-weight-cache --micro-batch-size 2",
    "FP8 blockwise, looped": "--bf16 --fp8-format e4m3 --fp8-recipe blockwise --fp8-weight-cache --micro-batch-size 2",
    "BF16": "--bf16 --fp8-activations --micro-batch-size 2",
}
Costs = dict[str, np.ndarray]  # By operation: launches, bytes moved, arithmetic operations, estimated seconds.


class Call(NamedTuple):
    operation: str
    work: Work
    start: Any
    end: Any


def watch(runtime: Runtime, gpu: Gpu, calls: list[Call], mark: Callable[[], Any] = lambda: None) -> None:
    """From now on each kernel and attention pass is added to `calls`, with a `mark` from before and after it."""
    meter, attention = Meter(gpu, True, Traffic()), runtime.attention

    def run(
        operation: str, kernel: Callable[..., Any], metered: Callable[..., Any], *arguments: Any
    ) -> tuple[Any, Any]:
        before, twin = meter.reading(), metered(*arguments)
        start, result, end = mark(), kernel(*arguments), mark()
        calls.append(Call(operation, meter.reading() - before, start, end))
        return result, twin

    def wrap(name: str, kernel: Kernel) -> Kernel:
        def watched(*arguments: Any) -> None:
            blocks = name == "gemm_fp8" and arguments[0].block_rows
            run(f"{name}_blocks" if blocks else name, kernel, getattr(meter.kernels, name), *arguments)

        return watched

    def attend(*arguments: Any) -> tuple[torch.Tensor, Callable[..., object]]:
        (out, backward), (_, metered) = run("attention_forward", attention, meter, *arguments)
        return out, lambda grad: run("attention_backward", backward, metered, grad)[0]

    runtime.kernels, runtime.attention = runtime.kernels.wrapped(wrap), attend


class OwnOperations(TorchDispatchMode):
    """Counts what PyTorch itself writes between the kernels: fills, copies and the like."""

    launches = moved_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__ and any(x.numel() for x in tensors_in(result)):
            sizes = list({id(x): x.nbytes for x in tensors_in((*args, result))}.values())
            if func.__name__.startswith(("index", "new_")):  # These touch no more of any tensor than of their last.
                sizes = [min(size, sizes[-1]) for size in sizes]
            self.launches += 1
            self.moved_bytes += sum(sizes)
        return result


def step_costs(flags: str, gpu: Gpu, layers: int, microbatches: int, ranks: int = 1) -> Costs:
    """Of a step after the first, on `meta` tensors."""
    config, calls = settings(f"{flags} --num-layers {layers}", META, ranks), list[Call]()
    runtime = make_runtime(config, META, Control())
    runtime.attention, runtime.imbalance = DryAttention(), planned_imbalance(config).factor
    runtime.kernels.sources = grouped_sources(config, gpu)
    watch(runtime, gpu, calls)
    engine = Engine(config, runtime)
    for iteration in 1, 2:
        calls.clear()
        with OwnOperations() as own:
            outcome = engine.compute_gradients(next(batches(config)) * microbatches, iteration)
            engine.apply(outcome, iteration, Rates(0.0, 0.0, 0.0))
    costs: Costs = defaultdict(lambda: np.zeros(4))
    for operation, work, _, _ in calls:
        costs[operation] += work.launches, work.moved_bytes, work.flops, work.device_seconds
    bandwidth = gpu.memory_gb_per_second * 1e9 * BANDWIDTH_SHARE
    costs["PyTorch"] += own.launches, own.moved_bytes, 0, own.launches * KERNEL_SECONDS + own.moved_bytes / bandwidth
    return costs


def costs_of(flags: str, gpu: Gpu, layers: int, microbatches: int, ranks: int = 1) -> tuple[Costs, float]:
    """What one more microbatch costs in one more layer, and the seconds of a whole step. Costs are linear in both."""
    base, deeper, longer, both = (step_costs(flags, gpu, *size, ranks) for size in ((1, 1), (2, 1), (1, 2), (2, 2)))
    layer = {name: both[name] - deeper[name] - longer[name] + base[name] for name in both}
    step = sum(
        base[name]
        + (layers - 1) * (deeper[name] - base[name])
        + (microbatches - 1) * (longer[name] - base[name] + (layers - 1) * layer[name])
        for name in both
    )
    return layer, step[3]


def estimate(flags: str, gpu: Gpu, microbatches: int, cached: int = 0) -> tuple[Costs, float]:
    """`costs_of` the whole model, with the weight cache in `cached` of its layers. A layer's costs are their mean."""
    layers = settings(flags, META).model.num_layers
    mean: Costs = defaultdict(lambda: np.zeros(4))
    seconds = 0.0
    for cache, share in ("", 1 - cached / layers), ("--fp8-weight-cache", cached / layers):
        if share:
            layer, step = costs_of(f"{flags} {cache}", gpu, layers, microbatches)
            seconds += share * step
            for name, cost in layer.items():
                mean[name] += share * cost
    return {name: cost for name, cost in mean.items() if cost[0]}, seconds


class Choice(NamedTuple):
    flags: str
    layer: Costs
    tokens_per_second: float
    step_tokens: int
    needed_bytes: int


def fastest(model: str, options: Sequence[str], gpu: Gpu) -> Choice | None:
    """The fastest of these further flags that the planner fits on one card. FP8 caches as many layers as fit."""
    choices = []
    for option in options:
        flags = f"{model} {option}"
        config = settings(flags, META)
        tokens = config.batch.micro_batch_size * config.data.seq_length
        count = max(1, STEP_TOKENS // tokens)
        whole = config.replace(global_batch_size=count * config.batch.micro_batch_size, fp8_weight_cache=True)
        if (plan := plan_with_cache_fitted(whole, gpu)).fits:
            cached = plan.ranks[0].cached_layers
            layer, seconds = estimate(flags, gpu, count, cached)
            if cached:
                option += f" --fp8-weight-cache --fp8-weight-cache-layers {cached}"
            choices.append(Choice(option, layer, count * tokens / seconds, count * tokens, plan.needed_bytes))
    return max(choices, key=lambda choice: choice.tokens_per_second, default=None)


def print_operations(title: str, layer: Costs) -> None:
    print(f"\n{title:22} launches  MB moved  estimated ms")
    for name, (launches, moved, _, took) in [*layer.items(), ("total", sum(layer.values()))]:
        if launches:
            print(f"{name:22} {launches:8.0f} {moved / 1e6:9,.0f} {took * 1e3:13.2f}")


def report(model: str, options: Sequence[str], gpu: Gpu, by_operation: bool) -> None:
    chosen = {}
    for recipe, precision in RECIPES.items():
        if "FP8" in recipe and not gpu.fp8_tflops:
            continue
        if not (choice := fastest(model, [f"{precision} {option}" for option in options], gpu)):
            print(f"\n{recipe} does not fit.")
            continue
        chosen[recipe] = choice
        if by_operation:
            print_operations(recipe, choice.layer)
    if not chosen:
        return
    first_recipe, first = next(iter(chosen.items()))
    print(f"\nESTIMATED for the whole model, at {first.step_tokens:,} tokens a step:")
    for recipe, choice in chosen.items():
        ratio = choice.tokens_per_second / first.tokens_per_second
        print(f"{recipe:22} {choice.tokens_per_second:8,.0f} tokens/s, {ratio:.2f} times {first_recipe}")
    print()
    for recipe, choice in chosen.items():
        print(f"Flags for {recipe}, planned in {choice.needed_bytes / 1e9:.1f} GB: {' '.join(choice.flags.split())}")


def report_traffic(sizes: str, gpu: Gpu) -> None:
    """From the order in which the real step starts its transfers and waits for them, at the planner's rates."""
    layout = f"{PRESETS['llama3-70b']} {sizes} --tensor-model-parallel-size 8 --sequence-parallel"
    print(f"{'':40} computes ms  waits ms  exposed")
    for recipe, precision in RECIPES.items():
        if "FP8" in recipe and not gpu.fp8_tflops:
            continue
        for overlap in "", "--tp-comm-overlap":
            config = settings(f"{layout} {precision} {overlap}", META, ranks=8)
            block = Parts(gpu).of(config, "block", microbatch_count(config))
            computes = block.forward.work.seconds + block.backward.work.seconds
            waits = exposed_traffic(block, config.parallel, gpu)
            share = waits / (computes + waits)
            print(f"{f'{recipe} {overlap}':40} {computes * 1e3:11.2f} {waits * 1e3:9.2f} {share:8.1%}")


def report_experts(model: str, gpu: Gpu) -> None:
    """One layer by operation in the first recipe, and then the planner's estimate of a step in each."""
    title, precision = next(iter(EXPERT_RECIPES.items()))
    print(f"One layer, forward and backward, on the busiest rank. Times are ESTIMATES for an {gpu.name}.")
    print_operations(title, costs_of(f"{model} {precision}", gpu, 1, 1, QWEN_MOE_RANKS)[0])
    print(f"\nESTIMATED tokens/s a GPU, at a global batch of {QWEN_MOE_BATCH}:")
    print(f"{'':22} even loads  the usual allowance  needs, GB")
    parts = Parts(gpu)
    for recipe, precision in EXPERT_RECIPES.items():
        config = settings(f"{model} {precision} --global-batch-size {QWEN_MOE_BATCH}", META, QWEN_MOE_RANKS)
        plan = plan_with_cache_fitted(config, gpu)
        even, usual = (
            estimate_step(plan.config.replace(moe_planned_imbalance=imbalance), parts).tokens_per_second
            for imbalance in (1.0, None)
        )
        speeds = f"{even / QWEN_MOE_RANKS:10,.0f} {usual / QWEN_MOE_RANKS:20,.0f}"
        print(f"{recipe:22} {speeds} {plan.needed_bytes / 1e9:10.1f}{'' if plan.fits else ', which does not fit'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--seq-length", type=int, default=1024)
    parser.add_argument("--micro-batch-size", type=int, default=8)
    parser.add_argument("--experts", action="store_true")
    args = parser.parse_args()
    if args.experts:
        return report_experts(QWEN_MOE, gpu_named(args.gpu))
    gpu, tokens = gpu_named(args.gpu), args.micro_batch_size * args.seq_length
    length, batch = f"--seq-length {args.seq_length}", f"--micro-batch-size {args.micro_batch_size}"
    savings = "--no-fp8-activations", "--fp8-activations"

    print(f"One layer, forward and backward, over {tokens:,} tokens. Times are ESTIMATES for an {gpu.name}.")
    report(f"{PRESETS['llama2-7b']} {length} {batch}", [f"{LEAN} {saving}" for saving in savings], gpu, True)

    print("\nThe 1.5B model, with FP32 moments.")
    sizes = [f"--grad-reduce-in-bf16 --micro-batch-size {size}" for size in (4, 8, 16, 32)]
    report(f"{QWEN_1_5B} {length}", [f"{size} {saving}" for size in sizes for saving in savings], gpu, False)

    print(f"\nOne layer of 70B at TP 8 with sequence parallelism, over {tokens:,} tokens. These are ESTIMATES too.")
    report_traffic(f"{length} {batch}", gpu)


if __name__ == "__main__":
    main()
