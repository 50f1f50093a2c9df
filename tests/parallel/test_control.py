"""Agreements among ranks, and the settings under which they connect."""

import math
import operator
import os
import resource
from unittest.mock import patch

import pytest
import torch

from megafp8.config import ParallelConfig
from megafp8.engine import runtime
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.parallel import Grid, environment
from megafp8.parallel.control import Control, _children, _parent
from megafp8.parallel.launch import connected
from megafp8.parallel.naming import ranks_text
from tests.ranks import run_ranks
from tests.runs import GPT, config

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 100, 4096])
def test_the_tree_reaches_every_rank_in_order_and_in_few_hops(size):
    def branch(rank):
        assert all(_parent(child) == rank for child in _children(rank, size))
        return [rank, *(below for child in _children(rank, size) for below in branch(child))]

    def depth(rank):
        return depth(_parent(rank)) + 1 if rank else 0

    assert branch(0) == list(range(size))
    assert max(max(depth(rank), len(_children(rank, size))) for rank in range(size)) <= math.ceil(math.log2(size))


def agree_in_every_way():
    with connected(ParallelConfig(), CPU) as control:
        rank = control.rank
        assert control.gather(rank) == [0, 1, 2, 3, 4]
        assert control.gather_on_first(-rank) == ([] if rank else [0, -1, -2, -3, -4])
        assert control.from_first({"rank": rank}) == {"rank": 0}
        assert control.reduce(str(rank), operator.add) == "01234"
        assert [control.any(rank == flagged) for flagged in range(6)] == [True] * 5 + [False]
        assert (control.first(rank - 3 if rank > 2 else None), control.first(None)) == (0, None)
        assert control.same("equal") and not control.same(rank == 3)
        with pytest.raises(DamagedCheckpoint, match="on rank 3"), control.agreed():
            if rank > 2:
                raise (DamagedCheckpoint if rank == 3 else UserError)(f"on rank {rank}")


def test_five_ranks_agree():
    run_ranks(5, agree_in_every_way)


def test_ranks_are_written_as_ranges_and_a_long_list_is_cut():
    assert [ranks_text(ranks) for ranks in ([3], [0, 1, 2, 5, 7, 8])] == ["rank 3", "ranks 0-2, 5, 7-8"]
    assert ranks_text(range(0, 4096, 8)) == "ranks 0, 8, 16, 24, 32, 40, 48, 56 and 504 more"


def settings_while_connected():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard))
    os.environ["NCCL_RUNTIME_CONNECT"] = "1"
    with connected(ParallelConfig(), CPU):
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)
        return [os.environ.get(name) for name in ("NCCL_RUNTIME_CONNECT", "NCCL_LAUNCH_ORDER_IMPLICIT", "NCCL_ALGO")]


def test_a_rank_may_open_all_the_files_it_can_and_defaults_give_way_to_the_user():
    assert run_ranks(2, settings_while_connected) == [["1", "1", None]] * 2


@pytest.mark.parametrize(
    ("served_by_torchrun", "ranks", "warns"), [(True, 512, True), (True, 64, False), (False, 512, False)]
)
def test_a_limit_that_only_the_shell_can_raise_is_named(served_by_torchrun, ranks, warns, monkeypatch, capsys):
    limits = [(1024, 65536)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", str(served_by_torchrun))
    environment.raise_file_limit(rank=0, size=ranks)
    assert ("`ulimit -n 1536` before torchrun" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("flags", "given", "expected"),
    [("", None, None), ("--deterministic-mode", None, "Ring"), ("--deterministic-mode", "Tree", "Tree")],
)
def test_deterministic_mode_fixes_nccl_s_algorithm_before_any_group_exists(flags, given, expected, capsys):
    def build(*_):
        raise LookupError(os.environ.get("NCCL_ALGO"))

    variables = patch.dict(os.environ, {"NCCL_ALGO": given} if given else {})
    with variables, patch.object(Grid, "build", build), pytest.raises(LookupError, match=str(expected)):
        runtime.make_runtime(config(GPT, flags), torch.device("cuda", 0), Control(rank=0, size=2))
    assert ("NCCL_ALGO=Tree may sum in another order" in capsys.readouterr().err) == bool(given)
