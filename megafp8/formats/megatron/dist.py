"""Megatron-LM's `torch_dist` files: an index of chunks, each of which `torch.save` wrote.

The index is the pickle `.metadata`. Its `state_dict_metadata` gives each whole tensor's shape and the boxes of its
chunks. Its `storage_data` gives each chunk's blob: a `.distcp` file, with an offset and a length in it.
"""

import functools
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from megafp8.checkpoint.interface import MASTER
from megafp8.checkpoint.lazy import Lazy, Read, assemble
from megafp8.checkpoint.reading import parsing
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.megatron.reader import WEIGHTS, MegatronCheckpoint, State, canonical
from megafp8.formats.pickles import load_pickle
from megafp8.formats.settings import MAX_STORED_LAYERS, Settings, read_values
from megafp8.formats.torch_file import load_saved
from megafp8.optim.adamw import MOMENTS
from megafp8.parallel import Box

_KINDS = {"fp32_param": MASTER, "param": MASTER, **{kind: kind for kind in MOMENTS}}
_LAYERS = "decoder.layers."


def open_torch_dist(path: Path) -> MegatronCheckpoint:
    if (path / "metadata.json").exists():
        Settings(path / "metadata.json", read_values(path / "metadata.json")).choice("sharded_backend", "torch_dist")
    index = load_pickle(path / ".metadata")
    with parsing(path / ".metadata"):
        blobs = {(item.fqn, getattr(item, "offset", None)): blob for item, blob in index.storage_data.items()}
        _check_files(path, list(blobs.values()))
        state: State = defaultdict(dict)
        for key, described in index.state_dict_metadata.items():
            kind = WEIGHTS
            name = key
            if match := re.fullmatch(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.+)", key):
                kind = _KINDS.get(match[1], match[1])
                name = match[2]
            elif "optimizer." in key:
                continue
            if hasattr(described, "chunks"):
                chunks = [
                    (Box(chunk.offsets, chunk.sizes), _chunk(path, blobs[key, chunk.offsets]))
                    for chunk in described.chunks
                ]
                state[kind] |= _tensors(name, described, chunks)
        packed = next((blob for (key, _), blob in blobs.items() if key.startswith("common_state/")), None)
        renamed = {kind: canonical(tensors) for kind, tensors in state.items()}
        # Earlier releases keep this dictionary in a file of its own.
        source = path / (packed.relative_path if packed else "common.pt")
    with parsing(source):  # It holds the arguments, which may be of any type.
        common = _load(path, packed)[0] if packed else load_saved(source)
        return MegatronCheckpoint(path, "Megatron torch_dist", common, renamed)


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


def _tensors(name: str, described: Any, chunks: list[tuple[Box, Read]]) -> dict[str, Lazy]:
    """One tensor, or one for each layer where the key has no layer number and the first axis is the layer."""
    shape = described.size
    properties = described.properties  # Later releases of torch save these as a tuple that starts with the type.
    dtype = properties.state[0] if isinstance(properties.state, tuple) else properties.dtype
    if sum(box.numel for box, _ in chunks) != Box.whole(shape).numel:
        return {}  # The chunks do not tile it, so it is no plain tensor.
    if len({box.start for box, _ in chunks}) < len(chunks):
        raise ValueError(f"two chunks of {name} start at one place")
    if not name.startswith(_LAYERS) or name.removeprefix(_LAYERS)[0].isdecimal():
        return {name: Lazy(shape, dtype, lambda box: assemble(box, chunks))}

    if shape[0] > MAX_STORED_LAYERS:
        raise ValueError(f"{name} has {shape[0]:,} layers, and a model may have at most {MAX_STORED_LAYERS:,}")

    def read(layer: int, box: Box) -> Tensor:
        return assemble(Box((layer, *box.start), (1, *box.size)), chunks)[0]

    return {
        name.replace(_LAYERS, f"{_LAYERS}{layer}."): Lazy(shape[1:], dtype, functools.partial(read, layer))
        for layer in range(shape[0])
    }
