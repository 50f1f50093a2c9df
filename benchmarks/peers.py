"""Our training step beside compiled `transformers`, `megatron-core` and torchao's float8.

python -m benchmarks.peers [CASE ...] [--rounds N] [--peers bf16|fp32 ...] [--against CHECKOUT]
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils import parametrize

from benchmarks.megatron_peer import megatron_step
from benchmarks.steppers import LLAMA, Step, our_step, settings, step_tokens, transformers_step
from benchmarks.turns import Contestant, Result, spread, take_turns
from megafp8.kernels import Kernels, _native
from megafp8.kernels.attention.definition import DryAttention
from megafp8.model import Runtime

S = f"""{LLAMA} --num-layers 4 --hidden-size 512 --ffn-hidden-size 1408 --num-attention-heads 8
    --group-query-attention --num-query-groups 4 --vocab-size 32000 --seq-length 512 --micro-batch-size 2"""
WIDE = f"""{S} --num-layers 2 --hidden-size 768 --ffn-hidden-size 2048 --num-attention-heads 12 --num-query-groups 12
    --vocab-size 8192 --seq-length 1024 --micro-batch-size 1"""  # The parameters and heads of GPT-2 small's layer.
LONG = f"{S} --num-layers 2 --vocab-size 8192 --seq-length 2048 --micro-batch-size 1"
SMALL = f"{S} --num-layers 2 --hidden-size 256 --ffn-hidden-size 704 --vocab-size 1024 --seq-length 256"
# Both mixtures give a token as much work as an MLP of twice model S's width.
MIXTURE = f"{S} --num-layers 2 --vocab-size 8192"
MIXTURES = {
    "8 experts": f"{MIXTURE} --num-experts 8 --moe-router-topk 2",
    "64 experts": f"{MIXTURE} --num-experts 64 --moe-router-topk 8 --moe-ffn-hidden-size 352",
}
EXPERTS_GOAL = 1.3
FP8 = "--fp8-format hybrid"
LEAN = (
    "--fp8-activations --use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8 --grad-reduce-in-bf16"
)
# Without BF16 instructions, PyTorch's BF16 products are many times slower than its FP32 ones.
FASTEST = "bf16" if torch.cuda.is_available() or _native.has_bf16_instructions() else "fp32"
COMPILER = ("torch._inductor.compile_fx",)
TRANSFORMERS = (*COMPILER, "transformers.models.llama.modeling_llama")


def build(make: Callable[..., Step], flags: str, device: torch.device, **options: object) -> Step:
    return make(settings(flags, device, torch.distributed.get_world_size()), device, **options)


def to_float8(model: torch.nn.Module) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model.model, config=Float8LinearConfig(emulate=not torch.cuda.is_available()))


def ours(flags: str, ranks: int = 1) -> Contestant:
    return Contestant(partial(build, our_step, f"{flags} --bf16"), ranks=ranks)


def peers(flags: str, precisions: list[str], ranks: int = 1) -> dict[str, Contestant]:
    found = {}
    for precision in precisions:
        typed = flags + " --bf16" * (precision == "bf16")
        if ranks == 1:
            found[f"transformers, compiled, {precision}"] = Contestant(
                partial(build, transformers_step, typed), TRANSFORMERS
            )
        megatron = (*COMPILER, "megatron.core.models.gpt")
        found[f"megatron-core, {precision}"] = Contestant(partial(build, megatron_step, typed), megatron, ranks)
    return found


def race(title: str, flags: str, field: dict[str, Contestant], rounds: int, threads: int = 1) -> dict[str, Result]:
    """The last two columns compare the first contestant with each."""
    results = take_turns(field, rounds, threads)
    tokens = step_tokens(settings(flags, torch.device("cpu"), field["ours"].ranks))
    first = next(iter(results.values()))
    print(f"\n{title}, {threads} thread{'s' * (threads > 1)} a rank: median (least to most) of {rounds} rounds")
    print(f"{'':38}{'tokens/s':>26}{'loss':>8}{'peak MiB':>10}{'speed of the first':>24}{'its memory':>12}")
    for name, result in results.items():
        speed, ratio = spread([tokens / each for each in result.seconds], 0), spread(first.speed_over(result))
        memory = f"{result.peak_bytes / 2**20:10,.0f}{ratio:>24}{first.peak_bytes / result.peak_bytes:12.2f}"
        print(f"{name:38}{speed:>26}{result.loss:8.3f}{memory}", flush=True)
    return results


def model_s(rounds: int, precisions: list[str]) -> None:
    field = {"ours": ours(S), "ours, FP8 GEMMs": ours(f"{S} {FP8}"), "ours, FP8 storage": ours(f"{S} {LEAN}")}
    others = peers(S, precisions)
    typed = S + " --bf16" * (precisions == ["bf16"])
    float8 = partial(build, transformers_step, typed, adapt=to_float8, compiled=torch.cuda.is_available())
    others["torchao float8"] = Contestant(float8, (*TRANSFORMERS, "torchao.float8"))
    results = race("Model S", S, field | others, rounds)
    leanest = min(results[name].peak_bytes for name in others)
    print(f"FP8 GEMMs' speed over BF16's: {spread(results['ours, FP8 GEMMs'].speed_over(results['ours']))}")
    print("Peak over the leanest peer's:", *(f"{name} {results[name].peak_bytes / leanest:.2f};" for name in field))


def shapes(rounds: int, precisions: list[str]) -> None:
    for title, flags in ("GPT-2 small's layer", WIDE), ("Sequence 2,048", LONG):
        for threads in (1,) if torch.cuda.is_available() else (1, 2):
            race(title, flags, {"ours": ours(flags)} | peers(flags, precisions), rounds, threads)


def parallel(rounds: int, precisions: list[str]) -> None:
    if torch.cuda.device_count() == 1:
        return print("\nTP 2 and DP 2 need two GPUs.")
    layouts = {"TP 2": "--tensor-model-parallel-size 2", "DP 2": "--use-distributed-optimizer --global-batch-size 4"}
    for title, layout in layouts.items():
        flags = f"{S} {layout}"
        race(f"Model S, {title}", flags, {"ours": ours(flags, 2)} | peers(flags, precisions, 2), rounds)


def use_experts(implementation: str, precision: str, model: torch.nn.Module) -> None:
    """Give one of transformers' expert paths its best conditions."""
    model.set_experts_implementation(implementation)
    for experts in (block.mlp.experts for block in model.model.layers):
        if implementation == "eager":  # Its shapes change at every step. The rest of the model can still be compiled.
            experts.forward = torch.compiler.disable(experts.forward)
        elif precision == "bf16":  # Autocast does not reach the grouped product, which would stay in FP32.
            for name in "gate_up_proj", "down_proj":
                parametrize.register_parametrization(experts, name, InBf16(), unsafe=True)


class InBf16(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.bfloat16()


def experts(rounds: int, precisions: list[str]) -> None:
    """`batched_mm` is left out: it copies an expert's weights for every token, which here takes over 15 GB."""
    for title, flags in MIXTURES.items():
        field = {"ours": ours(flags), "ours, FP8 GEMMs": ours(f"{flags} --fp8-format e4m3")}
        others = {}
        for precision, implementation, compiled in itertools.product(
            precisions, ("eager", "grouped_mm"), (False, True)
        ):
            typed, adapt = flags + " --bf16" * (precision == "bf16"), partial(use_experts, implementation, precision)
            name = ", ".join([f"HF {implementation}", *(["compiled"] if compiled else []), precision])
            step = partial(build, transformers_step, typed, adapt=adapt, compiled=compiled)
            others[name] = Contestant(step, (*COMPILER, "transformers.models.mixtral.modeling_mixtral"))
        results = race(title, flags, field | others, rounds)
        fastest = min(others, key=lambda name: statistics.median(results[name].seconds))
        ratio = spread(results["ours"].speed_over(results[fastest]))
        print(f"Our speed over the fastest peer's ({fastest}): {ratio}; the goal is {EXPERTS_GOAL}")


def scaling(rounds: int, precisions: list[str]) -> None:
    sizes = {"base": "", "layers": "--num-layers 20", "microbatches": "--global-batch-size 20"}
    results = take_turns({name: ours(f"{SMALL} {flags}") for name, flags in sizes.items()}, 3 * rounds, 1)
    print()
    for name in "layers", "microbatches":
        print(f"Step time at ten times the {name}: {spread(results['base'].speed_over(results[name]))}")


def stub_kernels(runtime: Runtime) -> None:
    """The validator stays, since it runs on the host too."""
    stubs = Kernels.of(lambda definition: lambda *arguments: None, runtime.device, "none", _native.checker)
    runtime.kernels, runtime.attention = stubs, DryAttention()


def host(rounds: int, precisions: list[str], against: Path | None = None) -> None:
    """The difference between two depths and two microbatch counts leaves out the ends and the optimizer."""
    tiny = f"{SMALL} --hidden-size 128 --ffn-hidden-size 256 --seq-length 16 --bf16"
    recipes = {"BF16": "", "FP8": FP8, "FP8, delayed": f"{FP8} --fp8-recipe delayed"}
    sizes = [f"--num-layers {layers} --global-batch-size {2 * count}" for layers in (2, 34) for count in (1, 9)]
    checkouts = [None, against] if against else [None]
    print()
    for name, recipe in recipes.items():
        contestants = {
            f"{size} {checkout}": Contestant(
                partial(build, our_step, f"{tiny} {recipe} {size}", adapt=stub_kernels), checkout=checkout
            )
            for size in sizes
            for checkout in checkouts
        }
        results = take_turns(contestants, 5 * rounds, 1)
        milliseconds = []  # For each checkout, in each round.
        for checkout in checkouts:
            times = zip(*(results[f"{size} {checkout}"].seconds for size in sizes), strict=True)
            milliseconds.append([(d - c - b + a) / (32 * 8) * 1e3 for a, b, c, d in times])
        ratios = [ours / theirs for ours, theirs in zip(milliseconds[0], milliseconds[-1], strict=True)]
        beside = (
            f", {spread(ratios)} of the {statistics.median(milliseconds[-1]):.2f} ms of {against}" if against else ""
        )
        print(f"Host time a layer, forward and backward, {name}: {statistics.median(milliseconds[0]):.2f} ms{beside}")


CASES = {"s": model_s, "shapes": shapes, "experts": experts, "parallel": parallel, "scaling": scaling, "host": host}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="+", choices=["bf16", "fp32"], default=[FASTEST], help="their precision")
    parser.add_argument("--against", type=Path, help="for host: another built checkout, which takes turns with this")
    options = parser.parse_args()
    if options.against and not (options.against / "benchmarks/peers.py").exists():
        parser.error(f"{options.against} is not a checkout of megafp8")
    cases = CASES | {"host": partial(host, against=options.against)}
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    for case in options.cases or CASES:
        cases[case](options.rounds, options.peers)


if __name__ == "__main__":
    main()
