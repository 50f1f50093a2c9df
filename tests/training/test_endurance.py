"""Short versions of the chaos and endurance benchmarks, and the guards' count of host reads."""

import sys
from collections import Counter

import pytest
from torch.overrides import TorchFunctionMode

from benchmarks import chaos, endurance
from tests.ranks import run_ranks
from tests.runs import train
from tests.training.faults import TINY, resumable

pytestmark = pytest.mark.slow


def test_a_run_that_meets_every_kind_of_fault_ends_as_an_unbroken_one(tmp_path):
    faults = [
        chaos.Fault("kill one", "a save", 2, 2),
        chaos.Fault("requeue", "a step", 0, 2),
        chaos.Fault("join", "start-up", 1, 1),
        chaos.Fault("kill all", "a step", 1, 5),
        chaos.Fault("terminate", "an evaluation", 3, 1),
        chaos.Fault("freeze", "a step", 2, 2),
        chaos.Fault("fail a write", "a save", 1, 1),
    ]
    assert chaos.differences(tmp_path, faults, steps=28) == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_piles_up(tmp_path):
    first, last = endurance.watch(300, tmp_path).values()
    assert (last.files, last.threads) == (first.files, first.threads)
    assert last.objects - first.objects < 100  # One for every other step would be seen.


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__format__"):
            self.counts[func.__name__] += 1
        return func(*args, **kwargs or {})


def reads_of_ten_more_steps(folder, *flags):
    counts = []
    for steps in (1, 2, 12):  # The first run fills caches.
        with Reads() as reads:
            train(*flags, *resumable(folder / str(steps)), "--train-iters", steps)
        counts.append(reads.counts)
    return counts[2] - counts[1]


def test_with_every_guard_on_a_step_still_reads_the_device_once(corpus, tmp_path):
    flags = "--bf16 --fp8-format hybrid --spike-action rollback --log-interval 1 --stall-timeout-seconds 600"
    assert run_ranks(2, reads_of_ten_more_steps, tmp_path, TINY, corpus, flags) == [{"tolist": 10}] * 2
