"""What a block's linear layers are called, and which of them `--bf16-layers` names."""

from collections.abc import Sequence

from megafp8.config import Config
from megafp8.extension.site import LayerSpec
from megafp8.fp8.state import fp8_layers
from megafp8.model.patterns import matches

LINEARS = {"attention": ("qkv", "attention_out"), "mlp": ("mlp_in", "down")}  # The two of each kind of sublayer.


def within_block(spec: LayerSpec, name: str) -> str:
    return f"{spec.name}.{name}" if spec.name else name


def linear_weights(layer: int, specs: Sequence[LayerSpec], config: Config) -> dict[str, list[str]]:
    """The linear layers of block number `layer` by their full names, each with the logical matrices that it stacks."""
    stacked = {"qkv": ("q", "k", "v"), "mlp_in": ("gate", "up") if config.model.swiglu else ("up",)}
    return {
        f"layers.{layer}.{within_block(spec, linear)}": [
            f"layers.{layer}.{within_block(spec, part)}.weight" for part in stacked.get(linear, (linear,))
        ]
        for spec in specs
        for linear in LINEARS.get(spec.kind, ())
    }


def kept_in_bf16(linears: dict[str, list[str]], config: Config) -> list[str]:
    """A pattern may match a linear layer's own name, or that of any of its matrices, as one of `--freeze` would."""
    patterns = config.precision.bf16_layers
    return [name for name, weights in linears.items() if any(matches(each, patterns) for each in (name, *weights))]


def fp8_linears(layer: int, specs: Sequence[LayerSpec], config: Config) -> list[str]:
    """Those of a block whose products the flags put in FP8."""
    linears = linear_weights(layer, specs, config) if layer in fp8_layers(config) else {}
    kept = kept_in_bf16(linears, config)
    return [name for name in linears if name not in kept]
