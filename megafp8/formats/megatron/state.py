"""The optimizer's state in a Megatron checkpoint. The distributed one's is held to the saved weights as it is read.

An FP32 master, once rounded, is its weight. Whatever takes the moments takes the masters too, and they lie in the same
places. So a wrong decoding stops a run before its first step, and costs no pass of its own over the files.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from megafp8.checkpoint.interface import MASTER, MismatchedState
from megafp8.checkpoint.lazy import Lazy
from megafp8.config import ModelConfig
from megafp8.formats.megatron.buckets import Buckets, Mismatch, arrangements, unpack
from megafp8.formats.megatron.names import OUTPUT, WEIGHTS, State, logical_tensors, tensor_map
from megafp8.formats.settings import Settings
from megafp8.formats.tensor_map import split_name
from megafp8.optim.adamw import MOMENTS
from megafp8.optim.slots import is_expert_bias, weights_by_slot
from megafp8.parallel import Box

_KINDS = (*MOMENTS, MASTER)
# Narrower moments are scaled, and narrower masters may be mere remainders.
_PLAIN_TYPES = {(MASTER, torch.float32), *((kind, t) for kind in MOMENTS for t in (torch.float32, torch.bfloat16))}
_IN_FP8 = "q", "attention_out", "up", "down", "experts.up", "experts.down", "shared.up", "shared.down"
# An FP8 parameter is saved as its E4M3 value in 16 bits. That is off by 2^-4 of itself, or by a step near zero.
_FP8_RELATIVE, _FP8_NEAR_ZERO = 0.07, 2**-10


class StateReader:
    """Gives logical tensors such as `exp_avg/NAME`, or none if the state is not in the form that is asked for."""

    def __init__(self, path: Path, args: Settings, model: ModelConfig, state: State, weights: dict[str, Lazy]) -> None:
        """`weights` are those of `state`, by logical name."""
        self._path, self._args, self._model, self._state = path, args, model, state
        self._weights = {name: each for name, each in weights.items() if not is_expert_bias(name)}
        # The expert bias is no parameter, and is saved in FP32. So it is its own master.
        self._own_masters = {f"{MASTER}/{name}": weights[name] for name in weights if name not in self._weights}
        self._fp8 = _fp8_parameters(args, model, weights)

    def named(self, is_distributed: bool, uses_muon: bool) -> dict[str, Lazy]:
        """From tensors that are shaped like the weights."""
        slots = weights_by_slot({name: each.shape for name, each in self._weights.items()}, uses_muon)
        found = {kind: self._of_kind(kind, names) for kind, names in (slots | {MASTER: list(self._weights)}).items()}
        if not all(found[slot] for slot in slots) or self._args.switch("use_precision_aware_optimizer"):
            return {}
        tensors = {name: each for of_kind in found.values() for name, each in of_kind.items()}
        own_masters = self._own_masters if found[MASTER] else {}
        if not is_distributed:
            return own_masters | tensors
        return own_masters | {
            name: replace(each, read=functools.partial(self._read, lambda: tensors, name))
            for name, each in tensors.items()
        }

    def from_buckets(self, buckets: Buckets) -> dict[str, Lazy]:
        """They are decoded at the first read, so that nothing in them can stop a run that takes only the weights."""
        types = {(kind, flat.dtype) for bucket in buckets.values() for kind, flat in bucket.items()}
        if not types <= _PLAIN_TYPES or any(bucket.keys() != set(_KINDS) for bucket in buckets.values()):
            return {}
        decoded = functools.cache(lambda: self._decode(buckets))
        return self._own_masters | {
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
        return self._logical(kind, stored, names)

    def _logical(self, kind: str, stored: dict[str, Lazy], names: Iterable[str]) -> dict[str, Lazy]:
        """The weights stand in for the tensors that this kind lacks, since only a whole model can be taken apart."""
        logical = logical_tensors(self._path, self._model, self._state[WEIGHTS] | stored)
        return {f"{kind}/{name}": logical[name] for name in names}

    def _read(self, tensors: Callable[[], dict[str, Lazy]], name: str, box: Box) -> Tensor:
        kind, _, weight = name.partition("/")
        try:
            values = tensors()[name].read(box)
            if kind == MASTER:
                self._prove(weight, box, values)
        except Mismatch as why:
            raise MismatchedState(
                f"The distributed optimizer's state in {self._path} does not fit its weights: {why}. "
                "Resume or convert it with --no-load-optim, to go on without that state."
            ) from None
        return values

    def _decode(self, buckets: Buckets) -> dict[str, Lazy]:
        """Nothing records whose layers made the parameters, so the weights decide."""
        reasons: dict[str, None] = {}
        for arrangement in arrangements(buckets, self._args, self._model):
            try:
                state = unpack(buckets, self._state[WEIGHTS], self._model, arrangement, self._fp8)
                tensors = self._logical(MASTER, state[MASTER], self._weights)
                for name in _telling(self._model):
                    shape = self._weights[name].shape
                    row = Box(Box.whole(shape).start, (1,) * (len(shape) - 1) + shape[-1:])
                    self._prove(name, row, tensors[f"{MASTER}/{name}"].read(row))
                for kind in MOMENTS:
                    tensors |= self._logical(kind, state[kind], self._weights)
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


def _fp8_parameters(args: Settings, model: ModelConfig, names: Iterable[str]) -> set[str]:
    """The keys of those that the run held in FP8."""
    if not args.switch("fp8_param_gather"):
        return set()
    first, end = 0, model.num_layers
    if args.switch("first_last_layers_bf16"):
        first = args.count_from_zero("num_layers_at_start_in_bf16", default=1)
        end -= args.count_from_zero("num_layers_at_end_in_bf16", default=1)
    table, layers = tensor_map(model), [layer for layer in range(model.num_layers) if first <= layer < end]
    return {
        table.key(name)
        for name in names
        if (parts := split_name(name)).kind == "weight" and parts.part in _IN_FP8 and parts.layer in layers
    }


def _telling(model: ModelConfig) -> list[str]:
    """Weights of which one at least lies elsewhere under any other arrangement."""
    names = ["layers.0.attention_out.weight", "layers.0.attention_norm.weight"]
    if model.num_experts and any(model.expert_layers):
        layer = model.expert_layers.index(True)
        names += [f"layers.{layer}.experts.{expert}.down.weight" for expert in (0, model.num_experts - 1)]
    return names
