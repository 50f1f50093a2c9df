"""Time `megafp8 preprocess` against the bare tokenizer on the same cores, or see how it grows with its input.

python benchmarks/preprocess.py [--growth] [--megabytes N] [--workers N] [--rounds N] [--hf FOLDER_OR_NAME]

The text is Python's own source. Without --hf, a SentencePiece model is trained on it first. Both sides start with
the tokenizer loaded; ours also reads and parses the JSON, starts its workers and writes the files.

--growth runs the whole commands instead, on each format at --megabytes and at ten times that. It needs pyarrow.
"""

import argparse
import gzip
import hashlib
import itertools
import json
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
import tokenizers

from megafp8.config import TokenizerConfig
from megafp8.preprocess.documents import DocumentReader, InputConfig
from megafp8.preprocess.encode import OutputConfig, preprocess
from megafp8.tokenizer.tokenizers import build_tokenizer
from megafp8.tokenizer.train import sample_text, train_sentencepiece

# A child's peak includes that of the process it was forked from, so a small one in between does the measuring.
_PEAK = """import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(usage.ru_maxrss)
sys.exit(status != 0)"""


class Cost(NamedTuple):
    seconds: float
    peak_mib: float  # Of the largest process.


def documents(megabytes: float) -> list[str]:
    """Pieces of 4,000 characters, about the mean length of a web page."""
    paths = sorted(
        path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in path.parts
    )
    sources = (path.read_text("utf-8", "replace") for path in itertools.cycle(paths))
    pieces = (source[start : start + 4000] for source in sources for start in range(0, len(source), 4000))
    return list(itertools.islice(pieces, int(megabytes * 250)))


def clocks() -> np.ndarray:
    """Wall seconds, and the CPU seconds of this process and its finished children, which other jobs disturb less."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime])


def bare_seconds(config: TokenizerConfig, texts: list[str], workers: int) -> np.ndarray:
    """The library's own threaded batch call, from strings in memory to lists of ids."""
    os.environ.update(RAYON_NUM_THREADS=str(workers), TOKENIZERS_PARALLELISM="true")
    files = build_tokenizer(config).files()
    fast = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]) if "tokenizer.json" in files else None
    model = None if fast else sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
    start = clocks()
    for first in range(0, len(texts), 1000):
        batch = texts[first : first + 1000]
        _ = [row.ids for row in fast.encode_batch_fast(batch)] if fast else model.encode(batch, num_threads=workers)
    return clocks() - start


def our_seconds(config: TokenizerConfig, source: Path, workers: int) -> np.ndarray:
    tokenizer, inputs = build_tokenizer(config), InputConfig(input=(str(source),))
    start = clocks()
    preprocess(
        DocumentReader(inputs), tokenizer, inputs, OutputConfig(f"{source}.timed", True, workers), lambda _: None
    )
    return clocks() - start


def run_command(*words: object) -> Cost:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _PEAK, sys.executable, "-m", "megafp8", *map(str, words)])
    return Cost(time.perf_counter() - start, int(output.split()[-1]) / 1024)


def run_preprocess(config: TokenizerConfig, source: Path, workers: int) -> tuple[str, Cost]:
    """The digest of the command's output, and what it took."""
    prefix = source.with_name("out")
    words = ["--input", source, "--output-prefix", prefix, "--workers", workers, "--append-eod"]
    words += ["--tokenizer-type", config.tokenizer_type, "--tokenizer-model", config.tokenizer_model]
    cost = run_command("preprocess", *words)
    data = b"".join(Path(f"{prefix}_text_document{suffix}").read_bytes() for suffix in (".bin", ".idx"))
    return hashlib.sha256(data).hexdigest(), cost


def write_corpus(path: Path, texts: list[str]) -> Path:
    """In the format of the path's suffix. Tables have 1,000 rows to a group or batch, as `datasets` writes them."""
    if path.suffix in (".parquet", ".arrow"):
        import pyarrow.ipc
        import pyarrow.parquet

        table = pyarrow.table({"text": texts})
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=1000)
        else:
            with pyarrow.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, max_chunksize=1000)
    elif path.suffix == ".json":
        path.write_text(json.dumps([{"text": text} for text in texts]))
    else:
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
        path.write_bytes(gzip.compress(lines, compresslevel=1) if path.suffix == ".gz" else lines)
    return path


def compare_speed(config: TokenizerConfig, texts: list[str], folder: Path, workers: int, rounds: int) -> None:
    source = write_corpus(folder / "corpus.jsonl", texts)
    pairs = []
    for _ in range(rounds):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # No round inherits a warm word cache.
            bare = fresh.submit(bare_seconds, config, texts, workers).result()
        pairs.append((bare, our_seconds(config, source, workers)))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    bare, ours = megabytes / np.median(pairs, axis=0)[:, 0]
    ratio, cpu_ratio = np.median([first / second for first, second in pairs], axis=0)
    print(f"{config.tokenizer_type}, {workers} cores: bare {bare:.2f} MB/s, preprocess {ours:.2f} MB/s")
    print(f"ratio {ratio:.2f} (goal: 0.90 or more); by CPU time {cpu_ratio:.2f}")
    counts = sorted({1, workers, workers + 1})
    digests = {run_preprocess(config, source, count)[0] for count in counts}
    print(f"same bytes with {counts} workers: {len(digests) == 1}")


def show_growth(config: TokenizerConfig, texts: list[str], folder: Path, workers: int) -> None:
    def show(name: str, small: Cost, large: Cost) -> None:
        seconds = f"{small.seconds:.1f} s, {large.seconds:.1f} s"
        print(f"| {name} | {seconds} | {small.peak_mib:.0f} MiB, {large.peak_mib:.0f} MiB |", flush=True)

    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    print(f"At {megabytes:.0f} MB and at ten times that, with {workers} workers (goal: linear time, flat memory):")
    print("| command and input | time | largest process |\n|---|---|---|")
    digests = set()
    for suffix in (".jsonl.gz", ".json", ".parquet", ".arrow"):
        sources = [write_corpus(folder / f"{times}{suffix}", texts * times) for times in (1, 10)]
        (_, small), (digest, large) = (run_preprocess(config, source, workers) for source in sources)
        digests.add(digest)
        show(f"`preprocess`, {suffix}", small, large)
    # The sample is what takes the memory, so it is the same for both, and smaller than either.
    training = ["--sample-chars", int(megabytes * 1e6) // 2, "--vocab-size", 1024, "--output", folder / "grown.model"]
    costs = [run_command("train-tokenizer", "--input", folder / f"{times}.jsonl.gz", *training) for times in (1, 10)]
    show("`train-tokenizer`, .jsonl.gz", *costs)
    print(f"same bytes from every format: {len(digests) == 1}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--megabytes", type=float, help="20 if unset, or 8 with --growth")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hf")
    args = parser.parse_args()
    texts = documents(args.megabytes or (8 if args.growth else 20))
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "tokenizer.model")
        config = TokenizerConfig("HuggingFaceTokenizer" if args.hf else "SentencePieceTokenizer", args.hf or str(model))
        if not args.hf:
            model.write_bytes(train_sentencepiece(sample_text(texts, 4_000_000), 4096))
        if args.growth:
            show_growth(config, texts, Path(folder), args.workers)
        else:
            compare_speed(config, texts, Path(folder), args.workers, args.rounds)


if __name__ == "__main__":
    main()
