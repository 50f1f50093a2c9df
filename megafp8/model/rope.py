"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from megafp8.config import ModelConfig


def rope_table(config: ModelConfig, positions: range, device: torch.device) -> Tensor:
    """FP32 `[positions, 2 * pairs]`, cosines then sines. Angles are formed in FP64, whatever the model's type."""
    pairs = config.rotary_size // 2
    frequencies = config.rotary_base ** (-torch.arange(pairs, dtype=torch.float64, device=device) / pairs)
    if config.use_rope_scaling:
        # Llama 3.1 slows what turns seldom within its original context, keeps what turns often, and blends between.
        turns = config.rope_scaling_original_context * frequencies / (2 * math.pi)
        low, high = config.rope_scaling_low_freq_factor, config.rope_scaling_high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)  # A step, if the two are equal.
        frequencies = frequencies * (kept + (1 - kept) / config.rope_scaling_factor)
    steps = torch.arange(positions.start, positions.stop, dtype=torch.float64, device=device)
    angles = torch.outer(steps / (config.rotary_seq_len_interpolation_factor or 1), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()
