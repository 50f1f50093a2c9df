"""A rank's FP8 state, and the recipe that each of its linear layers gets."""

from collections.abc import Mapping, Sequence

import torch

from megafp8.config import Config
from megafp8.fp8.history import AmaxHistory
from megafp8.fp8.recipes import Blockwise, PerTensor, Recipe
from megafp8.fp8.statistics import Statistics
from megafp8.kernels import E4M3, E5M2, Kernels


class Fp8State:
    def __init__(
        self, config: Config, linears: Mapping[int, Sequence[str]], kernels: Kernels, device: torch.device
    ) -> None:
        """`linears` names the linear layers in each of this rank's blocks."""
        self._config, self._kernels, self._device = config.precision, kernels, device
        self.layers = [layer for layer in linears if layer in fp8_layers(config)] if kernels.has_fp8_gemm else []
        self.cached_layers = cached_layers(config, self.layers)
        self.statistics = Statistics()
        self.history = None
        if config.precision.recipe == "delayed" and kernels.has_fp8_gemm:
            names = [f"layers.{layer}.{linear}" for layer in self.layers for linear in linears[layer]]
            sites = [f"{linear}.{role}" for linear in names for role in ("input", "gradient")]
            self.history = AmaxHistory(sites, config.precision, device)

    def recipe(self, layer: int, linear: str) -> Recipe:
        config = self._config
        if layer not in self.layers:
            return Recipe()
        shared = f"layers.{layer}.{linear}", self._kernels, self.statistics, layer in self.cached_layers, self._device
        if config.recipe == "blockwise":
            return Blockwise(*shared)
        return PerTensor(*shared, E5M2 if config.fp8_format == "hybrid" else E4M3, self.history)


def cached_layers(config: Config, own: Sequence[int]) -> list[int]:
    """Of one pipeline rank's layers, those whose weights' casts are cached: the first few that are in FP8."""
    precision = config.precision
    if not precision.fp8_weight_cache or config.parallel.streams_weights:
        return []
    return [layer for layer in own if layer in fp8_layers(config)][: precision.fp8_weight_cache_layers]


def fp8_layers(config: Config) -> range:
    """The layers whose GEMMs the flags put in FP8."""
    precision, count = config.precision, config.model.num_layers
    if precision.first_last_layers_bf16 and precision.fp8_format:
        return range(precision.num_layers_at_start_in_bf16, count - precision.num_layers_at_end_in_bf16)
    return range(count if precision.fp8_format else 0)
