"""Start-up connects what the steps use and no more, and the planner allows for just that."""

import math
from unittest.mock import patch

import pytest
import torch

from megafp8.engine.memory import MemoryUse
from megafp8.model.sketch import Sketches
from megafp8.parallel import Grid, Group
from megafp8.parallel.grid import LARGE_ELEMENTS, Uses
from megafp8.planner.plan import COMMUNICATOR_BYTES, margin
from tests import engines
from tests.model.experts.mixtures import BIASED, SHARED
from tests.ranks import run_ranks
from tests.runs import GPT, LLAMA, config, layout

DELAYED = "--bf16 --fp8-format hybrid --fp8-recipe delayed"
FOUR = "--global-batch-size 8"
RUNS = [
    f"{LLAMA} {layout(pp=2)}",
    f"{GPT} {layout(tp=2, pp=2, sp=True)} --tp-comm-overlap",
    f"{GPT} {layout(pp=4)} --num-layers 4",
    f"{LLAMA} {layout(pp=4)} --num-layers 4",
    f"{LLAMA} {layout(tp=4)}",
    f"{LLAMA} {layout(cp=2, sharded=True)} --bf16 --grad-reduce-in-bf16",
    f"{LLAMA} {layout(tp=2, pp=2)} {DELAYED}",
    f"{LLAMA} {layout(sharded=True)} --num-distributed-optimizer-instances 2 --bf16 --grad-reduce-in-bf16 {FOUR}",
    f"{LLAMA} --use-megatron-fsdp {FOUR}",
    f"{LLAMA} {layout(tp=2, sharded=True)} --optimizer muon",
    f"{BIASED} {layout(etp=2, sharded=True)} --num-layers 1 --bf16 --grad-reduce-in-bf16 {FOUR}",
    f"{SHARED} {layout(tp=4, sp=True, ep=2, etp=1)} --num-layers 1 --use-megatron-fsdp --optimizer muon",
]


def routes_of_start_up_and_of_a_step():
    """For each run: a route is a connection, and whether they meet in pairs. Also the planner's communicators."""
    found, routes = [], set()
    count = Group._count

    def recording(group, kind, sent_bytes):
        routes.add((id(group.handle), kind in ("all_to_all", "all_to_all_uneven", "send")))
        count(group, kind, sent_bytes)

    with patch.object(Group, "_count", recording):
        for flags in RUNS:
            routes.clear()
            run = engines.build(flags, "--mock-data")
            warmed = routes.copy()
            routes.clear()
            engines.step(run)
            run.engine.optimizer.drain()
            found.append((warmed, routes.copy(), margin(run.config, MemoryUse()).nccl // COMMUNICATOR_BYTES))
    return found


@pytest.mark.slow
def test_a_step_uses_the_groups_that_were_connected_and_planned_for():
    for rank, runs in enumerate(run_ranks(4, routes_of_start_up_and_of_a_step)):
        for flags, (warmed, used, planned) in zip(RUNS, runs, strict=True):
            groups = {ranks for ranks, _ in used}
            assert used <= warmed and groups == {ranks for ranks, _ in warmed}, flags
            assert len(groups) == planned if rank == 0 else len(groups) <= planned, flags


def test_an_audit_of_experts_sums_over_connected_groups_that_reach_every_rank():
    settings = config(SHARED, layout(ep=2, sharded=True), "--num-distributed-optimizer-instances 2")
    grid = Grid.build(settings.replace(world_size=8).parallel, kv_heads=2, rank=0)
    Sketches(engines.build(SHARED, "--mock-data").engine.model.linears, torch.device("cpu")).sum_over_ranks(grid)
    used = [getattr(grid, name) for name, _ in grid.world.traffic.calls]
    assert set(used) <= set(grid.in_use(Uses.of(settings))) and math.prod(group.size for group in used) == 8


@pytest.mark.parametrize(("flags", "communicators"), [(LLAMA, 4), (GPT, 5), (f"{GPT} {DELAYED}", 6)])
def test_a_tied_embedding_and_delayed_scaling_each_cost_a_communicator(flags, communicators):
    settings = config(flags, layout(tp=2, pp=4), "--num-layers 4").replace(world_size=16)
    assert margin(settings, MemoryUse()).nccl == communicators * COMMUNICATOR_BYTES


def test_on_a_gpu_each_group_sends_a_tiny_and_a_large_message_whatever_its_size(monkeypatch):
    settings = config(GPT).replace(world_size=4096)
    grid = Grid.build(settings.parallel, kv_heads=4, rank=0)
    grid.world.handle = "a stand-in"
    sizes, zeros = set(), torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, device: zeros(*shape, device="meta"))

    def start(group, kind, sent_bytes, out, x, collective):
        sizes.add((kind, max(x.numel(), out.numel())))
        return group._dry(kind, sent_bytes, out, [])

    monkeypatch.setattr(Group, "_start", start)
    grid.connect(torch.device("cuda", 0), Uses.of(settings))
    kinds = "all_reduce", "reduce_scatter", "all_gather"
    assert sizes == {(kind, size) for kind in kinds for size in (4096, LARGE_ELEMENTS)}


def test_a_fixed_order_in_attention_s_backward_pass_is_allowed_its_copies_of_dq():
    """Eight heads of 128 at 8,192 tokens: an H100's 132 multiprocessors make 17 copies, and a B200's 148 make 19."""
    shape = GPT, "--hidden-size 1024 --num-attention-heads 8 --seq-length 8192 --micro-batch-size 1"
    free, fixed = (margin(config(*shape, flag), MemoryUse()).kernels for flag in ("", "--deterministic-mode"))
    assert fixed - free == (19 - 1) * 8192 * 1024 * 4
