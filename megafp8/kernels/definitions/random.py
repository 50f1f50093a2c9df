"""Random numbers as a pure function of (key, row, column), so that no generator is ever saved or shared."""

import hashlib

import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div
from megafp8.kernels.fp8_tensor import GROUP

_LOW = 0xFFFFFFFF


def make_key(*parts: object) -> int:
    """A 63-bit key for a use of randomness, named by its parts: seed, site, step and so on."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def random_bits(key: int, rows: Tensor, columns: int) -> Tensor:
    """32 random bits, as int64 `[len(rows), columns]`. `rows` holds an int64 identity for each row.

    SplitMix64 gives each row a 64-bit stream, and two rounds of a 32-bit mixer give each column its bits.
    """
    stream = rows * _signed(0x9E3779B97F4A7C15) + key
    stream = (stream ^ _shift(stream, 30)) * _signed(0xBF58476D1CE4E5B9)
    stream = (stream ^ _shift(stream, 27)) * _signed(0x94D049BB133111EB)
    stream = (stream ^ _shift(stream, 31)).unsqueeze(1)
    column = torch.arange(columns, device=rows.device)
    return _mix((_mix(column ^ (stream & _LOW)) + _shift(stream, 32)) & _LOW)


def flat_bits(key: int, offset: int, count: int, device: torch.device) -> Tensor:
    """Bits that round `count` elements of a flat tensor from `offset`, a multiple of 128. A row is a group of 128.

    A rounding needs only 16 random bits, so two neighbours share one draw. Those bits are the top half of each result,
    and its bottom half is the middle of the range that they leave open.
    """
    groups = torch.arange(offset // GROUP, ceil_div(offset + count, GROUP), device=device)
    draws = random_bits(key, groups, GROUP // 2)
    halves = torch.stack([draws & 0xFFFF, draws >> 16], dim=2)
    return (halves << 16 | 0x8000).flatten()[:count]


def uniform(bits: Tensor) -> Tensor:
    """FP32 values in [0, 1), from the top 24 bits."""
    return (bits >> 8).float() * 2.0**-24


def round_stochastically(x: Tensor, bits: Tensor) -> Tensor:
    """FP32 to BF16, right on average: add 16 random bits below the kept ones, then truncate."""
    noisy = (x.view(torch.int32) + (bits >> 16).int()) & -0x10000
    return torch.where(x.isfinite(), noisy.view(torch.float32), x).bfloat16()


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _LOW
    x = ((x ^ (x >> 15)) * 0x846CA68B) & _LOW
    return x ^ (x >> 16)


def _shift(x: Tensor, bits: int) -> Tensor:
    """Shift right as if unsigned."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _signed(constant: int) -> int:
    return constant - (1 << 64)
