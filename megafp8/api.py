"""`megafp8.train`."""

from megafp8.config import Config
from megafp8.planner.fit import tuned_for_card
from megafp8.training.guards.signals import Signals
from megafp8.training.loop import run_job


def train(config: Config) -> None:
    """Run the training that `config` describes, in one process or as one rank of a torchrun job."""
    with Signals() as signals:
        run_job(config, signals, tuned_for_card)
