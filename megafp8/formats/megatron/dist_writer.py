"""Write `torch_dist` files a chunk at a time. `torch.distributed.checkpoint.save` takes only what is all in memory."""

import functools
import json
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megafp8.checkpoint.lazy import Lazy, row_chunks
from megafp8.files import open_synced, write_synced
from megafp8.formats.megatron.dist import BACKEND, INDEX
from megafp8.parallel import Box

_CHUNKS_A_BLOB = 4  # Megatron compares each shard that it wants with every blob of the tensor, so they should be few.

Stacked = Lazy | list[Lazy]  # A list has one for each layer, and the layer becomes the first axis.


class _Blob(NamedTuple):
    key: dcp.MetadataIndex
    size_bytes: int
    content: Callable[[], Any]


def write_torch_dist(folder: Path, tensors: Mapping[str, Stacked], objects: Mapping[str, Any], file_bytes: int) -> None:
    """A file has about `file_bytes`."""
    entries: dict[str, dcp.STORAGE_TYPES] = dict.fromkeys(objects, dcp.BytesStorageMetadata())
    blobs = [_Blob(dcp.MetadataIndex(key), 0, functools.partial(objects.get, key)) for key in objects]
    for key, stacked in tensors.items():
        entries[key], own = _planned(key, stacked)
        blobs += own
    places = {}
    for number, batch in enumerate(_by_file(blobs, file_bytes)):
        name = f"__0_{number}.distcp"
        with open_synced(folder / name) as file:
            for blob in batch:
                start = file.tell()
                torch.save(blob.content(), file)
                places[blob.key] = _StorageInfo(name, start, file.tell() - start)
    write_synced(folder / INDEX, pickle.dumps(dcp.Metadata(entries, storage_data=places)))
    versions = dict(sharded_backend="torch_dist", sharded_backend_version=1)
    write_synced(
        folder / BACKEND, json.dumps(versions | dict(common_backend="torch", common_backend_version=1)).encode()
    )


def _planned(key: str, stacked: Stacked) -> tuple[dcp.TensorStorageMetadata, list[_Blob]]:
    """A tensor's entry in the index, and its blobs."""
    layers = stacked if isinstance(stacked, list) else [stacked]
    dtype, blobs = layers[0].dtype, []
    chunks: list[dcp.ChunkStorageMetadata] = []
    for layer, tensor in enumerate(layers):
        for box in row_chunks(tensor.shape, _CHUNKS_A_BLOB):
            place = Box((layer, *box.start), (1, *box.size)) if isinstance(stacked, list) else box
            index = dcp.MetadataIndex(key, place.start, len(chunks))
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(place.start), torch.Size(place.size)))
            content = functools.partial(_values, tensor, box, place.size)
            blobs.append(_Blob(index, math.prod(box.size) * dtype.itemsize, content))
    shape = (len(layers), *layers[0].shape) if isinstance(stacked, list) else stacked.shape
    return dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shape), chunks), blobs


def _values(tensor: Lazy, box: Box, size: tuple[int, ...]) -> Tensor:
    """A copy, since `torch.save` writes all the memory that a tensor is a view of."""
    return torch.empty(size, dtype=tensor.dtype).copy_(tensor.read(box))


def _by_file(blobs: list[_Blob], file_bytes: int) -> Iterator[list[_Blob]]:
    batch: list[_Blob] = []
    size = 0
    for blob in blobs:
        if size and size + blob.size_bytes > file_bytes:
            yield batch
            batch, size = [], 0
        batch.append(blob)
        size += blob.size_bytes
    yield batch
