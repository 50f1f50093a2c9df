"""Refuse sample indices that this machine cannot hold, before any of them is built.

Megatron's order is one shuffle over all the epochs of a run, and no sample's place is known until all of it is done. So
the indices grow with the run, and cannot be made in parts.
"""

import contextlib
import os
from pathlib import Path

from megafp8.console import size_text
from megafp8.errors import UserError

MAX_MEMORY_SHARE = 0.9  # Of a node's memory.
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

_FIXES = {
    "train": "Lower --train-iters or --train-samples (extending a run later takes no more memory), or give more data",
    "valid": "Lower --eval-iters, raise --eval-interval, or give that split more data",
    "test": "Lower --eval-iters, or give that split more data",
    "extension": "Have the extension give a shorter dataset",
}


def node_bytes() -> int:
    """The machine's memory, or what a container or a scheduler allows this job of it. Past that it is killed."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        own = Path(_OWN_GROUPS.read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # A group without a limit has no file, or "max" in it.
                limits.append(int((_GROUPS / group / "memory.max").read_text()))
    return min(limits)


def require_room(split_bytes: dict[str, int], shared: bool) -> None:
    """`split_bytes` is for one copy, which is all that a node needs if the indices are `shared` through a cache."""
    copies = 1 if shared else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    total, limit = sum(split_bytes.values()), MAX_MEMORY_SHARE * node_bytes()
    if copies * total <= limit:
        return
    fix = _FIXES[max(split_bytes, key=split_bytes.__getitem__)]
    if total <= limit:
        fix = "Give --data-cache-path, so that they share one copy"
    holders = f" in each of {copies} ranks" if copies > 1 else ""
    raise UserError(
        f"The sample indices would take {size_text(total)}{holders}, over the limit of {MAX_MEMORY_SHARE:.0%} of this "
        f"node's {size_text(node_bytes())}. They grow with the samples read and the passes over the data. {fix}."
    )


def no_room(what: str, nbytes: int) -> UserError:
    """For a process that is allowed less than its node has."""
    return UserError(
        f"The sample index of {what} takes {size_text(nbytes)}, and this process ran out of memory for it. "
        "Allow it more, or ask for fewer samples."
    )
