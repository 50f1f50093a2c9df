"""Time the tokenizing of conversations against the bare template and tokenizer, and see how it packs and grows.

python benchmarks/conversations.py [--conversations N] [--rounds N] [--hf FOLDER_OR_NAME]

The text is Python's docstrings. Both sides start with the tokenizer loaded, and read and parse the same file. The peer
is transformers' `apply_chat_template`, a thousand conversations at a time. Ours also finds the answers, hashes the
file, and writes and checks the cache. Memory is the peak of `megafp8 samples --sft`, on the file and on ten times it.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import transformers

from benchmarks.preprocess import run_command
from examples.sample_data import documented
from megafp8.config import TokenizerConfig
from megafp8.sft.encode import Options
from megafp8.sft.store import stored
from megafp8.tokenizer.chat import ChatTemplate
from megafp8.tokenizer.tokenizers import build_tokenizer


def write_conversations(path: Path, count: int, words: list[str]) -> Path:
    """Of one to three exchanges, with questions of 5 to 40 words and answers of 5 to 120."""
    draw = random.Random(0)

    def message(role: str, most_words: int) -> dict[str, str]:
        start = draw.randrange(len(words) - most_words)
        return {"role": role, "content": " ".join(words[start : start + draw.randint(5, most_words)])}

    with open(path, "w") as file:
        for _ in range(count):
            exchanges = [(message("user", 40), message("assistant", 120)) for _ in range(draw.randint(1, 3))]
            print(json.dumps({"messages": [*itertools.chain.from_iterable(exchanges)]}), file=file)
    return path


def bare(tokenizer: transformers.PreTrainedTokenizerBase, path: Path) -> int:
    tokens = 0
    with open(path) as file:
        while batch := [json.loads(line)["messages"] for line in itertools.islice(file, 1000)]:
            tokens += sum(map(len, tokenizer.apply_chat_template(batch)["input_ids"]))
    return tokens


def ours(template: ChatTemplate, path: Path) -> int:
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        store = stored(str(path), template, Options(skips_bad=False, cuts_at_system=False), cache)
        return int(store.entries["length"].sum())


def timed(work: Callable[[], int]) -> tuple[float, int]:
    start = time.perf_counter()
    tokens = work()
    return time.perf_counter() - start, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--conversations", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hf", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    words = " ".join(text for _, text in itertools.islice(documented(), 5000)).split()
    theirs = transformers.AutoTokenizer.from_pretrained(options.hf)
    template = ChatTemplate.of(build_tokenizer(TokenizerConfig("HuggingFaceTokenizer", options.hf)))
    with tempfile.TemporaryDirectory() as folder:
        path = write_conversations(Path(folder, "small.jsonl"), options.conversations, words)
        sides = (lambda: bare(theirs, path), lambda: ours(template, path))
        rounds = [[timed(side) for side in sides] for _ in range(options.rounds)]
        (bare_seconds, bare_tokens), (our_seconds, tokens) = (min(side) for side in zip(*rounds, strict=True))
        print(f"{options.conversations:,} conversations: {tokens:,} tokens, and {bare_tokens:,} from transformers")
        print(f"speed: {tokens / our_seconds:,.0f} tokens/s, {bare_seconds / our_seconds:.2f} of the bare template's")

        command = ["samples", "--sft", "--count", "0", "--data-cache-path", folder]
        command += ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", options.hf, "--train-data-path"]
        large = write_conversations(Path(folder, "large.jsonl"), 10 * options.conversations, words)
        for each in path, large:
            peak = run_command(*command, each, "--seq-length", 2048).peak_mib
            print(f"peak memory for {each.stat().st_size / 1e6:,.1f} MB: {peak:,.0f} MiB")
        for length in "1024", "2048", "8192":
            run = [sys.executable, "-m", "megafp8", *command, path, "--seq-length", length]
            summary = subprocess.run(run, capture_output=True, text=True, check=True).stderr
            print(f"fill at --seq-length {length}: {re.findall(r'([0-9.]+%) full', summary)[0]}")


if __name__ == "__main__":
    main()
