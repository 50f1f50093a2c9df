"""How long the planner takes, how its estimates compare with published speeds, and the tables of what fits where.

python benchmarks/planning.py time [--rounds N]
python benchmarks/planning.py published
python benchmarks/planning.py fits [--models NAME ...]
python benchmarks/planning.py small-cards
"""

import argparse
import contextlib
import io
import json
import statistics
import subprocess
import sys
import time
from typing import Any

from megafp8.cli.plan import main as plan_main

STATE = "--use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"
FP8 = "--fp8-format hybrid"
LLAMA_405B = f"""--model llama3-405b --gpus 1024 --global-batch-size 2048 {FP8} --use-distributed-optimizer
    --tensor-model-parallel-size 8 --sequence-parallel --pipeline-model-parallel-size 16
    --num-virtual-stages-per-pipeline-rank 4
    --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"""
TIMED = {
    "a plan for 405B on 1,024 GPUs": (LLAMA_405B, 10),
    "a search for 70B on 64 GPUs": ("--model llama3-70b --gpus 64 --search", 60),
}

# llmq's micro-batch sizes are not published with its figures. These are ones that fit here.
QWEN = "--add-qkv-bias --num-layers 28 --seq-length 1024 --global-batch-size 512"
QWEN_1_5B = f"""--model llama3-1b {QWEN} --hidden-size 1536 --num-attention-heads 12 --num-query-groups 2
    --ffn-hidden-size 8960 --vocab-size 151936 --micro-batch-size 16 --grad-reduce-in-bf16"""
QWEN_7B = f"""--model llama3-8b {QWEN} --hidden-size 3584 --num-attention-heads 28 --num-query-groups 4
    --ffn-hidden-size 18944 --vocab-size 152064 --micro-batch-size 4 {STATE} --fp8-activations"""
LLAMA_8B = f"--model llama3-8b --gpus 8 --global-batch-size 128 {FP8} --use-distributed-optimizer --grad-reduce-in-bf16"
PUBLISHED = [  # Tokens a second on each H100.
    ("Qwen2.5-1.5B, BF16, one GPU", "llmq", 58_900, QWEN_1_5B),
    ("Qwen2.5-1.5B, FP8, one GPU", "llmq", 73_000, f"{QWEN_1_5B} {FP8}"),
    ("Qwen2.5-7B, BF16, one GPU", "llmq", 13_800, QWEN_7B),
    ("Qwen2.5-7B, FP8, one GPU", "llmq", 19_100, f"{QWEN_7B} {FP8}"),
    ("Llama-3-8B, FP8, eight GPUs", "Megatron-Bridge", 14_451, LLAMA_8B),
    ("Llama-2-7B, FP8, one GPU, micro-batch 1", "COAT", 5_906, f"--model llama2-7b --seq-length 2048 {FP8} {STATE}"),
]
MEGATRON_SIZES = {  # Megatron-LM reports 41 to 49% of the BF16 peak, over models of 1.7B to 462B.
    "GPT-3 2.7B, BF16, 64 GPUs": "--model gpt3-2.7b --gpus 64 --micro-batch-size 4 --global-batch-size 512",
    "GPT-3 175B, BF16, 1,024 GPUs": """--model gpt3-175b --gpus 1024 --global-batch-size 1536 --sequence-parallel
        --tensor-model-parallel-size 8 --pipeline-model-parallel-size 8 --num-virtual-stages-per-pipeline-rank 4""",
}
MODELS = ["gpt2-xl", "llama3-3b", "llama2-7b", "llama3-8b", "llama2-13b", "llama3-70b"]
SAVINGS = {"BF16": "", "FP8": FP8, "+ BF16 gradients, FP8 moments": f"{FP8} {STATE}"}
SAVINGS["+ full recomputation"] = f"{FP8} {STATE} --recompute-granularity full"
STEP, EVERYTHING = "--seq-length 4096 --global-batch-size 128", "optimizer activations gradients weights"
RECOMPUTATIONS = {
    "full": "--recompute-granularity full",
    "selective": "--recompute-granularity selective --recompute-modules core_attn mlp",
    "nothing": "",
}
ON_HOST, FULL = f"{FP8} --offload {EVERYTHING}", RECOMPUTATIONS["full"]
SMALL_CARDS = {
    "Llama-2-13B on one RTX 4090": f"--model llama2-13b --gpu rtx4090 {ON_HOST} --micro-batch-size 8",
    "Llama-3-70B on one H100": f"--model llama3-70b {ON_HOST} {FULL} --micro-batch-size 16",
    "Llama-2-13B on four A6000s": f"""--model llama2-13b --gpu a6000 --gpus 4 --use-megatron-fsdp {FULL}
        --micro-batch-size 4""",
}
OFFLOADS = [  # Each with the largest micro-batch that fits, among the powers of two.
    (EVERYTHING, "selective", 32),
    (EVERYTHING, "full", 32),
    (EVERYTHING, "nothing", 32),
    ("optimizer gradients weights", "nothing", 4),
]


def planned(flags: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        plan_main([*flags.split(), "--json"])
    return json.loads(out.getvalue())


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def timings(rounds: int) -> None:
    header("task", "seconds", "`import torch`", "ratio", "goal")
    for task, (flags, goal) in TIMED.items():
        pairs = [
            (seconds("-m", "megafp8", "plan", *flags.split()), seconds("-c", "import torch")) for _ in range(rounds)
        ]
        ours, peer = (statistics.median(times) for times in zip(*pairs, strict=True))
        row(task, f"{ours:.1f}", f"{peer:.2f}", f"{ours / peer:.1f}", f"under {goal}")


def published() -> None:
    header("run", "published by", "published tokens/s a GPU", "estimate", "error")
    for run, source, speed, flags in PUBLISHED:
        plan = planned(flags)
        assert plan["fits"], run
        ours = plan["estimated_tokens_per_second"] / plan["gpus"]
        row(run, source, f"{speed:,}", f"{ours:,.0f}", f"{ours / speed - 1:+.0%}")
    for run, flags in MEGATRON_SIZES.items():
        plan = planned(f"{flags} --use-distributed-optimizer")
        assert plan["fits"], run
        ours = plan["estimated_utilisation"]
        error = f"{ours / 0.49 - 1:+.0%} to {ours / 0.41 - 1:+.0%}"
        row(run, "Megatron-LM", "41–49% of peak", f"{ours:.0%}", error)  # noqa: RUF001


def fits(models: list[str]) -> None:
    header("model", *SAVINGS)
    for model in models:
        plans = (planned(f"--model {model} --global-batch-size 64 {flags}") for flags in SAVINGS.values())
        row(model, *(f"{(plan['peak_bytes'] + plan['margin_bytes']) / 1e9:.1f}" for plan in plans))


def small_cards() -> None:
    header("run", "needs, GB", "of the card", "host, GB", "estimated tokens/s")
    for run, flags in SMALL_CARDS.items():
        plan = planned(f"{STEP} {STATE} {flags}")
        needed = plan["peak_bytes"] + plan["margin_bytes"]
        sizes = f"{needed / 1e9:.1f}", f"{needed / plan['gpu_memory_bytes']:.0%}", f"{plan['host_bytes'] / 1e9:.0f}"
        row(run, *sizes, f"{plan['estimated_tokens_per_second']:,.0f}")
    header("offloaded", "recomputed", "micro-batch", "tokens/s", "with all on the card", "ratio")
    for offload, recomputation, size in OFFLOADS:
        flags = f"--model llama2-13b {STEP} {STATE} {FP8} {RECOMPUTATIONS[recomputation]} --micro-batch-size {size}"
        ours, peer = planned(f"{flags} --offload {offload}"), planned(f"{flags} --fp8-weight-cache --gpu-memory 9999")
        assert ours["fits"], flags
        speeds = [plan["estimated_tokens_per_second"] for plan in (ours, peer)]
        row(offload, recomputation, size, *(f"{speed:,.0f}" for speed in speeds), f"{speeds[0] / speeds[1]:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["time", "published", "fits", "small-cards"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=MODELS)
    args = parser.parse_args()
    if args.what == "time":
        timings(args.rounds)
    elif args.what == "fits":
        fits(args.models)
    else:
        {"published": published, "small-cards": small_cards}[args.what]()


if __name__ == "__main__":
    main()
