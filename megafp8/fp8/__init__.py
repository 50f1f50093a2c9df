"""FP8 recipes: how a linear layer's operands are scaled and cast, and what that does to them."""

from megafp8.fp8.amaxes import Amaxes
from megafp8.fp8.recipes import Recipe, WeightMemo
from megafp8.fp8.source import Source
from megafp8.fp8.state import Fp8State

__all__ = ["Amaxes", "Fp8State", "Recipe", "Source", "WeightMemo"]
