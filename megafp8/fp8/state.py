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
        """`linears` names, for each of this rank's blocks, the linear layers that the flags put in FP8."""
        self._config, self._kernels, self._device = config.precision, kernels, device
        layers = [layer for layer in linears if linears[layer]] if kernels.has_fp8_gemm else []
        self.linears = [name for layer in layers for name in linears[layer]]
        self.cached_layers = cached_layers(config, layers)
        self.statistics = Statistics()
        self.history = None
        if config.precision.recipe == "delayed" and kernels.has_fp8_gemm:
            sites = [f"{linear}.{role}" for linear in self.linears for role in ("input", "gradient")]
            self.history = AmaxHistory(sites, config.precision, device)

    def recipe(self, layer: int, linear: str) -> Recipe:
        """`linear` is its name within block number `layer`."""
        config, name = self._config, f"layers.{layer}.{linear}"
        if name not in self.linears:
            return Recipe()
        shared = name, self._kernels, self.statistics, layer in self.cached_layers, self._device
        if config.recipe == "blockwise":
            return Blockwise(*shared)
        return PerTensor(*shared, E5M2 if config.fp8_format == "hybrid" else E4M3, self.history)


def cached_layers(config: Config, in_fp8: Sequence[int]) -> list[int]:
    """Of one pipeline rank's blocks that have products in FP8, those whose weights' casts are cached: the first few."""
    precision = config.precision
    if not precision.fp8_weight_cache or config.parallel.streams_weights:
        return []
    return list(in_fp8[: precision.fp8_weight_cache_layers])


def fp8_layers(config: Config) -> range:
    """The blocks whose GEMMs the flags put in FP8, but for those that `--bf16-layers` names."""
    precision, count = config.precision, config.model.num_layers
    if precision.first_last_layers_bf16 and precision.fp8_format:
        return range(precision.num_layers_at_start_in_bf16, count - precision.num_layers_at_end_in_bf16)
    return range(count if precision.fp8_format else 0)
