"""The second numbering of the ranks, which the routed experts use."""

import pytest
import torch

from megafp8.config.checks import checked
from megafp8.errors import UserError
from megafp8.parallel import SOLO, Grid, Group
from megafp8.parallel.grid import Uses
from tests import engines
from tests.ranks import run_ranks
from tests.runs import LLAMA, config, layout
from tests.strict import strict_transfers

EXPERTS = f"{LLAMA} --num-experts 6 --moe-ffn-hidden-size 16"


def settings(world, *flags):
    return config(*flags, "--mock-data", f"--global-batch-size {4 * world}").replace(world_size=world)


def grid_of(run, rank):
    return Grid.build(run.parallel, run.model.kv_heads, rank)


def test_ranks_count_through_etp_then_ep_then_edp_then_pp():
    grid = grid_of(settings(48, EXPERTS, layout(tp=4, pp=2, sp=True, ep=3, etp=2)), rank=39)
    assert (grid.etp.ranks, grid.ep.ranks, grid.experts.ranks) == ((38, 39), (37, 39, 41), tuple(range(36, 42)))
    assert grid.expert_data.ranks == (27, 33, 39, 45)
    assert grid.sharing(grid.expert_data) == (SOLO, grid.expert_data, SOLO)


@pytest.mark.parametrize(
    ("instances", "shards", "replicas"),
    [(1, (1, 3, 5, 7), (0,)), (2, (5, 7), (1, 5)), (4, (0,), (1, 3, 5, 7)), (8, (0,), (1, 3, 5, 7))],
)
def test_the_experts_state_is_sharded_within_the_same_neighbours(instances, shards, replicas):
    flags = EXPERTS, layout(ep=2), f"--use-megatron-fsdp --num-distributed-optimizer-instances {instances}"
    grid = grid_of(settings(8, *flags), rank=5)
    assert [group.ranks for group in grid.sharing(grid.expert_data)] == [shards, replicas, shards]


def test_groups_of_equal_ranks_share_a_communicator():
    def communicators(*flags):
        run = settings(8, *flags)
        return grid_of(run, rank=0).communicators(Uses.of(run))

    assert [communicators(EXPERTS, "--num-experts 8", layout(ep=ep)) for ep in (1, 2, 8)] == [1, 3, 1]


@pytest.mark.parametrize("size", [1, 0, 3])
def test_a_dense_model_has_no_expert_groups_whatever_the_flag_says(size):
    run = checked(settings(4, LLAMA, layout(tp=2), f"--expert-tensor-parallel-size {size}"))
    assert "--expert-tensor-parallel-size (without --num-experts)" in run.notes[-1]
    groups = [group for group in vars(grid_of(run, rank=0)).values() if isinstance(group, Group)]
    assert not {"etp", "ep", "experts", "expert_data"} & {group.name for group in groups}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LLAMA} {layout(ep=2)}", "but the model has none. Add --num-experts"),
        (f"{EXPERTS} {layout(ep=4)}", "size 4 must divide --num-experts 6.*Use one of 1, 2\\."),
        (f"{EXPERTS} {layout(ep=3)}", "which is 4. Start a multiple of 3 ranks, or use one of 1, 2\\."),
        (
            f"{EXPERTS} {layout(tp=4, sp=True, ep=2)}",
            r"size 4 \(as --tensor-model-parallel-size\).*multiple of 8 ranks, or use one of 1\.",
        ),
        (f"{EXPERTS} {layout(etp=3)}", "must divide the experts' width of 16.*Use one of 1, 2, 4\\."),
        (f"{EXPERTS} --expert-tensor-parallel-size 0", "size 0 must divide"),
        (f"{EXPERTS} {layout(tp=2)}", "needs --sequence-parallel"),
    ],
)
def test_a_layout_that_cannot_hold_the_experts_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        checked(settings(4, flags))


ROWS = [[2, 0, 3], [0, 0, 0], [1, 0, 4]]  # From each rank to each. One rank sends nothing, and gets nothing.


def rows_of(source, target):
    return (torch.arange(ROWS[source][target] * 4).view(-1, 4) + 20 * source + 60 * target).to(torch.uint8)


def exchange_rows():
    group = engines.build(LLAMA, "--mock-data --global-batch-size 6").engine.grid.world
    sent, received = ROWS[group.rank], [row[group.rank] for row in ROWS]
    for dtype in torch.float8_e4m3fn, torch.bfloat16:
        x = torch.cat([rows_of(group.rank, target) for target in range(3)])
        x = x.view(dtype) if dtype.itemsize == 1 else x.to(dtype)
        with strict_transfers():
            arrived = group.all_to_all_uneven(x, sent, x.new_empty(9, 4), received).wait()
        arrived = arrived.view(torch.uint8) if dtype.itemsize == 1 else arrived.to(torch.uint8)
        assert torch.equal(arrived, torch.cat([rows_of(source, group.rank) for source in range(3)]))


def test_rows_travel_in_uneven_and_empty_parts():
    run_ranks(3, exchange_rows)


def test_a_dry_run_counts_the_rows_that_leave():
    group = grid_of(settings(3, EXPERTS, layout(ep=3)), rank=0).experts
    x = torch.empty(8, 4, device="meta")
    assert group.all_to_all_uneven(x, ROWS[0], torch.empty_like(x), [2, 0, 1]).wait().shape == (3, 4)
    assert group.traffic.sent_bytes.total() == 3 * 4 * 4
