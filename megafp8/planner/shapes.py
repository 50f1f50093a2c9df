"""Sizes that suit tensor cores badly once they are sharded, and the nearest that suit them well."""

from megafp8.arithmetic import ceil_div, round_up
from megafp8.config import Config
from megafp8.fp8.gemm import ALIGNMENT
from megafp8.kernels import GROUP

TILE = 64  # A GEMM's side should be whole tiles.
HEAD_STEP = 32  # Attention kernels are built for heads of these multiples, and pad the others.


def shape_advice(config: Config) -> list[str]:
    model, parallel, batch = config.model, config.parallel, config.batch.micro_batch_size
    fp8 = bool(config.precision.fp8_format)
    tile = GROUP if config.precision.recipe == "blockwise" else TILE
    tokens = batch * config.data.seq_length // parallel.cp
    sides = [
        ("--hidden-size", model.hidden_size, model.hidden_size, tile),
        ("--ffn-hidden-size", model.ffn_size, model.ffn_size // parallel.tp, tile * parallel.tp),
        ("--seq-length", config.data.seq_length, tokens, tile * parallel.cp),
    ]
    lines = [
        f"{name} {size} gives GEMMs a side of {side}, {_harm(side, tile, fp8)}. Use {_nearest(size, step)}."
        for name, size, side, step in sides
        if side % tile
    ]
    if model.head_size % HEAD_STEP:
        harm = "which no fast attention kernel takes" if model.head_size % 8 else "which attention kernels pad"
        sizes = _nearest(model.head_size, HEAD_STEP)
        lines.append(f"Heads are {model.head_size} wide, {harm}. Choose the heads, or --kv-channels, for {sizes}.")
    multiple = parallel.make_vocab_size_divisible_by
    if (rows := round_up(ceil_div(model.vocabulary, parallel.tp), multiple)) % TILE:
        harm = _harm(rows, TILE, fp8=False)
        lines.append(f"The vocabulary gives GEMMs a side of {rows}, {harm}. Use --make-vocab-size-divisible-by 128.")
    return lines


def _harm(side: int, tile: int, fp8: bool) -> str:
    if fp8 and side % ALIGNMENT:
        return f"which is no multiple of {ALIGNMENT}, so FP8 operands are padded in copies"
    if side % 8:
        return "which is no multiple of 8, so they miss the fast tensor-core kernels"
    return f"which is no multiple of {tile}, so their last tile is part empty"


def _nearest(size: int, step: int) -> str:
    below = size // step * step
    return f"{below} or {below + step}" if below else str(step)
