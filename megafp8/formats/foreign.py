"""What the readers of other programs' checkpoints share: finding each logical tensor, and missing none."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.lazy import Lazy, row_chunks
from megafp8.config import ModelConfig
from megafp8.errors import UserError
from megafp8.model.outline import logical_shapes
from megafp8.parallel import Box

# What other programs save beside their weights and can rebuild: RoPE tables, causal masks, FP8 statistics.
_NOT_WEIGHTS = re.compile(r"inv_freq$|rope\.freqs$|\.attn\.(masked_)?bias$|_extra_state")


class ForeignCheckpoint(Checkpoint):
    tensors: dict[str, Lazy]  # By logical name.

    def read(self, name: str, box: Box) -> Tensor:
        return self.tensors[name].read(box)

    def dtype(self, name: str) -> torch.dtype:
        return self.tensors[name].dtype

    def verify(self) -> bool:
        for tensor in self.tensors.values():
            for box in row_chunks(tensor.shape):
                tensor.read(box)
        return all(tensor.checksummed for tensor in self.tensors.values())


class Stock:
    """A checkpoint's tensors under its own names. One that is left over means that its model is not ours."""

    def __init__(self, path: Path, tensors: Mapping[str, Any]) -> None:
        self._path = path
        self._tensors = {key: t for key, t in tensors.items() if isinstance(t, Lazy) and not _NOT_WEIGHTS.search(key)}
        self._left = dict.fromkeys(self._tensors)

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def take(self, key: str, shape: tuple[int, ...] | None = None) -> Lazy:
        """Without `shape`, any matrix will do."""
        if key not in self._tensors:
            raise UserError(
                f"{self._path} lacks {key} as a plain tensor. Check that its settings and files are one set."
            )
        tensor = self._tensors[key]
        if shape is None and (len(tensor.shape) != 2 or 0 in tensor.shape):
            raise UserError(f"{key} in {self._path} has shape {list(tensor.shape)}, but should be a matrix.")
        if shape is not None and tensor.shape != shape:
            raise UserError(
                f"{key} in {self._path} has shape {list(tensor.shape)}, but the checkpoint's settings imply "
                f"{list(shape)}. Check that its settings and files are one set."
            )
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
            raise UserError(f"{key} in {self._path} is quantised to {tensor.dtype}. Use the unquantised model.")
        self._left.pop(key, None)
        return tensor

    def logical(self, model: ModelConfig, find: Callable[[str, tuple[int, ...]], Lazy]) -> dict[str, Lazy]:
        """Every weight of `model`, from `find(name, shape)`, which takes what it needs from this stock."""
        if model.num_attention_heads % model.kv_heads or model.rotary_size % 2 or not model.head_size:
            raise UserError(
                f"{self._path} has {model.num_attention_heads} heads of width {model.head_size} in {model.kv_heads} "
                "groups, which is no model. Check its settings."
            )
        # Absurd sizes must fail here, against the files, and not while a model of those sizes is built.
        width = model.hidden_size
        find("embedding.weight", (model.vocabulary, width))
        find("layers.0.q.weight", (model.num_attention_heads * model.head_size, width))
        for name, rows in _rows_of_mlps(model).items():
            find(name, (rows, width))
        tensors = {name: find(name, shape) for name, shape in logical_shapes(model).items()}
        self.require_all_taken()
        return tensors

    def require_all_taken(self) -> None:
        if self._left:
            unused, *others = self._left
            if others:
                unused += f" and {len(others)} more"
            raise UserError(
                f"{self._path} holds {unused}, for which the model that its settings describe has no place. "
                "megafp8 reads only GPT and Llama models, with or without experts."
            )


def _rows_of_mlps(model: ModelConfig) -> dict[str, int]:
    """For each layer, of the matrices that prove its MLP's sizes."""
    first = "gate" if model.swiglu else "up"
    routed = {
        "router": model.num_experts or 0,
        f"experts.{(model.num_experts or 0) - 1}.{first}": model.expert_ffn_size,
    }
    if model.moe_shared_expert_intermediate_size:
        routed[f"shared.{first}"] = model.moe_shared_expert_intermediate_size
    return {
        f"layers.{layer}.{part}.weight": rows
        for layer, has_experts in enumerate(model.expert_layers)
        for part, rows in (routed if has_experts else {first: model.ffn_size}).items()
    }


def largest_difference(one: Lazy, other: Lazy) -> float:
    """Between the elements of two tensors that should be the same. It is infinite if their shapes or NaNs differ."""
    if one.shape != other.shape:
        return math.inf
    largest = 0.0
    for box in row_chunks(one.shape):
        first, second = one.read(box), other.read(box)
        if not torch.equal(first, second):
            differs = (first != second) & ~(first.isnan() & second.isnan())
            gaps = (first.double() - second.double()).abs().nan_to_num(nan=math.inf, posinf=math.inf)
            largest = max(largest, float(gaps.where(differs, 0).max()))
    return largest
