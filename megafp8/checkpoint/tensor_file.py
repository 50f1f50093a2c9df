"""Write a safetensors file a chunk at a time. The library writes only what is all in memory."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.checkpoint.reading import crc32, raw_bytes
from megafp8.files import open_synced

DTYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
    torch.float64: "F64",
}
DTYPES_BY_NAME = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def write_tensors(
    path: Path, layout: Sequence[tuple[str, torch.dtype, Sequence[int]]], chunks: Iterable[Tensor]
) -> list[tuple[int, int]]:
    """Write and sync a file of (key, type, shape) tensors, whose bytes are those of `chunks` end to end.

    The file is the header's length in 8 bytes, the header as JSON padded to 8 bytes, and then the data. A second
    thread takes each chunk's checksum while this one writes it. Returns each chunk's offset in the file and its CRC-32.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, dtype, shape in layout:
        start = size
        size += math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    placed = []
    with open_synced(path) as file, ThreadPoolExecutor(max_workers=1) as pool:
        file.write(len(text).to_bytes(8, "little") + text)
        for chunk in chunks:
            data = raw_bytes(chunk.cpu().contiguous())
            offset = file.tell()
            checksum = pool.submit(crc32, data)
            file.write(data)
            if hasattr(os, "posix_fadvise"):  # Linux then starts writing out, instead of leaving it all to the sync.
                os.posix_fadvise(file.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)
            placed.append((offset, checksum.result()))
        assert file.tell() == 8 + len(text) + size, "the chunks do not match the layout"
    return placed
