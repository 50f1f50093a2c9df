import numpy as np
import pytest
import torch

from megafp8.config import ParallelConfig
from megafp8.parallel import Box, Grid, Piece
from tests import engines
from tests.ranks import run_ranks
from tests.runs import GPT, layout
from tests.strict import strict_transfers


def test_ranks_count_through_tp_then_cp_then_dp_then_pp():
    sizes = dict(tensor_model_parallel_size=4, context_parallel_size=2, pipeline_model_parallel_size=3)
    grid = Grid.build(ParallelConfig(**sizes, world_size=48), kv_heads=2, rank=47)
    assert (grid.tp.ranks, grid.kv.ranks, grid.cp.ranks) == ((44, 45, 46, 47), (46, 47), (43, 47))
    assert (grid.dp.ranks, grid.data.ranks) == ((39, 47), (35, 39, 43, 47))
    assert (grid.pp.ranks, grid.ends.ranks, grid.stage.ranks) == ((15, 31, 47), (15, 47), tuple(range(32, 48)))


def test_any_range_of_a_flat_parameter_is_at_most_three_boxes_of_the_logical_tensor():
    random, whole = np.random.default_rng(0), torch.arange(9 * 11).view(9, 11)
    piece = Piece("w", (9, 11), Box((2, 3), (5, 7)), offset=4)
    local = torch.cat([torch.full((4,), -1), whole[piece.box.slices()].flatten(), torch.full((6,), -1)])
    for start, stop in np.sort(random.integers(0, len(local) + 1, (200, 2))).tolist():
        views = list(piece.views(local[start:stop], start))
        assert len(views) <= 3 and all(torch.equal(view, whole[box.slices()]) for box, view in views)
        assert sum(box.numel for box, _ in views) == (local[start:stop] >= 0).sum()


def tensor_group():
    return engines.build(GPT, "--mock-data", layout(tp=2)).engine.grid.tp


def largest_magnitudes():
    group = tensor_group()
    magnitudes = torch.tensor([[1.0, torch.nan, 5.0, torch.inf], [2.0, 3.0, -torch.nan, 0.0]][group.rank])
    group.all_reduce_amax(magnitudes).wait()
    return str(magnitudes.tolist())


def test_a_maximum_keeps_nan_from_either_rank():
    assert run_ranks(2, largest_magnitudes) == ["[2.0, nan, nan, inf]"] * 2


def misuse_buffers():
    group = tensor_group()
    with pytest.raises(AssertionError, match="contiguous"):
        group.all_reduce(torch.zeros(4, 4)[:, :2])
    with strict_transfers():
        shard, out = torch.ones(2), torch.zeros(4)
        pending = group.all_gather(shard, out)
        assert out.isnan().all() and pending.wait().tolist() == [1.0] * 4
        pending = group.all_gather(shard, out)
        shard += 1
        with pytest.raises(AssertionError, match="changed in flight"):
            pending.wait()


def test_strided_views_are_refused_and_the_strict_mode_catches_early_use():
    run_ranks(2, misuse_buffers)
