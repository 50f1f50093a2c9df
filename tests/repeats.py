"""Spare a test process what a real run hardly notices, and the tests' thousands of small runs would repeat.

It holds for pytest's workers and for the ranks of `tests.ranks`. A command that a test starts is left as users have it.
"""

import os
import stat
import weakref

import torch

from megafp8.kernels import table
from megafp8.kernels.backends import discovery
from megafp8.kernels.checks.rules import FLOATS


def spare():
    _check_kernels_once()
    _do_not_wait_for_the_disk()


def _check_kernels_once():
    """The start-up check takes longer than a small run, and gives the same kernels the same seeded samples each time.

    So a pass of one of the extension's CPU kernels is remembered. Any other kernel is checked whenever it is offered.
    """
    find, check = discovery.find, table.check
    summaries = weakref.WeakKeyDictionary()  # Of each such kernel's backend, which name its instruction set.
    passed = set()

    def noting_find(device, norm_backend):
        backend = find(device, norm_backend)
        if device.type == "cpu":
            summaries.update({offer.kernel: backend.summary for offer in backend.offers})
        return backend

    def remembering_check(offer, device, dtypes=FLOATS):
        if offer.kernel not in summaries:
            return check(offer, device, dtypes)
        cases = {(summaries[offer.kernel], torch.get_num_threads(), offer.operation, dtype) for dtype in dtypes}
        if cases <= passed:
            return table.Check(offer.operation, offer.source, problem="")
        found = check(offer, device, dtypes)
        if not found.problem:
            passed.update(cases)
        return found

    discovery.find, table.check = noting_find, remembering_check


def _do_not_wait_for_the_disk():
    """Only a power cut could tell. Tests still see each call, and one on a pipe or a closed file still fails."""
    fsync = os.fsync

    def quick_fsync(descriptor):
        if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
            fsync(descriptor)

    os.fsync = quick_fsync
