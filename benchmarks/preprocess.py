"""Time `megafp8 preprocess` against the bare tokenizer on the same cores, and check its bytes and its memory.

python benchmarks/preprocess.py [--megabytes N] [--workers N] [--rounds N] [--hf FOLDER_OR_NAME]

The text is Python's own source. Without --hf, a SentencePiece model is trained on it first. Both sides start with
the tokenizer loaded; ours also reads and parses the JSON, starts its workers and writes the files.
"""

import argparse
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

import numpy as np
import sentencepiece
import tokenizers

from megafp8.config import TokenizerConfig
from megafp8.preprocess.documents import DocumentReader, InputConfig
from megafp8.preprocess.encode import OutputConfig, preprocess
from megafp8.tokenizer.tokenizers import build_tokenizer
from megafp8.tokenizer.train import sample_text, train_sentencepiece

# A child's peak includes that of the process it was forked from, so a small one in between does the measuring.
_PEAK = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"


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


def run_command(config: TokenizerConfig, source: Path, workers: int) -> tuple[str, float]:
    """The digest of the command's output, and the peak MiB of its largest process."""
    prefix = f"{source}.{workers}"
    words = ["--input", source, "--output-prefix", prefix, "--workers", str(workers), "--append-eod"]
    words += ["--tokenizer-type", config.tokenizer_type, "--tokenizer-model", config.tokenizer_model]
    output = subprocess.check_output(
        [sys.executable, "-c", _PEAK, sys.executable, "-m", "megafp8", "preprocess", *words]
    )
    data = b"".join(Path(f"{prefix}_text_document{suffix}").read_bytes() for suffix in (".bin", ".idx"))
    return hashlib.sha256(data).hexdigest(), int(output.split()[-1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=20)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hf")
    args = parser.parse_args()
    texts = documents(args.megabytes)
    with tempfile.TemporaryDirectory() as folder:
        small, large, model = (Path(folder, name) for name in ("small.jsonl", "large.jsonl", "tokenizer.model"))
        small.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        large.write_text(small.read_text() * 10)
        config = TokenizerConfig("HuggingFaceTokenizer" if args.hf else "SentencePieceTokenizer", args.hf or str(model))
        if not args.hf:
            model.write_bytes(train_sentencepiece(sample_text(texts, 4_000_000), 4096))
        pairs = []
        for _ in range(args.rounds):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # No round inherits a warm word cache.
                bare = fresh.submit(bare_seconds, config, texts, args.workers).result()
            pairs.append((bare, our_seconds(config, small, args.workers)))
        megabytes = sum(len(text.encode()) for text in texts) / 1e6
        bare, ours = megabytes / np.median(pairs, axis=0)[:, 0]
        ratio, cpu_ratio = np.median([first / second for first, second in pairs], axis=0)
        print(f"{config.tokenizer_type}, {args.workers} cores: bare {bare:.2f} MB/s, preprocess {ours:.2f} MB/s")
        print(f"ratio {ratio:.2f} (goal: 0.90 or more); by CPU time {cpu_ratio:.2f}")
        runs = {workers: run_command(config, small, workers) for workers in {1, args.workers, args.workers + 1}}
        print(f"same bytes with {sorted(runs)} workers: {len({digest for digest, _ in runs.values()}) == 1}")
        peak, tenfold = runs[args.workers][1], run_command(config, large, args.workers)[1]
        print(f"largest process: {peak:.0f} MiB, and {tenfold:.0f} MiB at ten times the input (goal: flat)")


if __name__ == "__main__":
    main()
