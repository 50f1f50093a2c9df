"""The optimizer's state in a Megatron checkpoint. The distributed one's is held to the saved weights as it is read.

An FP32 master, once rounded, is its weight. Whatever takes the moments takes the masters too, and they lie in the same
places. So a wrong decoding stops a run before its first step, and costs no pass of its own over the files.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from megafp8.checkpoint.interface import MASTER
from megafp8.checkpoint.lazy import Lazy
from megafp8.config import ModelConfig
from megafp8.errors import UserError
from megafp8.formats.megatron.buckets import ORDERS, Buckets, Mismatch, count_ranks, unpack
from megafp8.formats.megatron.names import OUTPUT, WEIGHTS, State, logical_tensors, tensor_map
from megafp8.formats.settings import Settings
from megafp8.optim.adamw import MOMENTS
from megafp8.optim.slots import weights_by_slot
from megafp8.parallel import Box

_KINDS = (*MOMENTS, MASTER)
# Narrower moments are scaled, and narrower masters may be mere remainders.
_PLAIN_TYPES = {(MASTER, torch.float32), *((kind, t) for kind in MOMENTS for t in (torch.float32, torch.bfloat16))}
_EXCHANGED = ("layers.0.attention_out.weight", "layers.0.attention_norm.weight")  # By the two orders of a layer.
# An FP8 parameter is saved as its E4M3 value in 16 bits. That is off by 2^-4 of itself, or by a step near zero.
_FP8_RELATIVE, _FP8_NEAR_ZERO = 0.07, 2**-10


class StateReader:
    """Gives logical tensors such as `exp_avg/NAME`, or none if the state is not in the form that is asked for."""

    def __init__(
        self, path: Path, args: Settings, model: ModelConfig, state: State, shards: int, weights: dict[str, Lazy]
    ) -> None:
        """`weights` are those of `state`, by logical name."""
        self._path, self._args, self._model, self._state, self._shards = path, args, model, state, shards
        self._weights = weights
        self._fp8 = _fp8_parameters(args, model)

    def named(self, is_distributed: bool, uses_muon: bool) -> dict[str, Lazy]:
        """From tensors that are shaped like the weights."""
        slots = weights_by_slot({name: each.shape for name, each in self._weights.items()}, uses_muon)
        found = {kind: self._of_kind(kind, names) for kind, names in (slots | {MASTER: list(self._weights)}).items()}
        if not all(found[slot] for slot in slots) or self._args.switch("use_precision_aware_optimizer"):
            return {}
        tensors = {name: each for of_kind in found.values() for name, each in of_kind.items()}
        if not is_distributed:
            return tensors
        return {
            name: replace(each, read=functools.partial(self._read, lambda: tensors, name))
            for name, each in tensors.items()
        }

    def from_buckets(self, buckets: Buckets) -> dict[str, Lazy]:
        """They are decoded at the first read, so that nothing in them can stop a run that takes only the weights."""
        types = {(kind, flat.dtype) for bucket in buckets.values() for kind, flat in bucket.items()}
        if not types <= _PLAIN_TYPES or any(bucket.keys() != set(_KINDS) for bucket in buckets.values()):
            return {}
        decoded = functools.cache(lambda: self._decode(buckets))
        return {
            f"{kind}/{name}": Lazy(weight.shape, dtype, functools.partial(self._read, decoded, f"{kind}/{name}"))
            for kind, dtype in types
            for name, weight in self._weights.items()
        }

    def _of_kind(self, kind: str, names: list[str]) -> dict[str, Lazy]:
        """Nothing, unless the kind has just those logical weights, in their shapes."""
        weights, stored, table = self._state[WEIGHTS], self._state.get(kind, {}), tensor_map(self._model)
        keys = {table.key(name) for name in names}
        if stored.keys() - {OUTPUT} != keys - {OUTPUT} or (OUTPUT in keys and OUTPUT not in stored):
            return {}  # A tied embedding may have a copy under that key.
        if any(stored[key].shape != weights[key].shape for key in keys):
            return {}
        # The weights stand in for the tensors that this kind lacks, since only a whole model can be taken apart.
        logical = logical_tensors(self._path, self._model, weights | stored, self._shards)
        return {f"{kind}/{name}": logical[name] for name in names}

    def _logical(self, state: State, shards: int) -> dict[str, Lazy]:
        return {
            f"{kind}/{name}": tensor
            for kind, stored in state.items()
            for name, tensor in logical_tensors(self._path, self._model, stored, shards).items()
        }

    def _read(self, tensors: Callable[[], dict[str, Lazy]], name: str, box: Box) -> Tensor:
        kind, _, weight = name.partition("/")
        try:
            values = tensors()[name].read(box)
            if kind == MASTER:
                self._prove(weight, box, values)
        except Mismatch as why:
            raise UserError(
                f"The distributed optimizer's state in {self._path} does not fit its weights: {why}. "
                "Resume or convert it with --no-load-optim, to go on without that state."
            ) from None
        return values

    def _decode(self, buckets: Buckets) -> dict[str, Lazy]:
        """Nothing records whose layers made the parameters, so the weights decide."""
        ranks = count_ranks(buckets)
        sizes = [tp for tp in range(1, ranks + 1) if ranks % tp == 0]
        if "tensor_model_parallel_size" in self._args.values:
            sizes = [self._args.count("tensor_model_parallel_size")]
        reasons: dict[str, None] = {}
        for tp in sizes:
            for order in ORDERS:
                try:
                    state = unpack(buckets, self._state[WEIGHTS], self._model, order, tp, self._fp8)
                    tensors = self._logical(state, shards=tp)
                    for name in _EXCHANGED:
                        shape = self._weights[name].shape
                        row = Box(Box.whole(shape).start, (1,) * (len(shape) - 1) + shape[-1:])
                        self._prove(name, row, tensors[f"{MASTER}/{name}"].read(row))
                    return tensors
                except Mismatch as why:
                    reasons[str(why)] = None
        raise Mismatch(", or ".join(reasons))

    def _prove(self, name: str, box: Box, masters: Tensor) -> None:
        weights = self._weights[name].read(box)
        if torch.equal(masters.to(weights.dtype), weights):
            return
        key = tensor_map(self._model).key(name)
        if key in self._fp8:
            sizes = masters.abs()
            if ((masters - weights).abs() <= _FP8_RELATIVE * sizes + _FP8_NEAR_ZERO * sizes.max()).all():
                return
        raise Mismatch(f"the masters of {key} do not round to its saved values")


def _fp8_parameters(args: Settings, model: ModelConfig) -> set[str]:
    """The keys of those that the run held in FP8."""
    if not args.switch("fp8_param_gather"):
        return set()
    first, end = 0, model.num_layers
    if args.switch("first_last_layers_bf16"):
        first = args.values.get("num_layers_at_start_in_bf16", 1)
        end -= args.values.get("num_layers_at_end_in_bf16", 1)
    table, parts = tensor_map(model), ("q", "attention_out", "up", "down")
    layers = [layer for layer in range(model.num_layers) if first <= layer < end]
    return {table.key(f"layers.{layer}.{part}.weight") for layer in layers for part in parts}
