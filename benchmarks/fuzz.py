"""Feed our parsers mutated copies of our own files.

python benchmarks/fuzz.py [TARGET ...] [--seconds N] [--seed N] [--keep DIR]

Each case runs in a process of its own, under limits on time and memory. It must succeed, or end in one short
`UserError`. Anything else is a finding: another exception, a warning, a signal, a spin, or a result that should have
been the clean file's and is not. Case N of a seed is the same on every machine. The exit status is 1 after a finding.
"""

import argparse
import collections
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import struct
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import megafp8
from megafp8.checkpoint import manifest
from megafp8.config import Config
from megafp8.data.indexed import describe, writing
from megafp8.data.loader import build_streams
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.parallel import Box
from megafp8.tokenizer.tokenizers import build_tokenizer

# The largest mutants are valid blends of 5,000 datasets, which take about half of these seconds.
CPU_SECONDS = 20
WALL_SECONDS = 120  # For a case that waits for something. Far more, so that a busy machine makes no findings.
CASE_BYTES = 1 << 30  # Of address space, above what the process has when the case starts.
MESSAGE_CHARS = 10_000

EDGES = [0, 1, 2**7, 2**8 - 1, 2**15, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
PUNCTUATION = [*"[]{}\"'#\\~/.,:;*$%- \t\r\n\0\x1b\ufeff\u2028é", "\\ud800", "\\u0000", "~x", "../"]
VALUES = ["0", "-1", "1e308", "1e-320", "1e999", "9" * 20, "9" * 400, "nan", "NaN", "null", "true", "[]", "{}", '""']

_RUN = "--tokenizer-type NullTokenizer --vocab-size 20 --mock-data --train-iters 3 --eval-iters 0 --device cpu"
_STEP = Path("run/iter_0000001")


class Target(NamedTuple):
    """Both functions run in an empty folder of the target's own."""

    make: Callable[[], list[Path]]  # Writes clean files, and returns those to mutate.
    read: Callable[[], object]  # Reads them as the product does.
    exact: bool = False  # Whether a read that succeeds must give what the clean files give.


# The targets.


def write_datasets() -> None:
    for prefix, first in (("web", 0), ("code", 500)):
        lengths = np.arange(40) % 7
        with writing(prefix, np.dtype("<u2")) as writer:
            writer.add(first + np.arange(lengths.sum()), lengths, np.arange(1, 41))


def written(name: str, text: str) -> list[Path]:
    write_datasets()
    Path(name).write_text(text)
    return [Path(name)]


def first_samples(*flags: str) -> list[list[int]]:
    sizes = "--seq-length 4 --micro-batch-size 1 --train-samples 60 --eval-iters 1"
    config = Config.from_args([*f"--tokenizer-type NullTokenizer --vocab-size 1000 {sizes}".split(), *flags])
    with contextlib.closing(build_streams(config, build_tokenizer(config.tokenizer), None, {})) as streams:
        return [streams.train.sample(position).tokens[0].tolist() for position in range(60)]


def make_index() -> list[Path]:
    write_datasets()
    return [Path("web.idx")]


def read_index() -> object:
    samples = first_samples("--data-path", "web", "--split", "3,1")
    return samples, describe("web", verify=True)["tokens"]


def read_flag(flag: str, *others: str) -> object:
    words = os.fsdecode(Path("words").read_bytes()).replace("\0", "").split(" ")  # No command line holds a NUL.
    return first_samples(*others, flag, *words)


def make_cache() -> list[Path]:
    write_datasets()
    read_cache()
    return sorted(Path("cache").glob("*.index"))


def read_cache() -> object:
    try:
        return first_samples("--data-path", "web", "--split", "3,1", "--data-cache-path", "cache")
    except UserError as error:
        raise AssertionError("A damaged entry must only be built again.") from error


def make_checkpoint() -> list[Path]:
    model = "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 4 --micro-batch-size 1 --lr 1e-3"
    with contextlib.redirect_stdout(io.StringIO()):
        megafp8.train(Config.from_args(f"{model} {_RUN} --save run --exit-interval 1".split()))
    return [_STEP / manifest.NAME, _STEP / manifest.HISTORY]


def read_checkpoint() -> object:
    checkpoint = open_checkpoint("run")
    weights = {name: checkpoint.read(name, Box.whole(shape)).tolist() for name, shape in checkpoint.shapes().items()}
    return checkpoint.verify(), weights, checkpoint.progress, checkpoint.history, manifest.stored_history(_STEP)


def make_content() -> list[Path]:
    """What the checksum covers, as a faulty writer or a user's script might leave it. It is signed again when read."""
    make_checkpoint()
    Path("content.json").write_text(json.dumps(manifest.read(_STEP)))
    return [Path("content.json")]


def resume_from_content() -> object:
    try:
        signed = manifest.encode(dict(json.loads(Path("content.json").read_bytes())))
    except (ValueError, TypeError, RecursionError):
        raise UserError("No JSON object is left to sign.") from None
    (_STEP / manifest.NAME).write_bytes(signed)
    read_checkpoint()
    sizes = "--use-checkpoint-args --seq-length 4 --micro-batch-size 1 --lr 1e-3"
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return megafp8.train(Config.from_args(f"{sizes} {_RUN} --load run --exit-interval 1".split())).iteration


TARGETS = {
    "idx": Target(make_index, read_index, exact=True),
    "blend": Target(lambda: written("words", "0.7 web 0.3 code"), lambda: read_flag("--data-path", "--split", "3,1")),
    "split": Target(lambda: written("words", "70,20,10"), lambda: read_flag("--split", "--data-path", "web")),
    "blend-file": Target(
        lambda: written("blend.txt", '# Stage 1\n0.7 web \\\n0.3 "code"  # New\n'),
        lambda: first_samples("--data-args-path", "blend.txt", "--split", "3,1"),
    ),
    "blend-json": Target(
        lambda: written("blend.json", json.dumps({"train": [7, "web", "3", "code"], "valid": "web", "test": None})),
        lambda: first_samples("--per-split-data-args-path", "blend.json"),
    ),
    "cache": Target(make_cache, read_cache, exact=True),
    "manifest": Target(make_checkpoint, read_checkpoint, exact=True),
    "signed-manifest": Target(make_content, resume_from_content),
}


# The fuzzer.


def mutated(data: bytes, rng: random.Random) -> bytes:
    """One to three edits. Half of them fall near the start, where headers are."""
    for _ in range(rng.choice([1, 1, 2, 3])):
        start = rng.randint(0, min(len(data), 64) if rng.random() < 0.5 else len(data))
        end = min(start + rng.choice([0, 1, 1, 2, 4, 8, 32]), len(data))
        match rng.choice(["flip", "number", "cut", "drop", "repeat", "punctuation", "value"]):
            case "flip":
                new = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:end])
            case "number":
                new = struct.pack("<Q", rng.choice(EDGES))[: rng.choice([1, 4, 8])]
                end = start + len(new)
            case "cut":
                new, end = b"", len(data)
            case "drop":
                new = b""
            case "repeat":
                new = data[start:end] * rng.choice([2, 3, 300, 5000])
            case "punctuation":
                new = rng.choice(PUNCTUATION).encode() * rng.choice([1, 1, 1, 2, 5000])
            case _:  # In place of the word or number that stands here.
                while start and data[start - 1 : start].replace(b".", b"0").isalnum():
                    start -= 1
                while data[end : end + 1].replace(b".", b"0").isalnum():
                    end += 1
                new = rng.choice(VALUES).encode()
        data = data[:start] + new + data[end:]
    return data


class Outcome(NamedTuple):
    kind: str  # "read", "refused" or "finding".
    cause: str = ""  # Findings with the same cause are reported once.


def read_under_limits(target: Target, clean: object, results: Connection) -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + CASE_BYTES, in_use + CASE_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))  # A spin ends in SIGXCPU.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("error", RuntimeWarning)  # Such as numpy's on overflow.
    try:
        result = target.read()
        outcome = Outcome("finding", "another result") if target.exact and result != clean else Outcome("read")
    except UserError as error:
        outcome = Outcome("finding", "a long message") if len(str(error)) > MESSAGE_CHARS else Outcome("refused")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = next((frame for frame in reversed(frames) if f"megafp8{os.sep}" in frame.filename), frames[-1])
        outcome = Outcome("finding", f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}")
    results.send(outcome)


def tried(target: Target, clean: object) -> Outcome:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with receiver, sender:
        process = context.Process(target=read_under_limits, args=(target, clean, sender))
        process.start()
        process.join(WALL_SECONDS)
        if process.exitcode is None:
            process.kill()
            process.join()
            return Outcome("finding", f"no answer in {WALL_SECONDS} s")
        if process.exitcode < 0:
            return Outcome("finding", signal.Signals(-process.exitcode).name)
        return receiver.recv() if receiver.poll() else Outcome("finding", f"exit status {process.exitcode}")


def cases(target: Target, seed: int) -> Iterator[tuple[Path, bytes, Outcome]]:
    """Without end, in the current folder: the file, what it held, and what came of that."""
    originals = {path: path.read_bytes() for path in target.make()}
    clean = target.read()
    for number in itertools.count():
        rng = random.Random(f"{seed} {number}")
        path = rng.choice(list(originals))
        data = mutated(originals[path], rng)
        path.write_bytes(data)
        outcome = tried(target, clean)
        path.write_bytes(originals[path])
        yield path, data, outcome


def fuzz(name: str, seconds: float, seed: int, keep: Path | None) -> int:
    """Returns the number of findings."""
    counts: collections.Counter[str] = collections.Counter()
    causes = set()
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for number, (path, data, outcome) in enumerate(cases(TARGETS[name], seed)):
            counts[outcome.kind] += 1
            if outcome.kind == "finding" and outcome.cause not in causes:
                causes.add(outcome.cause)
                print(f"  {name}, case {number}: {outcome.cause}. {path} began {data[:120]!r}", flush=True)
                if keep:
                    copy = shutil.copytree(folder, keep / f"{name}-{seed}-{number}", dirs_exist_ok=True)
                    (copy / path).write_bytes(data)
            if time.monotonic() > deadline:
                break
    print(
        f"{name}: {counts.total():,} cases, {counts['read']:,} read, {counts['refused']:,} refused, "
        f"{counts['finding']:,} findings",
        flush=True,
    )
    return counts["finding"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"Of {', '.join(TARGETS)}; all if none.")
    parser.add_argument("--seconds", type=float, default=120, help="For each target.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=lambda word: Path(word).resolve(), help="Folder for each finding's files.")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)  # A pool of threads would not survive the fork of a case.
    findings = [fuzz(name, args.seconds, args.seed, args.keep) for name in args.targets or TARGETS]
    sys.exit(1 if any(findings) else 0)


if __name__ == "__main__":
    main()
