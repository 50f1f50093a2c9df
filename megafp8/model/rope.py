"""The table of rotary angles, and the ways to stretch them over a longer context."""

import math

import torch
from torch import Tensor

from megafp8.config import ModelConfig


def rope_table(config: ModelConfig, positions: range, device: torch.device) -> Tensor:
    """FP32 `[positions, 2 * pairs]`, cosines then sines. Angles are formed in FP64, whatever the model's type."""
    pairs = torch.arange(config.rotary_size // 2, dtype=torch.float64, device=device)
    frequencies = config.rotary_base ** (-pairs / len(pairs))
    steps = torch.arange(positions.start, positions.stop, dtype=torch.float64, device=device)
    if config.position_embedding_type == "yarn":
        frequencies = _slowed(frequencies, _kept_by_yarn(pairs, config), config.rotary_scaling_factor)
        return (config.yarn_magnitude * _cosines_and_sines(steps, frequencies)).float()
    if config.use_rope_scaling:
        frequencies = _slowed(frequencies, _kept_by_llama_3(frequencies, config), config.rope_scaling_factor)
    return _cosines_and_sines(steps / (config.rotary_seq_len_interpolation_factor or 1), frequencies).float()


def _cosines_and_sines(steps: Tensor, frequencies: Tensor) -> Tensor:
    angles = torch.outer(steps, frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _slowed(frequencies: Tensor, kept: Tensor, factor: float) -> Tensor:
    """What turns seldom within the original context is slowed, what turns often is kept, and the rest blends."""
    return frequencies * (kept + (1 - kept) / factor)


def _kept_by_llama_3(frequencies: Tensor, config: ModelConfig) -> Tensor:
    """The blend is linear in the number of turns."""
    turns = config.rope_scaling_original_context * frequencies / (2 * math.pi)
    low, high = config.rope_scaling_low_freq_factor, config.rope_scaling_high_freq_factor
    return ((turns - low) / (high - low)).clamp(0, 1)  # A step, if the two are equal.


def _kept_by_yarn(pairs: Tensor, config: ModelConfig) -> Tensor:
    """The blend is linear in the pair's number."""

    def pair_that_turns(times: float) -> float:
        slowness = config.yarn_original_max_position_embeddings / (2 * math.pi * times)
        return len(pairs) * math.log(slowness, config.rotary_base)

    first, last = pair_that_turns(config.yarn_beta_fast), pair_that_turns(config.yarn_beta_slow)
    if config.yarn_correction_range_round_to_int:
        first, last = math.floor(first), math.ceil(last)
    # The upper bound counts channels and not pairs. Models were trained with that, so it is part of the definition.
    first, last = max(first, 0), min(last, config.rotary_size - 1)
    return 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
