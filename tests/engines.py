"""Build one rank's engine, and read its state as whole logical tensors."""

import gc
from typing import NamedTuple

import torch

from megafp8.checkpoint.restore import restore_weights
from megafp8.engine.layer_statistics import LayerStatistics
from megafp8.kernels.definitions.state import join_master
from megafp8.model.outline import frozen_names, logical_shapes, outline
from megafp8.parallel.launch import connected
from megafp8.training.run import build_run
from megafp8.training.start import find_origin
from tests.runs import config


def build(*flags, extension=None):
    """A run, on this process alone or on the ranks of `run_ranks`."""
    settings, device = config(*flags), torch.device("cpu")
    if extension:
        settings = settings.replace(user_code=extension)
    with connected(settings.parallel, device) as control:
        return build_run(settings, find_origin(settings, control), device, control)


def step(run, apply=True):
    """Take the run's next step, with none of the loop's guards."""
    progress, size = run.progress, run.batches.final_size
    microbatches = run.streams.train.microbatches(progress.consumed_samples, size, run.engine.grid.dp.rank)
    outcome = run.engine.compute_gradients(microbatches, progress.iteration + 1, run.loss_scale.value)
    if apply:
        progress.iteration += 1
        run.engine.apply(outcome, progress.iteration, run.schedule.at(progress.consumed_samples))
        progress.consumed_samples += size
    return outcome


def measured_step(run):
    """Take the next step as `--layer-stats-interval` does, and return its figures."""
    statistics = LayerStatistics(run.engine)
    with run.engine.observed_by(statistics):
        step(run)
    return statistics.collect()


def gradients(run, outcome):
    return _whole(run, lambda segment: segment.grads.float() * outcome.grad_scale, trained=True)


def masters(run):
    return _whole(run, lambda segment: join_master(segment.weights, segment.extra))


def _whole(run, flat, trained=False):
    """Join every rank's boxes. Wherever two ranks hold the same element, they must agree bit for bit."""
    boxes = [
        (piece.name, box, view.clone())
        for segment in run.engine.optimizer.segments(whole=True, longest=1 << 30)
        if segment.parameter.trains or not trained
        for piece in segment.parameter.pieces
        for box, view in piece.views(flat(segment), segment.offset)
    ]
    model = outline(run.config.model, run.config.user_code)
    frozen = {*model.frozen, *frozen_names(run.config)}
    names = [name for name in model.shapes if not (trained and name in frozen)]
    whole = {name: torch.full(model.shapes[name], torch.nan) for name in names}
    for theirs in run.control.gather(boxes):
        for name, box, values in theirs:
            target = whole[name][box.slices()]
            assert ((target == values) | target.isnan()).all(), f"the replicas of {name} differ"
            target.copy_(values)
    assert not any(tensor.isnan().any() for tensor in whole.values())
    return whole


def set_weights(run, weights):
    """Overwrite the run's weights with whole logical tensors."""
    restore_weights(run.engine.optimizer, lambda name, box: weights[name][box.slices()])
    for bucket in run.engine.optimizer.buckets:
        bucket.publish()


def random_weights(run, seed=0):
    """Weights whose gains and biases are not 1 and 0, which would hide a missing one."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape in logical_shapes(run.config.model, run.config.user_code).items():
        is_gain = name.endswith("norm.weight") and not run.config.model.apply_layernorm_1p
        weights[name] = 0.15 * torch.randn(shape, generator=generator) + is_gain
    return weights


def next_batch(run):
    """The microbatches that `step` would take, on one rank."""
    return run.streams.train.microbatches(run.progress.consumed_samples, run.batches.final_size, 0)


def logits(run, microbatch):
    (stage,) = run.engine.model.stages
    x = stage.forward(None, run.engine.inputs(microbatch, 0.0, training=False), None)
    return stage.head.logits(x).view(*microbatch.tokens.shape, -1)


def trajectory(*flags, steps=3):
    """What layouts must agree on: each step's loss and norm, the first step's gradients, and the last weights."""
    run = build(*flags)
    first = gradients(run, step(run, apply=False))
    outcomes = [step(run) for _ in range(steps)]
    return Trajectory([each.loss for each in outcomes], [each.grad_norm for each in outcomes], first, masters(run))


class Trajectory(NamedTuple):
    losses: list
    norms: list
    gradients: dict
    weights: dict


def live_bytes():
    """The size of every storage that Python can reach, each counted once."""
    gc.collect()
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
