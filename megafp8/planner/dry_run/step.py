"""Take one rank's real training step on `meta` tensors, which have shapes but no memory."""

import functools
import math
import re
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.data.loader import Microbatch
from megafp8.engine import Engine
from megafp8.engine.audit import StepAudit
from megafp8.engine.memory import MemoryUse, Tracker, cache_bytes, measured, measured_too
from megafp8.engine.observer import Observer
from megafp8.engine.shelves import ACTIVATIONS
from megafp8.hardware import Gpu
from megafp8.kernels.backends.gpu_grouped import kernels_for
from megafp8.model import Runtime, Stage
from megafp8.model.outline import frozen_names, logical_shapes
from megafp8.model.runtime import DTYPES
from megafp8.model.stream import stream_dtype
from megafp8.optim import Rates
from megafp8.optim.muon.matrices import Task
from megafp8.parallel import Grid, Traffic
from megafp8.parallel.host import TO_HOST
from megafp8.planner.dry_run.meter import Meter, Work
from megafp8.planner.dry_run.repeats import Effect, Repeating
from megafp8.planner.dry_run.shortcuts import MetaTracker
from megafp8.planner.imbalance import planned_imbalance

META = torch.device("meta")
ROUNDS = 3  # Of a pipeline's depth in microbatches: it fills, runs full and drains. More only repeat the second.
_EXPERT = re.compile(r"layers\.(?P<layer>\d+)\.experts\.(?P<expert>\d+)\.")


@dataclass(frozen=True)
class DryRun:
    memory: MemoryUse
    parameters: int  # That this rank holds.
    cached_layers: int  # Those whose weights' casts it caches, and the bytes of those.
    cache_bytes: int
    forward: Effect  # Of a typical microbatch, in the rank's first stage.
    backward: Effect
    saved_bytes: int  # Its share of a checkpoint.
    streamed_bytes: int  # Of the whole weights and gradients that only pass through the device.
    total: Work  # Of the passes that were run, the gradient exchange and the update.
    muon_matrices: tuple[Task, ...]  # `total` has none of their seconds.


def microbatch_count(config: Config) -> int:
    """On each data-parallel rank, in the run's largest step."""
    return max(BatchSchedule.of(config).sizes) // (config.batch.micro_batch_size * config.parallel.dp)


def has_fp8_gemm(config: Config, gpu: Gpu) -> bool:
    return bool(gpu.fp8_tflops) or config.compute.device == "cpu"


def grouped_sources(config: Config, gpu: Gpu) -> dict[str, str]:
    """The grouped products that a run would have, as `Kernels.sources` lists them."""
    compute = config.compute
    if compute.device == "cpu" or compute.kernels == "reference" or config.precision.dtype_name != "bf16":
        return {}
    return {kernel.__name__: source for kernel, source in kernels_for(gpu.capability)}


def dry_run(config: Config, gpu: Gpu, pipeline_rank: int, microbatches: int, primed: bool = False) -> DryRun:
    """A step of `microbatches`, on a rank that holds as much as any at this place in the pipeline.

    It is a run's first step unless `primed`. Later ones are quicker under delayed scaling, and hold no more. In a
    run that audits FP8, it is a step that does.
    """
    engine, meter = dry_engine(config, gpu, pipeline_rank)
    if primed and engine.model.fp8.history:
        engine.model.fp8.history.primed = True
    offloaded_state = engine.runtime.link.host_bytes
    taken, tracker = _enough(config, microbatches), MetaTracker()
    shortcut = _Shortcut(config, taken, microbatches, tracker, meter)
    # A layer of experts leaves some work to PyTorch, which matters only to a run that is timed.
    between_kernels = meter.counting_pytorch() if primed and config.model.num_experts else nullcontext()
    audit = StepAudit(engine).taken() if config.precision.audit_interval else nullcontext()
    with engine.observed_by(shortcut), measured(engine, tracker) as memory, audit, between_kernels:
        outcome = engine.compute_gradients([blank_microbatch(config)] * taken, iteration=1)
    cached_bytes = cache_bytes(engine)  # Before the update empties the cache.
    with measured_too(engine, memory, MetaTracker()):
        engine.apply(outcome, 1, Rates(0.0, 0.0, 0.0))
    memory.host_bytes = offloaded_state + sum(map(_shelved_bytes, shortcut.stages))
    return DryRun(
        memory=memory,
        parameters=sum(parameter.numel for parameter in engine.model.parameters),
        cached_layers=len(engine.model.fp8.cached_layers),
        cache_bytes=cached_bytes,
        forward=shortcut.stages[0].forward_effect,
        backward=shortcut.stages[0].backward_effect,
        saved_bytes=_saved_bytes(engine),
        streamed_bytes=_streamed_bytes(engine),
        total=meter.reading(),
        muon_matrices=tuple(matrix.task(engine.grid) for matrix in engine.optimizer.directions.matrices),
    )


def dry_engine(config: Config, gpu: Gpu, pipeline_rank: int) -> tuple[Engine, Meter]:
    parallel = config.parallel
    grid = Grid.build(parallel, config.model.kv_heads, _planned_rank(config, pipeline_rank))
    meter = dry_meter(config, gpu, grid.world.traffic)
    dtype, imbalance = DTYPES[config.precision.dtype_name], planned_imbalance(config).factor
    return Engine(config, Runtime(META, dtype, meter.kernels, meter, grid, meter.counting_pytorch, imbalance)), meter


def _planned_rank(config: Config, pipeline_rank: int) -> int:
    """The ranks at one place in the pipeline hold the same shapes, unless some hold more frozen experts than others.

    It is then the first of those that train most, since they have most gradients and state.
    """
    parallel, model = config.parallel, config.model
    first = pipeline_rank * parallel.world_size // parallel.pp
    if not (model.num_experts and config.optimizer.freeze):
        return first
    stages = parallel.stage_layers(model.num_layers)[pipeline_rank :: parallel.pp]
    layers = {layer for stage in stages for layer in stage}
    shapes, frozen_elements = logical_shapes(model, config.user_code), [0] * parallel.ep
    for name in frozen_names(config):
        if (found := _EXPERT.match(name)) and int(found["layer"]) in layers:
            frozen_elements[int(found["expert"]) * parallel.ep // model.num_experts] += math.prod(shapes[name])
    return first + parallel.etp * frozen_elements.index(min(frozen_elements))


def dry_meter(config: Config, gpu: Gpu, traffic: Traffic) -> Meter:
    """With the kernels that a run would have on this card."""
    meter = Meter(gpu, has_fp8_gemm(config, gpu), traffic)
    meter.kernels.sources = grouped_sources(config, gpu)
    return meter


def blank_microbatch(config: Config) -> Microbatch:
    batch, length, data = config.batch.micro_batch_size, config.data.seq_length, config.data
    zeros = np.zeros((batch, length), dtype=np.int64)
    by_document = data.masks_documents
    starts = np.arange(batch + 1, dtype=np.int32) * length if by_document else None
    return Microbatch(zeros, zeros, zeros, zeros == 0, np.arange(batch), starts)


def boundary_like(config: Config) -> Tensor:
    """The activations that pass from one stage to the next."""
    parallel, tokens = config.parallel, config.batch.micro_batch_size * config.data.seq_length
    own = tokens // (parallel.cp * (parallel.tp if parallel.splits_tokens else 1))
    dtype = stream_dtype(config.model, DTYPES[config.precision.dtype_name])
    return torch.empty(own, config.model.hidden_size, dtype=dtype, device=META)


def _shelved_bytes(stage: Repeating) -> int:
    """A stage has buffers on the host for as many microbatches as are ever between their two passes."""
    return stage.most_in_flight * stage.forward_effect.work.sent_bytes[TO_HOST, ACTIVATIONS]


def _saved_bytes(engine: Engine) -> int:
    total = 0
    for bucket in engine.optimizer.buckets:
        slots = () if engine.config.checkpoint.no_save_optim else bucket.storage.slots
        element_bytes = torch.float32.itemsize + sum(slot.dtype.itemsize for slot in slots)
        total += element_bytes * sum(span.stop - span.start for span in bucket.offsets.counted)
    return total


def _streamed_bytes(engine: Engine) -> int:
    """A gradient counts twice: one is on its way out while another is on its way in, or is being received."""
    total = 0
    for bucket in engine.optimizer.buckets:
        if bucket.storage.streams_weights:
            total += bucket.offsets.size * bucket.weights.working.itemsize
        if bucket.storage.streams_grads and bucket.storage.grads:
            total += 2 * bucket.offsets.size * bucket.storage.grads.itemsize
    return total


def _enough(config: Config, microbatches: int) -> int:
    """The microbatches that take a rank through every state that all of them would."""
    ranks = config.parallel.pp
    uneven_rounds = config.parallel.virtual_stages(config.model.num_layers) > 1 and microbatches % ranks
    return microbatches if uneven_rounds else min(microbatches, ROUNDS * ranks)


class _Shortcut(Observer):
    """Lets `taken` microbatches stand for all of a step's, and runs only those of them that differ."""

    def __init__(self, config: Config, taken: int, microbatches: int, tracker: Tracker, meter: Meter) -> None:
        self.unseen_microbatches = microbatches - taken
        self.stages: list[Repeating] = []
        self._repeating = functools.partial(
            Repeating, microbatches=taken, boundary=lambda: boundary_like(config), tracker=tracker, meter=meter
        )

    def stage(self, stage: Stage) -> Stage:
        self.stages.append(self._repeating(stage))
        return cast(Stage, self.stages[-1])
