"""Make things go wrong in a real run, at chosen steps and on a chosen rank."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import time
from unittest.mock import patch

import numpy as np
import torch

from megafp8.engine import Engine
from tests.runs import GPT, rows, train

TINY = f"{GPT} --num-layers 1 --lr-decay-style constant"


def resumable(folder):
    return "--save", folder, "--load", folder, "--metrics-file", folder / "metrics"


def events(folder, name):
    """The step and the reason of each."""
    return [(row["iteration"], row["reason"]) for row in rows(folder / "metrics", "event") if row["event"] == name]


def steps(folder, name):
    return [step for step, _ in events(folder, name)]


def train_with(faults, *flags):
    with injected(faults):
        train(*flags)


@contextlib.contextmanager
def injected(faults, everywhere=False):
    """`faults` maps a step, or a collection of them, to a function of the engine and the microbatches.

    That runs before the step, on the last rank or `everywhere`. A context manager that it returns lasts to the next.
    """
    compute, at = Engine.compute_gradients, {int(s): fault for key, fault in faults.items() for s in np.ravel(key)}

    def faulty(engine, microbatches, iteration, *rest):
        stack.close()
        microbatches, world = list(microbatches), engine.grid.world
        if iteration in at and (everywhere or world.rank == world.size - 1):
            stack.enter_context(at[iteration](engine, microbatches) or contextlib.nullcontext())
        return compute(engine, microbatches, iteration, *rest)

    with contextlib.ExitStack() as stack, patch.object(Engine, "compute_gradients", faulty):
        yield


def noise(engine, microbatches):
    """Labels that nothing predicts."""
    for index, batch in enumerate(microbatches):
        labels = np.random.default_rng(batch.sample_ids).integers(66, size=batch.labels.shape)
        microbatches[index] = dataclasses.replace(batch, labels=labels)


def nan_gradient(engine, _):
    """In one element, before the ranks sum it."""
    parameter = engine.model.parameters[-1]
    complete = parameter.on_complete

    def spoiled():
        parameter.grad.view(-1)[0] = torch.nan
        complete()

    return patch.object(parameter, "on_complete", spoiled)


def long_update(engine, _, factor=100):
    def overshooting(outcome, step, rates):
        Engine.apply(engine, outcome, step, type(rates)(rates.lr * factor, rates.embedding_lr * factor, 0.0))

    return patch.object(engine, "apply", overshooting)


@contextlib.contextmanager
def started(command, **options):
    """A process that does not outlive the block. torchrun takes its workers along when it is terminated."""
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
