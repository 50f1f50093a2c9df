"""What one rank writes to a checkpoint: the boxes of state that no other rank also writes."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.checkpoint.lazy import CHUNK, cached_spans, new_chunk
from megafp8.kernels import GROUP
from megafp8.kernels.definitions.state import Moment, join_master
from megafp8.model import GPT, Parameter
from megafp8.optim import Optimizer
from megafp8.optim.offsets import owns
from megafp8.optim.rule import Segment
from megafp8.parallel import Box, Grid, Group


class OwnedBox(NamedTuple):
    name: str
    shape: tuple[int, ...]  # Of the whole tensor.
    box: Box
    tensor: Tensor
    pieces: list[Any] | None = None  # For FP8 moments: how the flat codes map to logical tensors.


def owned_boxes(model: GPT, optimizer: Optimizer, grid: Grid, with_state: bool, values: bool) -> Iterator[OwnedBox]:
    """Views of the live state, or short-lived copies. Without `values`, only shapes and types are meant."""
    map_of = functools.cache(_map)  # A stack of experts has many pieces, and many segments.
    for segment in optimizer.segments(whole=False, longest=CHUNK):
        masters = _masters(segment, optimizer.device) if values else torch.empty(len(segment.weights), device="meta")
        yield from _boxes("", segment, masters)
        if not with_state:
            continue
        parameter = segment.parameter
        for slot, moment in segment.state.items():
            if moment.scales is None:
                yield from _boxes(f"{slot}/", segment, moment.values)
            elif parameter.tied.rank == 0:
                names = code_names(f"{slot}/{parameter.name}", grid.place(parameter.data_parallel))
                yield from _codes(names, map_of(parameter), segment, moment)
    if (history := model.fp8.history) and grid.stage.rank == 0:
        for site, row in zip(history.sites, history.past, strict=True):
            yield OwnedBox(f"amax_history/{site}", tuple(row.shape), Box.whole(tuple(row.shape)), row)


def code_names(name: str, place: Mapping[str, Group]) -> tuple[str, str]:
    """The stored tensors of a local parameter's FP8 moment. They name its `Grid.place`, as `tp1` or `ep3-etp0`."""
    part = "-".join(f"{axis}{group.rank}" for axis, group in place.items())
    return f"{name}/{part}/codes", f"{name}/{part}/scales"


def _masters(segment: Segment, device: torch.device) -> Tensor:
    weights, extra = segment.weights.to(device), None if segment.extra is None else segment.extra.to(device)
    masters = new_chunk(weights.shape, torch.float32, device)
    for at in cached_spans(masters):
        masters[at] = join_master(weights[at], None if extra is None else extra[at])
    return masters


def _boxes(prefix: str, segment: Segment, flat: Tensor) -> Iterator[OwnedBox]:
    for piece in segment.parameter.pieces_within(segment.offset, len(flat)):
        if owns(segment.parameter, piece):
            for box, view in piece.views(flat, segment.offset):
                yield OwnedBox(prefix + piece.name, piece.shape, box, view)


def _codes(names: tuple[str, str], pieces: list[Any], segment: Segment, moment: Moment) -> Iterator[OwnedBox]:
    """Groups of codes follow the local parameter, so they are stored flat, up to where only padding remains."""
    length = round_up(segment.parameter.pieces[-1].span.stop, GROUP)
    count = min(len(moment.values), length - segment.offset)
    if count > 0:
        assert moment.scales is not None
        codes, scales = names
        yield OwnedBox(codes, (length,), Box((segment.offset,), (count,)), moment.values[:count], pieces)
        groups = Box((segment.offset // GROUP, 0), (count // GROUP, 2))
        yield OwnedBox(scales, (length // GROUP, 2), groups, moment.scales[: count // GROUP])


def _map(parameter: Parameter) -> list[Any]:
    return [[piece.name, *piece.box, piece.offset] for piece in parameter.pieces if piece.replicas.rank == 0]
