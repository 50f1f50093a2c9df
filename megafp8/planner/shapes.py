"""Sizes that suit tensor cores badly once they are sharded, and the nearest that suit them well."""

from collections.abc import Iterator
from typing import NamedTuple

from megafp8.arithmetic import ceil_div, round_up
from megafp8.config import Config
from megafp8.fp8.gemm import ALIGNMENT
from megafp8.kernels import GROUP

TILE = 64  # A GEMM's side should be whole tiles.
HEAD_STEP = 32  # Attention kernels are built for heads of these multiples, and pad the others.


class Side(NamedTuple):
    """One side of a rank's GEMMs, and the flag that sets it."""

    flag: str
    value: int  # The flag's.
    length: int  # What a rank gets of it.
    step: int  # The multiples of this are the flag's values that give whole tiles.


def shape_advice(config: Config) -> list[str]:
    model, parallel = config.model, config.parallel
    fp8 = bool(config.precision.fp8_format)
    tile = GROUP if config.precision.recipe == "blockwise" else TILE
    tokens = config.batch.micro_batch_size * config.data.seq_length // parallel.cp
    sides = [
        Side("--hidden-size", model.hidden_size, length=model.hidden_size, step=tile),
        *(Side(flag, width, length=width // ranks, step=tile * ranks) for flag, width, ranks in _mlp_widths(config)),
        Side("--seq-length", config.data.seq_length, length=tokens, step=tile * parallel.cp),
    ]
    lines = []
    for side in sides:
        if side.length % tile:
            harm = _harm(side.length, tile, fp8)
            sizes = _nearest(side.value, side.step)
            lines.append(f"{side.flag} {side.value} gives GEMMs a side of {side.length}, {harm}. Use {sizes}.")
    if model.head_size % HEAD_STEP:
        harm = "which no fast attention kernel takes" if model.head_size % 8 else "which attention kernels pad"
        sizes = _nearest(model.head_size, HEAD_STEP)
        lines.append(f"Heads are {model.head_size} wide, {harm}. Choose the heads, or --kv-channels, for {sizes}.")
    rows = round_up(ceil_div(model.vocabulary, parallel.tp), parallel.make_vocab_size_divisible_by)
    if rows % TILE:
        harm = _harm(rows, TILE, fp8=False)
        lines.append(f"The vocabulary gives GEMMs a side of {rows}, {harm}. Use --make-vocab-size-divisible-by 128.")
    return lines


def _mlp_widths(config: Config) -> Iterator[tuple[str, int, int]]:
    """For each kind of MLP that the model has: its flag, its width, and the ranks that share that."""
    model, parallel = config.model, config.parallel
    if not all(model.expert_layers):
        yield "--ffn-hidden-size", model.ffn_size, parallel.tp
    if model.num_experts:
        yield "--moe-ffn-hidden-size", model.expert_ffn_size, parallel.etp
        if shared := model.moe_shared_expert_intermediate_size:
            yield "--moe-shared-expert-intermediate-size", shared, parallel.tp


def _harm(side: int, tile: int, fp8: bool) -> str:
    if fp8 and side % ALIGNMENT:
        return f"which is no multiple of {ALIGNMENT}, so FP8 operands are padded in copies"
    if side % 8:
        return "which is no multiple of 8, so they miss the fast tensor-core kernels"
    return f"which is no multiple of {tile}, so their last tile is part empty"


def _nearest(size: int, step: int) -> str:
    below = size // step * step
    return f"{below} or {below + step}" if below else str(step)
