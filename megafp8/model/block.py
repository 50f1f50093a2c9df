"""Build one transformer block: its parameters, how they are sharded, and its two sublayers."""

from collections.abc import Callable

from torch import Tensor

from megafp8.config import Config
from megafp8.fp8 import Fp8State
from megafp8.kernels.definitions.random import make_key
from megafp8.model.activation import Activation
from megafp8.model.attention import AttentionCore
from megafp8.model.core import Core
from megafp8.model.linear import Linear
from megafp8.model.norm import Norm
from megafp8.model.parameter import Init, Parameter, split, vector
from megafp8.model.runtime import Runtime
from megafp8.model.sublayer import Dropout, Sublayer
from megafp8.parallel import SOLO, Group

# From this share of the MLP's width on, the down projection's weight gradient outlasts a 16-bit reduce-scatter of the
# stream. It is the arithmetic rate over the link's: about 1,270 TFLOP/s in FP8 and 360 GB/s on an H100.
HIDING_WIDTH = 3400


def build_block(
    layer: int, config: Config, runtime: Runtime, fp8: Fp8State, rope: Callable[[int], Tensor]
) -> tuple[Sublayer, Sublayer]:
    model, grid, kernels, overlaps = config.model, runtime.grid, runtime.kernels, config.parallel.overlaps_tp
    hidden, prefix, biased = model.hidden_size, f"layers.{layer}.", not model.disable_bias_linear
    q_width, kv_width = model.num_attention_heads * model.head_size, model.kv_heads * model.head_size

    def linear(name: str, weight: Parameter, bias: Parameter | None, column: bool) -> Linear:
        weight.in_fp8_gemm = layer in fp8.layers
        fp8_wgrad = not (weight.in_fp8_gemm and config.precision.no_fp8_wgrad)
        return Linear(weight, bias, column, fp8.recipe(layer, name), runtime, fp8_wgrad, overlaps)

    def column(name: str, outputs: list[tuple[str, int, Group]], has_bias: bool) -> Linear:
        def stacked(suffix: str, columns: tuple[int, ...], init: Init) -> Parameter:
            pieces = [split(f"{prefix}{n}.{suffix}", (rows, *columns), 0, grid.tp, same) for n, rows, same in outputs]
            return Parameter(f"{prefix}{name}.{suffix}", pieces, "matrix" if columns else "vector", init, grid.data)

        weight = stacked("weight", (hidden,), _init(config, sum(rows for _, rows, _ in outputs), hidden, 1))
        return linear(name, weight, stacked("bias", (), Init()) if has_bias else None, column=True)

    def sublayer(norm: str, first: Linear, core: Core, name: str, width: int, module: str) -> Sublayer:
        piece = split(f"{prefix}{name}.weight", (hidden, width), 1, grid.tp)
        weight = Parameter(piece.name, [piece], "matrix", _init(config, hidden, width, 2 * model.num_layers), grid.data)
        return Sublayer(
            norm=Norm(prefix + norm, hidden, model, runtime, partial=grid.sp.size > 1),
            first=first,
            core=core,
            second=linear(name, weight, None, column=False),
            bias=vector(f"{prefix}{name}.bias", hidden, 0.0, grid, grid.sp.size > 1) if biased else None,
            dropout=Dropout(
                config.random.hidden_dropout, make_key(config.random.seed, "dropout", layer, name), kernels
            ),
            saves_fp8=config.precision.saves_fp8,
            recomputes=module in config.compute.recomputed,
            # A wide MLP hides its own traffic with one weight gradient, and lends the other to attention.
            postpones=overlaps and module == "mlp" and width // grid.tp.size >= HIDING_WIDTH,
        )

    heads = [("q", q_width, SOLO), ("k", kv_width, grid.kv), ("v", kv_width, grid.kv)]
    inner = [(name, model.ffn_size, SOLO) for name in (["gate", "up"] if model.swiglu else ["up"])]
    qkv, attention = column("qkv", heads, biased or model.add_qkv_bias), AttentionCore(layer, config, runtime, rope)
    activation = Activation(model.activation, model.ffn_size // grid.tp.size, kernels)
    return (
        sublayer("attention_norm", qkv, attention, "attention_out", q_width, "core_attn"),
        sublayer("mlp_norm", column("mlp_in", inner, biased), activation, "down", model.ffn_size, "mlp"),
    )


def _init(config: Config, rows: int, columns: int, branches: int) -> Init:
    """Matrices that write to the residual stream are scaled down by the root of the number of such branches."""
    if config.random.init_method_xavier_uniform:
        return Init((2 / (rows + columns)) ** 0.5, "uniform")
    return Init(config.random.init_method_std / branches**0.5, "normal")
