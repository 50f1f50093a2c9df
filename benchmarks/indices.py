"""Time the sample indices against numpy's shuffle of as many numbers, and a blend of many datasets.

python benchmarks/indices.py [--documents N] [--datasets N] [--samples N] [--rounds N]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from megafp8.data import blend, indices
from megafp8.data.cache import IndexCache
from megafp8.data.indexed import IndexedDataset, writing
from megafp8.data.order import Order
from megafp8.data.splits import Corpus, normalised


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_hollow_dataset(prefix: Path, documents: int) -> None:
    """Documents of 660 tokens on average, over a sparse .bin file that takes no disk."""
    lengths = np.random.default_rng(0).integers(1, 1320, documents)
    with writing(prefix, np.dtype("<u2")) as writer:
        writer.add(np.empty(0), lengths, np.arange(1, documents + 1))
    with open(f"{prefix}.bin", "ab") as data:
        data.truncate(2 * int(lengths.sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10_000_000)
    parser.add_argument("--datasets", type=int, default=100)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "hollow")
        write_hollow_dataset(prefix, args.documents)

        def build() -> None:  # From opening the files to the first sample, as a run does.
            Order(Corpus(IndexedDataset(prefix), 0, args.documents), 4096, 1234, None, IndexCache(None)).pieces(0)

        numbers = np.arange(args.documents, dtype=np.int32)
        pairs = [
            (seconds(build), seconds(lambda: np.random.RandomState(0).shuffle(numbers))) for _ in range(args.rounds)
        ]
    ours, shuffle = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(first / second for first, second in pairs)
    print(f"indices of {args.documents:,} documents: {ours:.3f} s; numpy's shuffle: {shuffle:.3f} s")
    print(f"ratio {ratio:.2f} (goal: 2 or less)")

    weights = normalised(np.random.default_rng(0).random(args.datasets).tolist())
    whole = statistics.median(seconds(lambda: blend.Blend(weights).span(0, args.samples)) for _ in range(args.rounds))
    first = seconds(lambda: blend.Blend(weights).span(0, 1024))
    language = "C++" if indices.native else "numpy"
    print(f"blend of {args.datasets} datasets in {language}: {whole:.3f} s for all {args.samples:,} samples")
    print(f"a run waits only for its first batch: {first * 1e3:.2f} ms for 1,024 samples")


if __name__ == "__main__":
    main()
