"""Megatron-LM's `torch_dist` files: an index of chunks, each of which `torch.save` wrote.

The index is the pickle `.metadata`. Its `state_dict_metadata` gives each whole tensor's shape and the boxes of its
chunks. Its `storage_data` gives each chunk's blob: a `.distcp` file, with an offset and a length in it.
"""

import bisect
import functools
import itertools
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megafp8.checkpoint.interface import MASTER
from megafp8.checkpoint.lazy import Lazy, Read, assemble
from megafp8.checkpoint.reading import parsing
from megafp8.config import Config
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.megatron.args import saved_args
from megafp8.formats.megatron.buckets import BUCKET_KEY, BucketId, Buckets
from megafp8.formats.megatron.names import EXPERTS, LAYERS, STACKED_EXPERTS, WEIGHTS, State, canonical
from megafp8.formats.megatron.reader import MegatronCheckpoint
from megafp8.formats.pickles import load_pickle
from megafp8.formats.settings import MAX_STORED_LAYERS, Settings, read_values
from megafp8.formats.torch_file import load_saved
from megafp8.parallel import Box

INDEX, BACKEND, COMMON = ".metadata", "metadata.json", "common.pt"
BACKEND_VERSION = 1
MAX_STORED_EXPERTS = 1_000_000  # In all layers together.

_KINDS = {"fp32_param": MASTER, "param": MASTER}
# The step count and the loss scale, of which each rank with buckets saves a copy.
_BESIDE_BUCKETS = re.compile(
    r"(?:chained_0\.)?optimizer\.distributed\.dp_group_idx_0\.(optimizer|grad_scaler)/shard_0_1"
)


def open_torch_dist(path: Path, flags: Config | None = None) -> MegatronCheckpoint:
    """The `flags` describe the model if the checkpoint does not."""
    if (path / BACKEND).exists():
        backend = Settings(path / BACKEND, read_values(path / BACKEND))
        backend.choice("sharded_backend", "torch_dist")
        backend.choice("sharded_backend_version", BACKEND_VERSION)
    index = load_pickle(path / INDEX)
    with parsing(path / INDEX):
        blobs = {(item.fqn, getattr(item, "offset", None)): blob for item, blob in index.storage_data.items()}
        _check_files(path, list(blobs.values()))
        state, buckets = _stored_tensors(path, index.state_dict_metadata, blobs)
        packed = next((blob for (key, _), blob in blobs.items() if key.startswith("common_state/")), None)
        # Earlier releases keep this dictionary in a file of its own.
        source = path / (packed.relative_path if packed else COMMON)
    with parsing(source):  # It holds the arguments, which may be of any type.
        common = _load(path, packed)[0] if packed else load_saved(source)
        for (key, _), blob in blobs.items():
            if match := _BESIDE_BUCKETS.fullmatch(key):
                common["optimizer"] = {**common.get("optimizer", {}), match[1]: _load(path, blob)}
        args = saved_args(path, common, flags)
        checkpoint = MegatronCheckpoint(path, "Megatron torch_dist", args, common, state, buckets)
    if flags and checkpoint.uses_muon and not flags.optimizer.uses_muon:  # Such a run goes on, without that state.
        checkpoint.has_state, checkpoint.why_no_state = False, "it is Muon's, which --optimizer muon would take"
    return checkpoint


def _stored_tensors(path: Path, entries: dict[str, Any], blobs: dict[tuple[str, Any], Any]) -> tuple[State, Buckets]:
    state: State = defaultdict(dict)
    buckets: Buckets = defaultdict(dict)
    for key, described in entries.items():
        bucket = BUCKET_KEY.fullmatch(key)
        named = re.fullmatch(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)", key)
        if not hasattr(described, "chunks") or ("optimizer." in key and not (bucket or named)):
            continue
        chunks = [(Box(each.offsets, each.sizes), _chunk(path, blobs[key, each.offsets])) for each in described.chunks]
        if bucket:
            read = functools.partial(_read_bucket, path, sorted(chunks, key=_first_element))
            kind = _KINDS.get(bucket["kind"], bucket["kind"])
            buckets[BucketId.of(bucket)][kind] = Lazy(described.size, _dtype(described), read)
        elif named:
            state[_KINDS.get(named[1], named[1])] |= _tensors(named[2], described, chunks)
        else:
            state[WEIGHTS] |= _tensors(key, described, chunks)
    return {kind: canonical(tensors) for kind, tensors in state.items()}, dict(buckets)


def _check_files(path: Path, blobs: list[Any]) -> None:
    ends: dict[str, int] = defaultdict(int)
    for blob in blobs:
        ends[blob.relative_path] = max(ends[blob.relative_path], blob.offset + blob.length)
        if getattr(blob, "transform_descriptors", None):
            raise UserError(f"{path} is compressed ({blob.transform_descriptors}). Save it again without that.")
    for name, end in ends.items():
        with parsing(path / name):
            if (size := (path / name).stat().st_size) < end:
                raise DamagedCheckpoint(f"{path / name} has {size:,} bytes instead of {end:,}.")


def _load(path: Path, blob: Any) -> Any:
    return load_saved(path / blob.relative_path, offset=blob.offset, size=blob.length)


def _chunk(path: Path, blob: Any) -> Read:
    """A chunk is opened when a box first needs it. It may lack the leading axes of length 1."""
    opened = functools.cache(lambda: _load(path, blob))

    def read(box: Box) -> Tensor:
        with parsing(path / blob.relative_path):
            axes = len(opened().shape)
            return opened().read(Box(box.start[-axes:], box.size[-axes:])).reshape(box.size)

    return read


def _read_bucket(path: Path, chunks: list[tuple[Box, Read]], box: Box) -> Tensor:
    """Its chunks need not cover the gaps between its parameters. They are in order, and may be thousands."""
    first = max(0, bisect.bisect_right(chunks, box.start[0], key=_first_element) - 1)
    end = bisect.bisect_left(chunks, box.stop[0], key=_first_element)
    with parsing(path / INDEX):
        return assemble(box, chunks[first:end])


def _first_element(chunk: tuple[Box, Read]) -> int:
    return chunk[0].start[0]


def _dtype(described: Any) -> torch.dtype:
    properties = described.properties  # Later releases of torch save these as a tuple that starts with the type.
    return properties.state[0] if isinstance(properties.state, tuple) else properties.dtype


def _tensors(name: str, described: Any, chunks: list[tuple[Box, Read]]) -> dict[str, Lazy]:
    """One tensor, or a stack of them: a key without the number of the layer, or of the expert, has an axis for it."""
    shape, dtype = described.size, _dtype(described)
    if sum(box.numel for box, _ in chunks) != Box.whole(shape).numel:
        return {}  # The chunks do not tile it, so it is no plain tensor.
    if len({box.start for box, _ in chunks}) < len(chunks):
        raise ValueError(f"two chunks of {name} start at one place")
    numbered = {}  # For each of those axes, the text in the key and the text that its number will follow.
    if name.startswith(LAYERS) and not name.removeprefix(LAYERS)[0].isdecimal():
        numbered[LAYERS] = LAYERS
        if shape[0] > MAX_STORED_LAYERS:
            raise ValueError(f"{name} has {shape[0]:,} layers, and a model may have at most {MAX_STORED_LAYERS:,}")
    if STACKED_EXPERTS in name:
        numbered[STACKED_EXPERTS] = EXPERTS
    axes = len(numbered)
    if (count := math.prod(shape[:axes])) > MAX_STORED_EXPERTS:
        raise ValueError(f"{name} has {count:,} experts, and a model may have at most {MAX_STORED_EXPERTS:,}")
    tensors = {}
    for index, own in _by_index(chunks, shape[:axes]).items():
        key = name
        for (text, prefix), number in zip(numbered.items(), index, strict=True):
            key = key.replace(text, f"{prefix}{number}.")
        tensors[key] = Lazy(shape[axes:], dtype, functools.partial(_read_in_stack, own, index))
    return tensors


def _by_index(chunks: list[tuple[Box, Read]], stack: tuple[int, ...]) -> dict[tuple[int, ...], list[tuple[Box, Read]]]:
    """The chunks of each tensor in a stack of this shape, so that a read need not look through all the others."""
    found: dict[tuple[int, ...], list[tuple[Box, Read]]] = {at: [] for at in itertools.product(*map(range, stack))}
    for box, read in chunks:
        for index in itertools.product(*map(range, box.start[: len(stack)], box.stop)):
            found[index].append((box, read))
    return found


def _read_in_stack(chunks: list[tuple[Box, Read]], index: tuple[int, ...], box: Box) -> Tensor:
    ones = (1,) * len(index)
    return assemble(Box((*index, *box.start), (*ones, *box.size)), chunks).reshape(box.size)
