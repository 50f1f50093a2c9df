"""Matrices in FP8, as serving programs keep them: E4M3 values, and a scale for each block that multiplies them.

Two forms are in use, and `quantization_config` in `config.json` says which. The one that DeepSeek began, "fp8", has
blocks of 128 x 128. That of compressed-tensors also has a scale for each row. Both can have one for a whole matrix.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div
from megafp8.checkpoint.lazy import CHUNK, Lazy, new_chunk
from megafp8.errors import UserError
from megafp8.formats.huggingface.names import HEAD
from megafp8.formats.settings import MAX_STORED_SIZE, Settings
from megafp8.parallel import Box

E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(E4M3).max
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # After the weight's key. Despite its name, the first multiplies too.
# With these a server rounds activations and its cache. They are no part of the weights.
_SERVING_SCALES = re.compile(r"\.(input|activation|output|q|k|v|kv|prob)_scale$")


class Block(NamedTuple):
    """The elements that share a scale. The last in each direction may be cut short."""

    rows: int
    columns: int

    def within(self, shape: tuple[int, ...]) -> "Block":
        return Block(min(self.rows, shape[0]), min(self.columns, shape[1]))

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        return ceil_div(shape[0], self.rows), ceil_div(shape[1], self.columns)


_SQUARE = Block(128, 128)
_ROW = Block(1, MAX_STORED_SIZE)
_WHOLE = Block(MAX_STORED_SIZE, MAX_STORED_SIZE)


@dataclass(frozen=True)
class Form:
    """One that is written."""

    block: Block
    scale_suffix: str
    scale_precision: torch.dtype  # Scales are rounded to this before they are used, and are stored in FP32.
    config: dict[str, Any]  # The `quantization_config`, without the modules that are not in FP8.
    lists_of_others: tuple[str, ...]  # Its keys that name those.

    def config_without(self, modules: Collection[str]) -> dict[str, Any]:
        """The output layer is never in FP8."""
        return self.config | {key: [HEAD, *modules] for key in self.lists_of_others}


_BY_BLOCK = Form(
    _SQUARE,
    scale_suffix="_scale_inv",
    scale_precision=torch.float32,
    config={
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(_SQUARE),
    },
    lists_of_others=("modules_to_not_convert", "ignored_layers"),  # For transformers, and for vLLM.
)
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_BY_ROW = Form(
    _ROW,
    scale_suffix="_scale",
    scale_precision=torch.bfloat16,  # Otherwise transformers would round them so, under values that fit the exact ones.
    config={
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {**_FLOAT8, "strategy": "channel", "dynamic": False},
                "input_activations": {**_FLOAT8, "strategy": "token", "dynamic": True},
            }
        },
    },
    lists_of_others=("ignore",),
)


def form_for(matrices: Collection[Lazy]) -> Form:
    """vLLM cannot fuse matrices whose last blocks are cut short, and transformers cannot decode them on a CPU."""
    blocks_fit = all(size % _SQUARE.rows == 0 for matrix in matrices for size in matrix.shape)
    return _BY_BLOCK if blocks_fit else _BY_ROW


def encoded(matrix: Lazy, form: Form) -> Iterator[Tensor]:
    """The FP8 values, a band of whole blocks at a time, and then all the scales."""
    rows, columns = matrix.shape
    block = form.block.within(matrix.shape)
    band_rows = block.rows * max(1, CHUNK // (block.rows * columns))
    scales = []
    for first in range(0, rows, band_rows):
        band = Box((first, 0), (min(band_rows, rows - first), columns))
        values = new_chunk(band.size, torch.float32).copy_(matrix.read(band))
        blocks = values.view(-1, block.rows, columns // block.columns, block.columns)
        amax = torch.maximum(blocks.amax(dim=(1, 3), keepdim=True), -blocks.amin(dim=(1, 3), keepdim=True))
        scale = (amax / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
        scale = scale.where(amax > 0, 1.0).to(form.scale_precision).float()
        blocks.div_(scale).clamp_(-_LARGEST, _LARGEST)  # The scale may have been rounded down.
        scales.append(scale.flatten())
        yield new_chunk(band.size, E4M3).copy_(values)
    yield torch.cat(scales)


def declared_blocks(settings: Settings) -> set[Block]:
    """Those that a model's scales may cover. Empty if it is not quantised, and an error if not to FP8."""
    key = "quantization_config"
    if not settings.section(key):
        return set()
    quantization = settings.inner(key)
    if "quant_method" not in quantization.values:
        raise settings.unsupported(key, "Use the unquantised model.")
    if quantization.choice("quant_method", "fp8", "compressed-tensors") == "fp8":
        quantization.choice("fmt", "e4m3", "float8_e4m3fn")
        return {_WHOLE, _block(quantization, "weight_block_size", default=_SQUARE)}
    quantization.choice("format", "float-quantized", "naive-quantized", "mixed-precision")
    quantization.choice("transform_config", None, {})  # Rotations, which the model would have to apply as it runs.
    quantization.inner("sparsity_config").choice("format", "dense")
    groups = quantization.inner("config_groups")
    if not groups.values:
        raise settings.unsupported(key, "It needs config_groups.")
    return {_group_block(groups.inner(name).inner("weights")) for name in groups.values}


def _group_block(weights: Settings) -> Block:
    for key, value in _FLOAT8.items():
        weights.choice(key, value)
    strategy = weights.choice("strategy", "tensor", "channel", "block")
    if strategy == "block":
        return _block(weights, "block_structure", default=_SQUARE)
    return _ROW if strategy == "channel" else _WHOLE


def _block(settings: Settings, key: str, default: Block) -> Block:
    match settings.get(key, default):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Block(rows, columns)
    raise settings.unsupported(key, "It needs two sizes, such as [128, 128].")


def decoded(path: Path, stored: Mapping[str, Any], blocks: Collection[Block]) -> dict[str, Any]:
    """The tensors with each FP8 matrix in FP32, and without the scales."""
    tensors = {key: tensor for key, tensor in stored.items() if not _SERVING_SCALES.search(key)}
    for key, matrix in stored.items():
        if not (isinstance(matrix, Lazy) and matrix.dtype == E4M3 and len(matrix.shape) == 2 and all(matrix.shape)):
            continue
        scale_key = next((key + suffix for suffix in _SCALE_SUFFIXES if key + suffix in tensors), "")
        scales = tensors.pop(scale_key, None)
        if not isinstance(scales, Lazy):
            raise UserError(f"{key} in {path} is in FP8, but has no scales. Check that the files are one set.")
        if not scales.dtype.is_floating_point or scales.dtype.itemsize < 2:
            raise UserError(f"{scale_key} in {path} is not in FP32, BF16 or FP16. Use the unquantised model.")
        fitting = {block.within(matrix.shape) for block in blocks if _fits(scales, block.grid(matrix.shape))}
        if len(fitting) != 1:
            raise UserError(
                f"{scale_key} in {path} has shape {list(scales.shape)}, which does not tell the blocks of a matrix of "
                f"{list(matrix.shape)} under its quantization_config. Check that its settings and files are one set."
            )
        tensors[key] = _scaled(matrix, scales, fitting.pop())
    return tensors


def _fits(scales: Lazy, grid: tuple[int, int]) -> bool:
    """Writers differ in whether they keep the last axes, where those have one element."""
    return (*scales.shape, 1, 1)[: max(2, len(scales.shape))] == grid


def _scaled(matrix: Lazy, scales: Lazy, block: Block) -> Lazy:
    def read(box: Box) -> Tensor:
        grid = scales.read(Box.whole(scales.shape)).reshape(block.grid(matrix.shape)).float()
        rows = torch.arange(box.start[0], box.stop[0]) // block.rows
        columns = torch.arange(box.start[1], box.stop[1]) // block.columns
        factors = torch.index_select(grid[rows], 1, columns, out=new_chunk(box.size, torch.float32))
        return new_chunk(box.size, torch.float32).copy_(matrix.read(box)).mul_(factors)

    return Lazy(matrix.shape, torch.float32, read, checksummed=matrix.checksummed and scales.checksummed)
