"""Check the states of a run's parts as a checkpoint holds them, before any part is built from one."""

from megafp8.checkpoint import manifest
from megafp8.checkpoint.interface import Checkpoint, PartStates
from megafp8.checkpoint.reading import parsing
from megafp8.checkpoint.records import record, require_known, schedule_record
from megafp8.optim.loss_scale import LossScale
from megafp8.training.guards.skips import Rollback
from megafp8.training.guards.spikes import SpikeGuard


def check_states(checkpoint: Checkpoint) -> None:
    """Another program's states are made by its reader, and the data's state is checked by the loader."""
    if not (checkpoint.history and checkpoint.progress):
        return
    states, path = checkpoint.progress.extras, checkpoint.path / manifest.NAME
    with parsing(path):
        require_known(states, PartStates.__annotations__, path)
        if schedule := states.get("schedule"):
            schedule_record(schedule, path)
        record(LossScale, states.get("loss_scale") or {}, path)
        record(SpikeGuard, states.get("spikes") or {}, path)
        for rollback in states.get("rollbacks", ()):
            record(Rollback, rollback, path)
