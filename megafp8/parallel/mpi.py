"""Take a rank's place from Open MPI's mpirun. MPI only starts the processes, which then meet as torchrun's do."""

import os

from megafp8.console import warn_alone
from megafp8.errors import UserError

_SIZE, _RANK = "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"
# torchrun's variables, and Open MPI's for each.
_VARIABLES = {
    "WORLD_SIZE": _SIZE,
    "RANK": _RANK,
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
}
_OTHER_LAUNCHERS_SIZES = ("PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def started_by_mpirun() -> bool:
    """And not by a torchrun that mpirun started on each node."""
    return _SIZE in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ


def take_mpi_ranks() -> bool:
    """Set torchrun's variables from Open MPI's. Returns whether mpirun started this process."""
    if not started_by_mpirun():
        for name in _OTHER_LAUNCHERS_SIZES:
            if "WORLD_SIZE" not in os.environ and os.environ.get(name, "1") != "1":
                raise UserError(
                    f"--use-mpi finds no {_SIZE}, though {name} is {os.environ[name]}, so each process would train "
                    "alone. Start the job with Open MPI's mpirun, or with torchrun."
                )
        return False
    # The local size only shares out a node's memory and GPUs, so a wrapper may leave it out.
    found = {ours: os.environ[theirs] for ours, theirs in _VARIABLES.items() if os.environ.get(theirs, "").isdecimal()}
    for ours in "WORLD_SIZE", "RANK", "LOCAL_RANK":
        if ours not in found:
            raise UserError(f"--use-mpi needs a number in {_VARIABLES[ours]}. Pass on all of mpirun's variables.")
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing and int(found["WORLD_SIZE"]) > 1:
        raise UserError(
            f"--use-mpi needs {' and '.join(missing)}, where the ranks meet. "
            "Give mpirun -x MASTER_ADDR=HOST -x MASTER_PORT=PORT, with rank 0's host and a free port."
        )
    os.environ.update(found)
    return True


def warn_if_alone_under_mpirun() -> None:
    """Without --use-mpi. That may be meant, as in a sweep."""
    is_one_of_several = started_by_mpirun() and os.environ[_SIZE] != "1" and "WORLD_SIZE" not in os.environ
    if is_one_of_several and os.environ.get(_RANK) == "0":
        warn_alone(
            f"mpirun started {os.environ[_SIZE]} processes, and each trains alone. --use-mpi makes them one job."
        )
