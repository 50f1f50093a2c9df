"""What a block's linear layers are called, and which of them `--bf16-layers` names."""

from collections.abc import Sequence

from megafp8.config import Config, ModelConfig
from megafp8.extension.site import LayerSpec
from megafp8.fp8.state import fp8_layers
from megafp8.model.patterns import matches

LINEARS = {"attention": ("qkv", "attention_out"), "mlp": ("mlp_in", "down")}  # The two of each kind of sublayer.
# The two MLPs within a mixture of experts. Their linear layers are named as those of such MLPs would be.
ROUTED, SHARED = LayerSpec("mlp", "experts"), LayerSpec("mlp", "shared")


def within_block(spec: LayerSpec, name: str) -> str:
    return f"{spec.name}.{name}" if spec.name else name


def is_mixture(layer: int, spec: LayerSpec, model: ModelConfig) -> bool:
    """In a block with experts they stand for the MLP that has no name. An extension's further MLPs stay dense."""
    return spec.kind == "mlp" and not spec.name and model.expert_layers[layer]


def mlp_inputs(model: ModelConfig) -> tuple[str, ...]:
    return ("gate", "up") if model.swiglu else ("up",)


def linear_weights(layer: int, specs: Sequence[LayerSpec], config: Config) -> dict[str, list[str]]:
    """The linear layers of block number `layer` by their full names, each with the logical matrices that it stacks."""
    model = config.model
    stacked = {"qkv": ("q", "k", "v"), "mlp_in": mlp_inputs(model)}
    found = {}

    def add(spec: LayerSpec, members: Sequence[str] = ("",)) -> None:
        at = f"layers.{layer}.{within_block(spec, '')}"
        for linear in LINEARS.get(spec.kind, ()):
            parts = stacked.get(linear, (linear,))
            found[at + linear] = [f"{at}{member}{part}.weight" for member in members for part in parts]

    for spec in specs:
        if not is_mixture(layer, spec, model):
            add(spec)
            continue
        if model.moe_shared_expert_intermediate_size:
            add(SHARED)
        add(ROUTED, [f"{expert}." for expert in range(model.num_experts or 0)])
    return found


def kept_in_bf16(linears: dict[str, list[str]], config: Config) -> list[str]:
    """A pattern may match a linear layer's own name, or that of any of its matrices, as one of `--freeze` would."""
    patterns = config.precision.bf16_layers
    if not patterns:
        return []
    return [name for name, weights in linears.items() if any(matches(each, patterns) for each in (name, *weights))]


def fp8_linears(layer: int, specs: Sequence[LayerSpec], config: Config) -> list[str]:
    """Those of a block whose products the flags put in FP8."""
    linears = linear_weights(layer, specs, config) if layer in fp8_layers(config) else {}
    kept = kept_in_bf16(linears, config)
    return [name for name in linears if name not in kept]
