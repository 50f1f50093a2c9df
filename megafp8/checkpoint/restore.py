"""Fill a rank's existing buffers from any checkpoint, a bounded chunk at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

from megafp8.checkpoint.growth import GROWING, with_mean_rows, with_zero_rows
from megafp8.checkpoint.interface import MASTER, Checkpoint
from megafp8.checkpoint.lazy import CHUNK, cached_spans, new_chunk
from megafp8.config import ModelConfig
from megafp8.engine import Engine
from megafp8.fp8.history import AmaxHistory
from megafp8.kernels.definitions.random import make_key
from megafp8.kernels.definitions.state import Moment, encode_first_moment, encode_second_moment, split_master
from megafp8.model.init import initial_weights
from megafp8.model.parameter import BoxReader
from megafp8.optim import Optimizer
from megafp8.optim.adamw import SECOND
from megafp8.optim.rule import Segment
from megafp8.parallel import Box, Grid, HostLink

READERS = 2  # Threads, so that one waits for the disk while the other checks and converts.


def restore(engine: Engine, checkpoint: Checkpoint | None, resumes: bool, with_state: bool = True) -> bool:
    """Replace all of the engine's state, on all ranks together. Returns whether that included the optimizer's.

    Without a checkpoint the weights come from the seed. Unless the run `resumes`, only the weights are taken.
    """
    optimizer, history = engine.optimizer, engine.model.fp8.history
    with_state = bool(checkpoint and resumes and with_state and checkpoint.has_state)
    optimizer.drain()
    with engine.grid.control.agreed():
        restore_weights(optimizer, _weight_source(engine, checkpoint, with_state), READERS if checkpoint else 1)
        restore_state(optimizer, checkpoint if with_state else None, engine.grid)
        primed = restore_history(history, checkpoint if resumes else None) if history else True
    if history:
        history.refresh(not engine.grid.control.any(not primed))
    for bucket in optimizer.buckets:
        bucket.publish()
    return with_state


def _weight_source(engine: Engine, checkpoint: Checkpoint | None, masters: bool) -> BoxReader:
    """The checkpoint's weights. Any that an extension adds to those are initialised from the seed."""
    config, parameters = engine.config, engine.model.parameters
    initial = initial_weights(parameters, config.random.seed, engine.runtime.device)
    if checkpoint is None:
        return initial
    stored, shapes = with_mean_rows(weight_reader(checkpoint, config.model, masters), checkpoint), checkpoint.shapes()
    users = {parameter.name for parameter in parameters if parameter.kind == "extension"}

    def read(name: str, box: Box) -> Tensor:
        if name not in shapes:
            return initial(name, box)
        return checkpoint.read(name, box) if name in users else stored(name, box)  # A user's norm has no 1p form.

    return read


def weight_reader(checkpoint: Checkpoint, model: ModelConfig, masters: bool = False) -> BoxReader:
    """The checkpoint's weights as `model` stores them: gains differ by 1 under `--apply-layernorm-1p`."""
    shift = checkpoint.model.apply_layernorm_1p - model.apply_layernorm_1p
    prefix = f"{MASTER}/" if masters and checkpoint.has_masters else ""

    def read(name: str, box: Box) -> Tensor:
        values = checkpoint.read(prefix + name, box)
        return values.float() + shift if shift and name.endswith("norm.weight") else values

    return read


def restore_weights(optimizer: Optimizer, reader: BoxReader, threads: int = 1) -> None:
    """More `threads` need a `reader` that keeps no state."""

    def restore(segment: Segment) -> None:
        masters = _gathered(segment, reader, optimizer.device)
        with _written(segment.weights, segment.extra, optimizer.link) as (weights, extra):
            for at in cached_spans(masters):
                split_master(masters[at], weights[at], None if extra is None else extra[at])

    _for_each_segment(optimizer, restore, threads)


def restore_state(optimizer: Optimizer, checkpoint: Checkpoint | None, grid: Grid) -> None:
    """Fill every slot of the optimizer's state. Without a checkpoint they become zero."""

    def restore(segment: Segment) -> None:
        for slot, moment in segment.state.items():
            if checkpoint:
                _restore_moment(checkpoint, slot, segment, moment, grid, optimizer.link)
            else:
                for tensor in moment:
                    if tensor is not None:
                        tensor.view(torch.uint8).zero_()

    _for_each_segment(optimizer, restore, READERS if checkpoint else 1)


def restore_history(history: AmaxHistory, checkpoint: Checkpoint | None) -> bool:
    """Returns whether every tensor now has a past."""
    past = torch.zeros_like(history.past, device="cpu")
    for site, row in zip(history.sites, past, strict=True):
        if checkpoint and (stored := checkpoint.amax_history(site)) is not None:
            row[: len(stored)] = stored[: len(row)]
    history.past.copy_(past)
    return bool((past[:, 0] > 0).all())


def _for_each_segment(optimizer: Optimizer, restore: Callable[[Segment], None], threads: int) -> None:
    segments = optimizer.segments(whole=True, longest=CHUNK)
    device = optimizer.device

    def start() -> None:  # A new thread is on the first GPU. Its stream is the default one, as the caller's is.
        if device.type == "cuda":
            torch.cuda.set_device(device)

    with ThreadPoolExecutor(threads, "checkpoint", start) as pool:
        list((pool.map if threads > 1 else map)(restore, segments))


def _restore_moment(
    checkpoint: Checkpoint, slot: str, segment: Segment, moment: Moment, grid: Grid, link: HostLink
) -> None:
    parameter, name = segment.parameter, f"{slot}/{segment.parameter.name}"
    read = with_zero_rows(lambda weight, box: checkpoint.read(f"{slot}/{weight}", box), checkpoint)
    # Stored codes follow a rank's share of the rows, and a larger vocabulary is shared out differently.
    has_grown = parameter.name in GROWING and parameter.info.shape[0] != checkpoint.model.vocabulary
    if moment.values.dtype == torch.float32:
        parameter.fill(moment.values, segment.offset, read)
    elif has_grown or not checkpoint.copy_codes(name, grid.place(parameter.data_parallel), segment.offset, moment):
        values, key = _gathered(segment, read, link.device), make_key("restore", name)
        with _written(*moment, link) as written:
            for at in cached_spans(values):
                if slot == SECOND:
                    encode_second_moment(values[at], Moment(*written).part(at), key, segment.offset + at.start)
                else:
                    encode_first_moment(values[at], Moment(*written).part(at))


@contextmanager
def _written(first: Tensor, second: Tensor | None, link: HostLink) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The tensors, to be filled on the device. A copy to the host that changed the type would convert on the CPU."""

    def on_device(home: Tensor) -> Tensor:
        return torch.empty_like(home, device=link.device) if link.holds(home) else home

    filled = on_device(first), None if second is None else on_device(second)
    yield filled
    for home, tensor in zip((first, second), filled, strict=True):
        if home is not None and tensor is not None and tensor is not home:
            home.copy_(tensor)


def _gathered(segment: Segment, reader: BoxReader, device: torch.device) -> Tensor:
    flat = new_chunk(segment.weights.shape, torch.float32, device)
    segment.parameter.fill(flat, segment.offset, reader)
    return flat
