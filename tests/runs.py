"""Small models, and ways to train them and look at the results."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import megafp8
import megafp8.cli
from megafp8.formats.detect import open_checkpoint
from megafp8.parallel import Box
from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
SIZES = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --init-method-std 0.1
    --micro-batch-size 2 --global-batch-size 4 --train-iters 4 --lr 3e-3 --eval-iters 0 --device cpu
    --tokenizer-type NullTokenizer --vocab-size 67 --hidden-dropout 0 --attention-dropout 0"""
GPT = f"{SIZES} --ffn-hidden-size 48"
LLAMA = f"""{GPT} --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 2"""
EVERYTHING = "--offload optimizer activations gradients weights"


def words(*flags):
    """Strings are split at spaces; paths and numbers are one word each. A later flag overrides an earlier one."""
    return [word for part in flags for word in (part.split() if isinstance(part, str) else [str(part)])]


def config(*flags):
    return megafp8.Config.from_args(words(*flags))


def train(*flags, ranks=1):
    """Train, in this process or on forked ranks."""
    if ranks == 1:
        megafp8.train(config(*flags))
    else:
        run_ranks(ranks, train, *flags)


def rows(path, kind="train"):
    return [row for row in map(json.loads, Path(path).read_text().splitlines()) if row["kind"] == kind]


def stored_state(path, step=None, moments=True):
    """A checkpoint's weights, and its moments, as whole FP32 tensors."""
    checkpoint = open_checkpoint(str(path), step)
    shapes = checkpoint.shapes()
    names = [*shapes, *(name for names in checkpoint.state_names().values() for name in names if moments)]
    return {name: checkpoint.read(name, Box.whole(shapes[name.rpartition("/")[2]])).float() for name in names}


def assert_identical(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def relative_error(ours, theirs):
    """In the L2 norm, of one tensor or of a dictionary of them taken together."""
    if isinstance(theirs, dict):
        ours, theirs = (torch.cat([each[name].flatten() for name in theirs]) for each in (ours, theirs))
    ours, theirs = ours.detach().double(), theirs.detach().double()
    return float((ours - theirs).norm() / theirs.norm())


def write_corpus(folder):
    """A dataset for the models above: short documents of counting with noise. Returns its prefix."""
    random = np.random.default_rng(0)
    with open(folder / "corpus.jsonl", "w") as file:
        for length in random.integers(1, 30, 600):
            tokens = (random.integers(66) + np.cumsum(random.choice([1, 1, 1, 2], length))) % 66
            print(json.dumps({"text": " ".join(map(str, tokens))}), file=file)
    flags = "--tokenizer-type NullTokenizer --vocab-size 67 --append-eod --workers 1"
    megafp8.cli.main(words("preprocess --input", folder / "corpus.jsonl", "--output-prefix", folder / "corpus", flags))
    return folder / "corpus_text_document"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_command(ranks, *flags, launcher=""):
    """The real launcher on loopback. It is slow to start, so most tests use `train` instead."""
    rendezvous = f"--master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {ranks} {launcher}"
    return words(Path(sys.executable), "-m torch.distributed.run", rendezvous, ROOT / "pretrain_gpt.py", *flags)


def run_command(command, **options):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, **{"env": environment, "timeout": 300, **options}, capture_output=True, text=True)


def layout(tp=1, cp=1, pp=1, virtual=1, sp=False, sharded=False, ep=1, etp=None):
    """The flags of a layout. Ranks beyond its product are data-parallel."""
    sizes = f"--tensor-model-parallel-size {tp} --context-parallel-size {cp} --pipeline-model-parallel-size {pp}"
    extras = {
        f"--num-virtual-stages-per-pipeline-rank {virtual}": virtual > 1,
        "--sequence-parallel": sp,
        f"--expert-model-parallel-size {ep}": ep > 1,
        f"--expert-tensor-parallel-size {etp}": etp,
        "--use-distributed-optimizer --ddp-bucket-size 3000": sharded,
    }
    return " ".join([sizes, *(flags for flags, wanted in extras.items() if wanted)])
