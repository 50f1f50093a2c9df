"""Time the sample indices against numpy's shuffle, time a blend of many datasets, and see how a start-up grows.

python benchmarks/indices.py [--documents N] [--datasets N] [--samples N] [--rounds N]
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megafp8.config import Config
from megafp8.console import size_text, table_lines
from megafp8.data import blend, indices
from megafp8.data.cache import IndexCache
from megafp8.data.corpus import Corpus
from megafp8.data.indexed import IndexedDataset, writing
from megafp8.data.loader import build_streams
from megafp8.data.order import Order
from megafp8.data.splits import normalised
from megafp8.tokenizer.tokenizers import build_tokenizer

SEQ_LENGTH, MEAN_TOKENS, BATCH = 4096, 660, 256


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_hollow_dataset(prefix: Path, documents: int) -> Path:
    """Documents of `MEAN_TOKENS` on average, over a sparse .bin file that takes no disk."""
    lengths = np.random.default_rng(0).integers(1, 2 * MEAN_TOKENS, documents)
    with writing(prefix, np.dtype("<u2")) as writer:
        writer.add(np.empty(0), lengths, np.arange(1, documents + 1))
    with open(f"{prefix}.bin", "ab") as data:
        data.truncate(2 * int(lengths.sum()))
    return prefix


def compare_with_numpy(prefix: Path, documents: int, rounds: int) -> None:
    def build() -> None:  # From opening the files to the first sample.
        order = Order(Corpus(IndexedDataset(prefix), 0, documents), SEQ_LENGTH, 1234, None, IndexCache(None))
        order.prepare()
        order.pieces(0)

    numbers = np.arange(documents, dtype=np.int32)
    pairs = [(seconds(build), seconds(lambda: np.random.RandomState(0).shuffle(numbers))) for _ in range(rounds)]
    ours, shuffle = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(first / second for first, second in pairs)
    print(f"indices of {documents:,} documents: {ours:.3f} s; numpy's shuffle: {shuffle:.3f} s")
    print(f"ratio {ratio:.2f} (goal: 2 or less)")


def time_blend(datasets: int, samples: int, rounds: int) -> None:
    weights = normalised(np.random.default_rng(0).random(datasets).tolist())
    whole = statistics.median(seconds(lambda: blend.Blend(weights).span(0, samples)) for _ in range(rounds))
    first = seconds(lambda: blend.Blend(weights).span(0, 1024))
    language = "C++" if indices.native else "numpy"
    print(f"blend of {datasets} datasets in {language}: {whole:.3f} s for all {samples:,} samples")
    print(f"a run waits only for its first batch: {first * 1e3:.2f} ms for 1,024 samples")


class Start(NamedTuple):
    seconds: float  # To build the streams.
    batch_seconds: float
    peak_bytes: int  # Above the process's size before. The mapped .idx file counts, though a node holds it once.
    index_bytes: int


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text()).group(1))


def start(prefix: Path, samples: int) -> Start:
    flags = f"--tokenizer-type NullTokenizer --vocab-size 2 --seq-length {SEQ_LENGTH} --micro-batch-size 1"
    config = Config.from_args(
        [*flags.split(), "--eval-iters", "0", "--train-samples", samples, "--train-data-path", prefix]
    )
    before, began = resident_bytes("VmRSS"), time.perf_counter()
    streams = build_streams(config, build_tokenizer(config.tokenizer), None, {})
    took, peak = time.perf_counter() - began, resident_bytes("VmHWM") - before
    batch = seconds(lambda: streams.train.microbatches(0, BATCH, 0))
    streams.close()
    return Start(took, batch, peak, streams.train.samples.order.index_bytes)


def show_growth(small: Path, large: Path, documents: int, rounds: int) -> None:
    """`small` has so many documents, and the usual run reads nearly all of them once. Each start is a new process."""
    samples = int(0.99 * documents * MEAN_TOKENS / SEQ_LENGTH)
    rows = [["corpus, run", "documents", "samples", "start-up", f"{BATCH} samples", "peak memory", "indices"]]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for size, length in ((1, 1), (1, 10), (10, 1), (10, 10)):
            starts = [pool.submit(start, large if size > 1 else small, length * samples) for _ in range(rounds)]
            typical = Start(*map(statistics.median, zip(*(each.result() for each in starts), strict=True)))
            counts = [f"{size * documents:,}", f"{length * samples:,}"]
            times = [f"{typical.seconds:.2f} s", f"{typical.batch_seconds * 1e3:.0f} ms"]
            sizes = [size_text(typical.peak_bytes), size_text(typical.index_bytes)]
            rows.append([f"{size}x, {length}x", *counts, *times, *sizes])
    print(*table_lines(rows, justify="right"), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10_000_000, help="Growth is from a tenth of these.")
    parser.add_argument("--datasets", type=int, default=100)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        large = write_hollow_dataset(Path(folder, "large"), args.documents)
        small = write_hollow_dataset(Path(folder, "small"), args.documents // 10)
        compare_with_numpy(large, args.documents, args.rounds)
        time_blend(args.datasets, args.samples, args.rounds)
        show_growth(small, large, args.documents // 10, args.rounds)


if __name__ == "__main__":
    main()
