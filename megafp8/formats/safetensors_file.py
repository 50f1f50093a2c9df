"""Open another program's safetensors file, without loading its tensors.

The library reads the header, and checks that the tensors fill the rest of the file with no gap. Their bytes are then
read a box at a time. The library's own slices either map the file, which fails for one larger than memory, or load
the whole tensor.
"""

import math
import os
import re
from pathlib import Path

import torch
from safetensors import safe_open

from megafp8.checkpoint.lazy import Lazy
from megafp8.checkpoint.reading import parsing
from megafp8.checkpoint.tensor_file import DTYPES_BY_NAME
from megafp8.formats.extent import Extent


def read_tensors(path: Path) -> dict[str, Lazy]:
    tensors = {}
    # `open` comes first because its errors tell a missing file from one that may not be read.
    with parsing(path), open(path, "rb") as file, safe_open(path, framework="numpy") as header:
        end = file.seek(0, os.SEEK_END)
        for key in reversed(header.offset_keys()):
            stored = header.get_slice(key)
            size = math.prod(stored.get_shape()) * _bits(stored.get_dtype()) // 8
            end -= size
            # A type that is unknown here is no weight's. As bytes, it is refused where a weight is wanted.
            dtype = DTYPES_BY_NAME.get(stored.get_dtype(), torch.uint8)
            tensors[key] = Extent(path, offset=end, size=size).tensor(dtype, stored.get_shape())
    return dict(sorted(tensors.items()))


def _bits(dtype_name: str) -> int:
    """The first number in a name such as BF16 or F8_E4M3. BOOL has none, and takes a byte."""
    number = re.search(r"\d+", dtype_name)
    return int(number[0]) if number else 8
