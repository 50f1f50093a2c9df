"""Settings of the process that gloo and NCCL read when they connect. A variable that the user has set stays."""

import contextlib
import os
import resource

from megafp8.console import warn_alone

DEFAULTS = {
    # Otherwise a gloo group opens a socket between every two of its ranks, used or not.
    "TORCH_GLOO_LAZY_INIT": "1",
    # Otherwise NCCL allocates for an algorithm when a message's size first calls for it, which may be in mid-step.
    "NCCL_RUNTIME_CONNECT": "0",
    # Several groups have transfers in flight at once. NCCL rules out a deadlock only if they start in the host's order.
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
}
FILES_FOR_EACH_RANK = 3  # In the process that serves the store: the rank's connection, its watchdog's, and some spare.


def set_defaults() -> None:
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)


def fix_order_of_sums() -> str | None:
    """Hold NCCL to its ring, before it makes a communicator. Returns what the user should be told.

    Left alone it picks an algorithm by a message's size and the network's speed, and each adds in another order.
    """
    algorithm = os.environ.setdefault("NCCL_ALGO", "Ring")
    if algorithm.strip().lower() == "ring":
        return None
    return f"NCCL_ALGO={algorithm} may sum in another order at each launch. Unset it for --deterministic-mode to hold."


def raise_file_limit(rank: int, size: int) -> None:
    """Allow this process all the open files that it may have, and warn if the job's store will still run out.

    torchrun serves the store itself, under the limit that its workers inherit. Only the shell can raise that one.
    """
    inherited, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports no hard limit, but has one.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    raised, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = inherited if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else raised
    needed = FILES_FOR_EACH_RANK * size
    if rank == 0 and limit != resource.RLIM_INFINITY and limit < needed:
        warn_alone(
            f"The store of {size} ranks needs about {needed} open files, and may have {limit}. "
            f"Run `ulimit -n {needed}` before torchrun, or ask your administrator for a higher hard limit."
        )
