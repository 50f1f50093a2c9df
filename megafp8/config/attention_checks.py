"""Check the flags of RoPE, of the ways to stretch it, and of windows."""

import re
from collections.abc import Iterator

from megafp8.config.config import Config
from megafp8.config.limits import MAX_POSITIONS
from megafp8.config.model import ModelConfig
from megafp8.errors import UserError


def attention_problems(config: Config) -> Iterator[str]:
    model = config.model
    yield from _rope(model)
    if model.position_embedding_type == "yarn":
        yield from _yarn(model)
    elif model.rotary_scaling_factor != 1:  # Megatron would pass over it, but some forks stretch any RoPE by it.
        yield (
            f"--rotary-scaling-factor {model.rotary_scaling_factor:g} is YaRN's. Give --position-embedding-type yarn, "
            "or stretch RoPE evenly with --rotary-seq-len-interpolation-factor."
        )
    if problem := _window(model):
        yield problem
        return
    try:
        _ = model.rotary_layers, model.windows
    except UserError as error:
        yield str(error)


def require_sound_yarn(source: object, model: ModelConfig) -> None:
    """Of a model that another program's file describes."""
    if problem := next(_yarn(model), None):
        raise UserError(f"{source} describes a YaRN that megafp8 cannot reproduce. In terms of its flags: {problem}")


def _yarn(model: ModelConfig) -> Iterator[str]:
    if model.rotary_scaling_factor < 1:
        yield "--rotary-scaling-factor must be at least 1."
    if model.rotary_percent != 1:
        yield (
            f"YaRN does not take --rotary-percent {model.rotary_percent:g}: Megatron would rotate whole heads, and "
            "transformers only that share. Stretch such a model with --use-rope-scaling."
        )
    if model.rotary_base <= 1:
        yield "YaRN needs a --rotary-base above 1."
    if model.yarn_beta_fast < model.yarn_beta_slow:
        yield "--yarn-beta-fast must be at least --yarn-beta-slow."


def _rope(model: ModelConfig) -> Iterator[str]:
    if model.rotary_size % 2 or model.rotary_size > model.head_size:
        yield (
            f"RoPE rotates pairs of channels, but --rotary-percent {model.rotary_percent:g} of a head of "
            f"{model.head_size} is {model.rotary_size}. Make that even, and no more than the head."
        )
    if model.use_rope_scaling and model.rope_scaling_high_freq_factor < model.rope_scaling_low_freq_factor:
        yield "--rope-scaling-high-freq-factor must be at least --rope-scaling-low-freq-factor."


def _window(model: ModelConfig) -> str | None:
    if not model.window_size:
        return None
    sides = [side.strip() for side in model.window_size.strip("()[] ").split(",")]
    if len(sides) != 2 or not re.fullmatch(r"-?\d{1,38}", sides[0]) or sides[1] != "0":
        return f"--window-size {model.window_size} must be LEFT,0, as in 4095,0, since attention is causal."
    if not -1 <= int(sides[0]) <= MAX_POSITIONS:
        return f"--window-size {model.window_size} must have a LEFT from 0 to {MAX_POSITIONS:,}, or -1 for none."
    return None
