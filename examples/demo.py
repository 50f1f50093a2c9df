"""From text to a small Llama trained in FP8 on two ranks, with the commands that a real run uses.

python examples/demo.py FOLDER [FLAGS]
"""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from sample_data import documented

ROOT = Path(__file__).resolve().parent.parent
TOKENIZER = "--tokenizer-type SentencePieceTokenizer --tokenizer-model tokenizer.model"
TRAINING = f"""
    --num-layers 3 --hidden-size 128 --num-attention-heads 4 --ffn-hidden-size 384 --seq-length 64
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --hidden-dropout 0 --attention-dropout 0 --bf16 --fp8-format hybrid --fp8-weight-cache
    --use-distributed-optimizer --micro-batch-size 8 --global-batch-size 16 --train-iters 900 --adam-beta2 0.95
    --lr 4e-3 --min-lr 2e-4 --lr-warmup-iters 50 --lr-decay-style cosine
    --data-path docstrings_text_document --split 94,3,3 {TOKENIZER}
    --log-interval 100 --eval-interval 300 --eval-iters 8 --save model --metrics-file metrics.jsonl"""
OUTPUTS = ("model", "metrics.jsonl", "tokenizer.model")


def run(*words: str) -> None:
    """Run one of the environment's programs, and show the command."""
    print(f"\n$ {shlex.join(words)}", flush=True)
    module = {"torchrun": "torch.distributed.run"}.get(words[0], words[0])
    if status := subprocess.run([sys.executable, "-m", module, *words[1:]]).returncode:
        sys.exit(status)


def unigram_entropy() -> float:
    """The loss of a model that knows only how common each token is."""
    counts = np.unique(np.fromfile("docstrings_text_document.bin", dtype=np.uint16), return_counts=True)[1]
    return float(-(counts * np.log(counts / counts.sum())).sum() / counts.sum())


def main(folder: str, *flags: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    if Path("docstrings.jsonl").exists():  # Start over, in a folder that an earlier demo made.
        for old in map(Path, OUTPUTS):
            shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
    texts = sorted({text for _, text in documented()})
    np.random.default_rng(0).shuffle(texts)  # The held-out splits are the end of the file.
    Path("docstrings.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    run(*shlex.split("megafp8 train-tokenizer --input docstrings.jsonl --vocab-size 1024 --output tokenizer.model"))
    run(*f"megafp8 preprocess --input docstrings.jsonl --output-prefix docstrings --append-eod {TOKENIZER}".split())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        launcher = f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {probe.getsockname()[1]}"
    os.environ.setdefault("OMP_NUM_THREADS", str(min(4, max(1, (os.cpu_count() or 1) // 2))))
    shared_card = ["--distributed-backend", "gloo"] if torch.cuda.device_count() == 1 else []
    run(*launcher.split(), os.path.relpath(ROOT / "pretrain_gpt.py"), *TRAINING.split(), *shared_card, *flags)
    run("megafp8", "generate", "model", "--prompt", "Return the", "--temperature", "0.6")

    rows = [json.loads(line) for line in Path("metrics.jsonl").read_text().splitlines()]
    first, test = (next(row["lm_loss"] for row in rows if row["kind"] == kind) for kind in ("train", "test"))
    print(f"\nThe loss fell from {first:.2f} to {test:.2f} on held-out text.", end=" ")
    print(f"Token counts alone give {unigram_entropy():.2f}. The model is in {Path(folder, 'model')}.")


if __name__ == "__main__":
    main(*sys.argv[1:] or ["demo"])
