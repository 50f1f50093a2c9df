"""Claim a `--save` folder for one job.

Rank 0 takes the file system's lock. Some cluster file systems have none, and on others it binds only the node that
took it, so the last rank checks that it cannot take it too. A job on one node has no such witness. For it, the lock's
file names the hosts of the jobs that have not signed off: if those are all this host, the lock speaks for them.

A job that cannot be sure that it is alone still runs, since each save has a scratch name of its own. But it clears away
only what has lain untouched for long, because the rest may be another job's save in progress.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from megafp8.checkpoint.leftovers import clear_leftovers
from megafp8.console import warn
from megafp8.errors import UserError
from megafp8.files import SCRATCH, made
from megafp8.parallel.control import Control

PATIENCE_SECONDS = 5.0  # For the last attempt's processes to die.
ABANDONED_SECONDS = 3600.0  # A save that nobody has written to for this long has lost its job.
_LOCK_FILE = ".lock"


@contextmanager
def claimed(root: Path, control: Control) -> Iterator[None]:
    """Lock the folder, check that every rank sees it, and clear what a killed job left."""
    probe = root / f"{SCRATCH}probe-{control.from_first(os.urandom(4).hex())}"
    path = root / _LOCK_FILE
    host = socket.gethostname()
    with ExitStack() as stack:
        with control.agreed():
            if control.rank == 0:
                try:
                    stack.enter_context(made(root))
                    other_hosts = _hosts(path) - {host}
                    locked = _lock(path, stack)
                    stack.callback(_leave_no_trace, root)
                    probe.touch()
                    now = probe.stat().st_mtime  # By the file server's clock, which also dates the leftovers.
                except OSError as error:
                    raise UserError(
                        f"Cannot write to --save {root}: {error.strerror}. Choose another folder."
                    ) from None
        blind_rank = control.first(None if probe.exists() else control.rank)
        if control.rank == 0:
            probe.unlink(missing_ok=True)
        if blind_rank is not None:
            raise UserError(f"Rank {blind_rank} does not see --save {root}. Use storage that all nodes share.")

        is_witness = 0 < control.rank == control.size - 1
        witness_host, kept_out = control.first((host, _keeps_out(path)) if is_witness else None) or (host, True)
        with control.agreed():  # No rank starts a save before the clearing is over.
            if control.rank == 0:
                if not (locked and kept_out):
                    warn(control, _unguarded(root, witness_host if locked else None))
                elif witness_host != host:
                    other_hosts = set()  # The lock binds every node, so their jobs are dead.
                alone = locked and kept_out and not other_hosts
                _write_hosts(path, other_hosts | {host})
                stack.callback(_sign_off, path, host)
                clear_leftovers(root, untouched_since=None if alone else now - ABANDONED_SECONDS)
        yield


def _lock(path: Path, stack: ExitStack) -> bool:
    """Hold the lock until `stack` closes. Returns False where the file system has no locks.

    The operating system drops the lock with its process, so a dead job never blocks the next. filelock's soft lock
    is a file that would outlive the job.
    """
    try:
        stack.enter_context(filelock.FileLock(path, timeout=PATIENCE_SECONDS, fallback_to_soft=False))
    except filelock.Timeout:
        raise UserError(f"Another job is saving to {path.parent}. Stop it, or give this one its own --save.") from None
    except OSError:
        return False
    return True


def _keeps_out(path: Path) -> bool:
    """Whether the lock that rank 0 holds keeps this process from taking it."""
    try:
        with filelock.FileLock(path, timeout=0, fallback_to_soft=False):
            return False
    except filelock.Timeout:
        return True
    except OSError:
        return False


def _unguarded(root: Path, unbound_host: str | None) -> str:
    cause = f"A lock on --save {root} does not hold on {unbound_host}"
    if unbound_host is None:
        cause = f"The file system of --save {root} has no locks"
    return (
        f"{cause}, so a second job there would not be refused. Run one at a time, or mount it with locks that all "
        "nodes see (on Lustre with flock, on NFS without local_lock and nolock)."
    )


def _hosts(path: Path) -> set[str]:
    """It opens the file for writing: one that may not be written is an error, and must not pass for a lack of locks."""
    with open(path, "a+", errors="replace", opener=_not_through_a_link) as file:
        file.seek(0)
        return set(file.read().split())


def _write_hosts(path: Path, hosts: set[str]) -> None:
    """In place, since the lock belongs to this very file. On a full disk the job still starts."""
    with suppress(OSError), open(path, "w", opener=_not_through_a_link) as file:
        file.writelines(f"{host}\n" for host in sorted(hosts))


def _not_through_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def _sign_off(path: Path, host: str) -> None:
    with suppress(OSError):
        _write_hosts(path, _hosts(path) - {host})


def _leave_no_trace(root: Path) -> None:
    """A launch that was refused, or saved nothing, leaves no folder behind."""
    with suppress(OSError):
        if os.listdir(root) == [_LOCK_FILE]:
            (root / _LOCK_FILE).unlink()
