"""Time and peak memory of `megafp8 report` on a long run's metrics, and on one ten times as long.

python benchmarks/report.py [--steps N] [--sources N]

Each figure is of a fresh process, with its start-up. The peer only parses each line with `json.loads`.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PEER = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
ALLOWED_MEMORY_GROWTH = 1.25


def rows(steps: int, sources: int) -> Iterator[dict[str, Any]]:
    """A run that saves and evaluates every 1,000 steps, and resumes 500 steps back with a change every 20,000."""
    noise = random.Random(0)

    def train(step: int) -> dict[str, Any]:
        seconds = noise.gauss(2, 0.05)
        return dict(
            kind="train",
            iteration=step,
            lm_loss=2 + 9 / step**0.3 + noise.gauss(0, 0.03),
            grad_norm=noise.lognormvariate(-1, 0.2),
            learning_rate=3e-4 * (1 - step / steps),
            consumed_samples=step * 1024,
            consumed_tokens=step * 2**22,
            step_seconds=seconds,
            tokens_per_second=2**22 / seconds,
        )

    for step in range(1, steps + 1):
        yield train(step)
        if step % 1000 == 0:
            loss = 2.05 + 9 / step**0.3
            by_source = {f"data/part{number}": loss + noise.gauss(0, 0.1) for number in range(sources)}
            yield dict(kind="valid", iteration=step, lm_loss=loss, sources=by_source)
            yield dict(kind="event", iteration=step, event="save", reason="--save-interval")
            for layer in range(32):
                shares = dict(underflow=noise.random() / 100, saturated=noise.random() / 1e4)
                yield dict(kind="fp8", iteration=step, layer=layer, tensor="qkv.input", amax=3.5, **shares)
        if step % 20_000 == 0:
            yield from map(train, range(step + 1, step + 501))
            yield dict(kind="config", iteration=step, flags={"seed": step})
            yield dict(kind="event", iteration=step, event="resume", reason="")
            yield dict(kind="event", iteration=step, event="change", changes=[f"--seed: {step - 20_000} -> {step}"])


def measured(*arguments: str) -> tuple[float, float]:
    """Python's seconds and peak resident megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} ended with status {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="of the shorter run")
    parser.add_argument("--sources", type=int, default=0, help="datasets with a loss of their own at each evaluation")
    options = parser.parse_args()
    peaks = []
    print(f"{'steps':>10} {'file MB':>8} {'seconds':>8} {'peer s':>7} {'peak MB':>8} {'page kB':>8}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "metrics.jsonl")
        for steps in options.steps, 10 * options.steps:
            with open(path, "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows(steps, options.sources))
            seconds, peak = measured("-m", "megafp8", "report", str(path))
            peer_seconds, _ = measured("-c", PEER, str(path))
            file_mb, page_kb = path.stat().st_size / 1e6, path.with_suffix(".html").stat().st_size / 1e3
            print(f"{steps:10,} {file_mb:8.0f} {seconds:8.1f} {peer_seconds:7.1f} {peak:8.0f} {page_kb:8.0f}")
            peaks.append(peak)
    if peaks[1] > ALLOWED_MEMORY_GROWTH * peaks[0]:
        sys.exit("The memory grows with the run.")


if __name__ == "__main__":
    main()
