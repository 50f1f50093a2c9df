"""Write `torch_dist` files a chunk at a time. `torch.distributed.checkpoint.save` takes only what is all in memory."""

import itertools
import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megafp8.checkpoint.lazy import Lazy, row_chunks
from megafp8.files import open_synced, write_synced
from megafp8.formats.megatron.dist import BACKEND, BACKEND_VERSION, INDEX
from megafp8.parallel import Box

_CHUNKS_A_BLOB = 4  # Megatron compares each shard that it wants with every blob of the tensor, so they should be few.

Stacked = dict[tuple[int, ...], Lazy]  # By the index in the leading axes: none, the layer, the expert, or those two.


class _Blob(NamedTuple):
    """Whole rows of a tensor."""

    key: dcp.MetadataIndex
    tensor: Lazy
    box: Box
    size: tuple[int, ...]  # That of the box, after an axis of length 1 for each of the stack's.

    @property
    def size_bytes(self) -> int:
        return self.box.numel * self.tensor.dtype.itemsize

    def read(self, buffer: np.ndarray) -> Tensor:
        """`torch.save` writes all the memory that a tensor is a view of, so this one has just its part of `buffer`."""
        values = torch.from_numpy(buffer[: self.size_bytes]).view(self.tensor.dtype).view(self.box.size)
        for part in row_chunks(self.box.size):
            start = (self.box.start[0] + part.start[0], *part.start[1:])
            values[part.slices()] = self.tensor.read(Box(start, part.size))
        return values.view(self.size)


def write_torch_dist(folder: Path, tensors: Mapping[str, Stacked], objects: Mapping[str, Any], file_bytes: int) -> None:
    """A file has about `file_bytes` of tensors. The `objects` are in the first."""
    entries: dict[str, dcp.STORAGE_TYPES] = dict.fromkeys(objects, dcp.BytesStorageMetadata())
    blobs = []
    for key, stacked in tensors.items():
        entries[key], own = _planned(key, stacked)
        blobs += own
    buffer = np.empty(max(blob.size_bytes for blob in blobs), np.uint8)
    places = {}
    for number, batch in enumerate(_by_file(blobs, file_bytes)):
        name = f"__0_{number}.distcp"
        small = [(dcp.MetadataIndex(key), content) for key, content in objects.items() if number == 0]
        with open_synced(folder / name) as file:
            for index, content in itertools.chain(small, ((blob.key, blob.read(buffer)) for blob in batch)):
                start = file.tell()
                torch.save(content, file)
                places[index] = _StorageInfo(name, start, file.tell() - start)
    write_synced(folder / INDEX, pickle.dumps(dcp.Metadata(entries, storage_data=places)))
    versions = dict(sharded_backend="torch_dist", sharded_backend_version=BACKEND_VERSION)
    write_synced(
        folder / BACKEND, json.dumps(versions | dict(common_backend="torch", common_backend_version=1)).encode()
    )


def _planned(key: str, stacked: Stacked) -> tuple[dcp.TensorStorageMetadata, list[_Blob]]:
    """A tensor's entry in the index, and its blobs."""
    blobs = []
    chunks: list[dcp.ChunkStorageMetadata] = []
    for leading, tensor in stacked.items():
        for box in row_chunks(tensor.shape, _CHUNKS_A_BLOB):
            place = Box((*leading, *box.start), (1,) * len(leading) + box.size)
            index = dcp.MetadataIndex(key, place.start, len(chunks))
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(place.start), torch.Size(place.size)))
            blobs.append(_Blob(index, tensor, box, place.size))
    last = max(stacked)
    shape = torch.Size([*(number + 1 for number in last), *stacked[last].shape])
    return dcp.TensorStorageMetadata(dcp.TensorProperties(stacked[last].dtype), shape, chunks), blobs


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
