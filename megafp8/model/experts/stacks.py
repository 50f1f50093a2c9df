"""Build a rank's experts: two grouped linear layers, whose parameters stack its share of each expert's tensors.

Each expert's matrices are logical tensors with names of their own. So initial weights, the gradient norm and
checkpoints do not depend on which rank holds it.
"""

from collections.abc import Callable
from functools import partial

from megafp8.config import Config
from megafp8.fp8 import Fp8State
from megafp8.model.experts.grouped import GroupedLinear
from megafp8.model.freezing import Stack, is_frozen
from megafp8.model.init import matrix_init
from megafp8.model.linear_names import ROUTED, mlp_inputs, within_block
from megafp8.model.parameter import Init, Kind, Parameter, replicated, split
from megafp8.model.runtime import Runtime
from megafp8.parallel import Piece

Share = Callable[[str], Piece]  # This rank's share of the logical tensor that has this name.


def expert_linears(layer: int, config: Config, runtime: Runtime, fp8: Fp8State) -> dict[str, GroupedLinear]:
    """`mlp_in` and `down` of block number `layer`, by their full names. ETP splits them as TP does a dense MLP."""
    model, grid, prefix = config.model, runtime.grid, f"layers.{layer}.{ROUTED.name}"
    hidden, width, etp = model.hidden_size, model.expert_ffn_size, grid.etp
    assert model.num_experts
    count = model.num_experts // grid.ep.size

    def stacked(name: str, parts: tuple[str, ...], suffix: str, share: Share, init: Init) -> Parameter | Stack:
        names = [f"{prefix}.{expert}.{part}.{suffix}" for expert in range(count * grid.ep.size) for part in parts]
        own = names[grid.ep.rank * count * len(parts) :][: count * len(parts)]
        kind: Kind = "matrix" if suffix == "weight" else "vector"
        whole = Parameter(f"{prefix}.{name}.{suffix}", list(map(share, own)), kind, init, grid.expert_data)
        whole.info = whole.info._replace(shape=(grid.ep.size * whole.info.shape[0], *whole.info.shape[1:]))
        frozen = partial(is_frozen, patterns=config.optimizer.freeze)
        # All experts count, and not just this rank's. Ranks that exchange tokens must agree on what a pass computes.
        return Stack(whole, frozen) if len(set(map(frozen, names))) > 1 else whole

    def linear(
        name: str, parts: tuple[str, ...], weights: Share, biases: Share, init: Init, owns_bias: bool
    ) -> GroupedLinear:
        weight = stacked(name, parts, "weight", weights, init)
        bias = None if model.disable_bias_linear else stacked(name, parts, "bias", biases, Init())
        recipe, fp8_wgrad = fp8.recipe(layer, within_block(ROUTED, name)), not config.precision.no_fp8_wgrad
        return GroupedLinear(weight, bias, count, recipe, runtime, fp8_wgrad, owns_bias)

    inner = mlp_inputs(model)
    return {
        f"{prefix}.mlp_in": linear(
            "mlp_in",
            inner,
            weights=partial(split, shape=(width, hidden), axis=0, group=etp),
            biases=partial(split, shape=(width,), axis=0, group=etp),
            init=matrix_init(config, len(inner) * width, hidden, branches=1),
            owns_bias=True,
        ),
        f"{prefix}.down": linear(
            "down",
            ("down",),
            weights=partial(split, shape=(hidden, width), axis=1, group=etp),
            biases=partial(replicated, shape=(hidden,), group=etp, partial=True),
            init=matrix_init(config, hidden, width, branches=2 * model.num_layers),
            owns_bias=etp.rank == 0,
        ),
    }
