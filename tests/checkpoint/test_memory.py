"""Saving, loading and converting hold a few chunks more than the run does, whatever the model's size."""

import ctypes
import functools
import re
import shutil
from pathlib import Path

import pytest

from megafp8.checkpoint import lazy
from megafp8.checkpoint.restore import restore
from megafp8.formats.detect import open_checkpoint
from tests import engines
from tests.checkpoint.models import command, save
from tests.ranks import run_ranks
from tests.runs import LLAMA, layout

BOUND = 64e6  # Bytes. The larger model's embedding alone is 72 MB in FP32, and its state 480 MB.
SIZES = {
    "4M": "--hidden-size 256 --ffn-hidden-size 256 --num-layers 1 --vocab-size 7168",
    "40M": "--hidden-size 512 --ffn-hidden-size 832 --num-layers 2 --vocab-size 35200",
}


def extra_bytes(action):
    """By how much the process's resident memory rose at its highest, as Linux counts it."""

    def status(key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    lazy._spare_blocks.clear()  # Memory that was freed but kept would hide a rise.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def measure(folder, *flags):
    run, extra = engines.build(*flags), {}
    run.engine.optimizer.drain()
    for bucket in run.engine.optimizer.buckets:
        bucket.publish = lambda: None  # Every training step ends with this gather too, and gloo copies a bucket for it.
    extra["save"] = extra_bytes(lambda: save(run, folder / "ours"))
    extra["load"] = extra_bytes(lambda: restore(run.engine, open_checkpoint(str(folder / "ours")), resumes=True))
    if run.control.rank == 0:
        extra["convert"] = extra_bytes(lambda: command("convert", folder / "ours", folder / "hf", "--dtype bf16"))
        extra["convert to FP8"] = extra_bytes(
            lambda: command("convert", folder / "ours", folder / "fp8", "--dtype fp8")
        )
        extra["convert to Megatron"] = extra_bytes(
            lambda: command("convert", folder / "ours", folder / "megatron", "--to megatron")
        )
    run.control.gather(None)
    extra["resume from Megatron"] = extra_bytes(
        lambda: restore(run.engine, open_checkpoint(str(folder / "megatron")), resumes=True)
    )
    extra["import"] = extra_bytes(lambda: restore(run.engine, open_checkpoint(str(folder / "hf")), resumes=False))
    extra["import FP8"] = extra_bytes(lambda: restore(run.engine, open_checkpoint(str(folder / "fp8")), resumes=False))
    return extra


def measure_all(folder, corpus):
    flags = LLAMA, corpus, layout(sharded=True), "--bf16"
    return {size: measure(folder / size, *flags, words) for size, words in SIZES.items()}


@pytest.mark.slow
def test_extra_memory_is_bounded_on_every_rank_at_two_sizes(corpus, tmp_path):
    for size in SIZES:
        (tmp_path / size).mkdir()
    by_rank = run_ranks(2, measure_all, tmp_path, corpus)
    shutil.rmtree(tmp_path)
    for size in SIZES:
        worst = {action: max(rank[size].get(action, 0) for rank in by_rank) for action in by_rank[0][size]}
        print(size, {action: f"{count / 1e6:.0f} MB" for action, count in worst.items()})
        assert max(worst.values()) < BOUND, worst


def measure_conversions(folder, corpus):
    """Of a run, and then of its export to Megatron."""
    routes = [("ours", "hf", ""), ("ours", "fp8", "--dtype fp8"), ("ours", "megatron", "--to megatron")]
    routes += [("megatron", "again", "--to megatron"), ("fp8", "release", "--to megatron")]
    extra = {}
    for layers in 2, 24:
        sizes = f"--hidden-size 384 --ffn-hidden-size 768 --num-layers {layers} --bf16 --use-distributed-optimizer"
        (here := folder / str(layers)).mkdir()
        save(engines.build(LLAMA, corpus, sizes), here / "ours")
        for source, dest, flags in routes:
            action = functools.partial(command, "convert", here / source, here / dest, flags)
            extra.setdefault(f"{source} to {dest}", []).append(extra_bytes(action))
        shutil.rmtree(here)
    return extra


@pytest.mark.slow
def test_a_conversion_s_memory_is_flat_in_depth(corpus, tmp_path):
    """The deep model has 128 MB of weights, and twice that of moments."""
    (extra,) = run_ranks(1, measure_conversions, tmp_path, corpus)
    print({route: [f"{count / 1e6:.0f} MB" for count in counts] for route, counts in extra.items()})
    assert max(map(max, extra.values())) < BOUND, extra
