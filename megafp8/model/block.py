"""Build one transformer block: its parameters, how they are sharded, and its layers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.extension.site import LayerSpec, Make, Site, layers_at, standard_block
from megafp8.fp8 import Fp8State
from megafp8.kernels.definitions.random import make_key
from megafp8.model.activation import Activation
from megafp8.model.attention import AttentionCore
from megafp8.model.core import Core
from megafp8.model.dropout import Dropout
from megafp8.model.experts.dispatcher import Dispatcher
from megafp8.model.experts.grouped import GroupedLinear
from megafp8.model.experts.layer import ExpertLayer
from megafp8.model.experts.router import Router
from megafp8.model.experts.shared import SharedExpert
from megafp8.model.experts.stacks import expert_linears
from megafp8.model.freezing import Stack, stacked_unless_alike
from megafp8.model.init import matrix_init
from megafp8.model.layer import Layer
from megafp8.model.linear import Linear
from megafp8.model.linear_names import (
    LINEARS,
    SHARED,
    is_mixture,
    kept_in_bf16,
    linear_weights,
    mlp_inputs,
    within_block,
)
from megafp8.model.norm import Norm
from megafp8.model.outlet import Outlet
from megafp8.model.parameter import Init, Kind, Parameter, replicated, split, vector
from megafp8.model.runtime import Runtime
from megafp8.model.stream import StreamType
from megafp8.model.sublayer import Sublayer
from megafp8.model.user.branches import SequenceBranch, TokenBranch, UserLayer
from megafp8.model.user.cores import UserActivation, UserAttention
from megafp8.parallel import SOLO, Group

# From this share of the MLP's width on, the down projection's weight gradient outlasts a 16-bit reduce-scatter of the
# stream. It is the arithmetic rate over the link's: about 1,270 TFLOP/s in FP8 and 360 GB/s on an H100.
HIDING_WIDTH = 3400
Adapter = TokenBranch | SequenceBranch | UserActivation | UserAttention
AnAdapter = TypeVar("AnAdapter", bound=Adapter)


def block_specs(layer: int, config: Config) -> list[LayerSpec]:
    """The layers of a block: attention and an MLP, unless the extension says otherwise."""
    model = config.model
    site = Site(
        layer, model.num_layers, model.hidden_size, model.head_size, model.max_position_embeddings, model.swiglu
    )
    specs = layers_at(site, config.user_code.block or standard_block)
    if model.expert_layers[layer]:
        mixture = next((spec for spec in specs if is_mixture(layer, spec, model)), None)
        where, remedy = f"Layer {layer} has experts (--num-experts)", "or make that layer dense with --moe-layer-freq."
        if mixture is None:
            raise UserError(f"{where}, but the extension's block has no site.mlp() without a name. Add one, {remedy}")
        if mixture.make:
            raise UserError(f"{where}, whose activation site.mlp(core=...) cannot replace. Drop the core, {remedy}")
    return specs


class BlockBuilder:
    """Builds the layers of block number `layer`. Their parts are left in `linears`, and the users' in `adapters`."""

    def __init__(
        self, layer: int, config: Config, runtime: Runtime, fp8: Fp8State, rope: Callable[[int], Tensor]
    ) -> None:
        self._layer = layer
        self._config = config
        self._runtime = runtime
        self._grid = runtime.grid
        self._fp8 = fp8
        self._rope = rope
        self._stream_type = StreamType.of(config.model, runtime)
        self.adapters: list[Adapter] = []
        self.linears: dict[str, Linear | GroupedLinear] = {}

    def build(self, specs: Sequence[LayerSpec]) -> list[Layer]:
        layers: list[Layer] = []
        for spec in specs:
            if spec.kind == "attention":
                layers.append(self._attention(spec))
            elif is_mixture(self._layer, spec, self._config.model):
                layers.append(self._mixture(spec))
            elif spec.kind == "mlp":
                layers.append(self._mlp(spec, follows_sublayer=bool(layers) and isinstance(layers[-1], Sublayer)))
            else:
                layers.append(self._user_layer(spec))
        return layers

    def _user_layer(self, spec: LayerSpec) -> UserLayer:
        assert spec.make
        name = f"layers.{self._layer}.{spec.name}"
        if spec.kind == "per_token":
            return UserLayer(self._adapter(TokenBranch, name, spec.make), self._stream_type)
        return UserLayer(self._adapter(SequenceBranch, name, spec.make), self._stream_type)

    def _attention(self, spec: LayerSpec) -> Sublayer:
        model, grid = self._config.model, self._grid
        q_width, kv_width = model.num_attention_heads * model.head_size, model.kv_heads * model.head_size
        outputs = [_Output("q", q_width, SOLO), _Output("k", kv_width, grid.kv), _Output("v", kv_width, grid.kv)]
        first = self._column_linear(spec, outputs, has_bias=model.add_qkv_bias or not model.disable_bias_linear)
        replacement = self._adapter(UserAttention, self._name(spec, "attention_core"), spec.make) if spec.make else None
        dropout_key = self._config.random.seed, within_block(spec, "attention"), self._layer
        prefix = self._name(spec, "")
        core = AttentionCore(self._layer, prefix, dropout_key, self._config, self._runtime, self._rope, replacement)
        recomputes = "core_attn" in self._config.compute.recomputed
        return self._sublayer(spec, first, core, q_width, recomputes, postpones=False)

    def _mlp(self, spec: LayerSpec, follows_sublayer: bool) -> Sublayer:
        model, local_width = self._config.model, self._config.model.ffn_size // self._grid.tp.size
        outputs = [_Output(name, model.ffn_size, SOLO) for name in mlp_inputs(model)]
        first = self._column_linear(spec, outputs, has_bias=not model.disable_bias_linear)
        core: Core = Activation(model.activation, local_width, self._runtime.kernels)
        if spec.make:
            core = self._adapter(UserActivation, self._name(spec, "mlp_core"), spec.make)
        # A wide MLP hides its own traffic with one weight gradient, and lends the other to the sublayer before it.
        postpones = self._config.parallel.overlaps_tp and follows_sublayer and local_width >= HIDING_WIDTH
        recomputes = "mlp" in self._config.compute.recomputed
        return self._sublayer(spec, first, core, model.ffn_size, recomputes, postpones)

    def _sublayer(
        self, spec: LayerSpec, first: Linear, core: Core, width: int, recomputes: bool, postpones: bool
    ) -> Sublayer:
        """`width` is that of the core's whole output."""
        return Sublayer(
            norm=self._norm(spec),
            first=first,
            core=core,
            second=self._row_linear(spec, width),
            outlet=self._outlet(spec, has_bias=not self._config.model.disable_bias_linear),
            saves_fp8=self._saves_fp8(spec),
            recomputes=recomputes,
            postpones=postpones,
        )

    def _mixture(self, spec: LayerSpec) -> ExpertLayer:
        config, model, runtime = self._config, self._config.model, self._runtime
        assert model.num_experts
        shared = self._shared_expert()
        grouped = expert_linears(self._layer, config, runtime, self._fp8)
        self.linears |= grouped
        first, second = grouped.values()
        return ExpertLayer(
            norm=self._norm(spec),
            router=Router(self._name(spec, ""), config, runtime),
            dispatcher=Dispatcher(model.num_experts, runtime),
            first=first,
            activation=Activation(model.activation, model.expert_ffn_size // self._grid.etp.size, runtime.kernels),
            second=second,
            shared=shared,
            outlet=self._outlet(spec, has_bias=False),
            saves_fp8=self._saves_fp8(spec),
            recomputes="moe" in config.compute.recomputed,
        )

    def _shared_expert(self) -> SharedExpert | None:
        model, grid = self._config.model, self._grid
        if not (width := model.moe_shared_expert_intermediate_size):
            return None
        first = self._column_linear(SHARED, [_Output(name, width, SOLO) for name in mlp_inputs(model)], has_bias=False)
        activation = Activation(model.activation, width // grid.tp.size, self._runtime.kernels)
        gate = None
        if model.moe_shared_expert_gate:
            name, shape = f"layers.{self._layer}.shared_gate.weight", (1, model.hidden_size)
            init = matrix_init(self._config, *shape, branches=1)
            gate = Parameter(name, [replicated(name, shape, grid.tp, partial=True)], "matrix", init, grid.data)
        return SharedExpert(first, activation, self._row_linear(SHARED, width), gate)

    def _norm(self, spec: LayerSpec) -> Norm:
        model, own_tokens = self._config.model, self._grid.sp.size > 1
        return Norm(self._name(spec, f"{spec.kind}_norm"), model.hidden_size, model, self._runtime, partial=own_tokens)

    def _outlet(self, spec: LayerSpec, has_bias: bool) -> Outlet:
        config, grid, name = self._config, self._grid, LINEARS[spec.kind][1]
        bias = after = None
        if has_bias:
            bias = vector(self._name(spec, f"{name}.bias"), config.model.hidden_size, 0.0, grid, grid.sp.size > 1)
        if spec.after:
            after = self._adapter(TokenBranch, self._name(spec, f"{spec.kind}_after"), spec.after)
        key = make_key(config.random.seed, "dropout", self._layer, within_block(spec, name))
        return Outlet(bias, after, Dropout(config.random.hidden_dropout, key, self._runtime.kernels), self._stream_type)

    def _saves_fp8(self, spec: LayerSpec) -> bool:
        """All of a layer's weight gradients are formed from what it saves, so one in BF16 keeps all of that so."""
        config = self._config
        return config.precision.saves_fp8 and not kept_in_bf16(linear_weights(self._layer, [spec], config), config)

    def _row_linear(self, spec: LayerSpec, width: int) -> Linear:
        model, grid, name = self._config.model, self._grid, LINEARS[spec.kind][1]
        piece = split(self._name(spec, f"{name}.weight"), (model.hidden_size, width), axis=1, group=grid.tp)
        init = matrix_init(self._config, model.hidden_size, width, branches=2 * model.num_layers)
        weight = Parameter(piece.name, [piece], "matrix", init, grid.data)
        return self._linear(within_block(spec, name), weight, bias=None, column=False)

    def _column_linear(self, spec: LayerSpec, outputs: Sequence["_Output"], has_bias: bool) -> Linear:
        """One product for several logical matrices, whose shares are stacked by rows."""
        grid, hidden, name = self._grid, self._config.model.hidden_size, LINEARS[spec.kind][0]

        def stacked(suffix: str, columns: tuple[int, ...], kind: Kind, init: Init) -> Parameter | Stack:
            pieces = [
                split(self._name(spec, f"{each.name}.{suffix}"), (each.rows, *columns), 0, grid.tp, each.replicas)
                for each in outputs
            ]
            whole = Parameter(self._name(spec, f"{name}.{suffix}"), pieces, kind, init, grid.data)
            return stacked_unless_alike(whole, self._config.optimizer.freeze)

        init = matrix_init(self._config, sum(output.rows for output in outputs), hidden, branches=1)
        weight = stacked("weight", (hidden,), "matrix", init)
        bias = stacked("bias", (), "vector", Init()) if has_bias else None
        return self._linear(within_block(spec, name), weight, bias, column=True)

    def _linear(self, name: str, weight: Parameter | Stack, bias: Parameter | Stack | None, column: bool) -> Linear:
        full_name = f"layers.{self._layer}.{name}"
        if isinstance(weight, Parameter):
            weight.in_fp8_gemm = full_name in self._fp8.linears
        fp8_wgrad = not self._config.precision.no_fp8_wgrad
        recipe, overlaps = self._fp8.recipe(self._layer, name), self._config.parallel.overlaps_tp
        linear = self.linears[full_name] = Linear(weight, bias, column, recipe, self._runtime, fp8_wgrad, overlaps)
        return linear

    def _adapter(self, kind: Callable[[str, Make, Config, Runtime], AnAdapter], name: str, make: Make) -> AnAdapter:
        adapter = kind(name, make, self._config, self._runtime)
        self.adapters.append(adapter)
        return adapter

    def _name(self, spec: LayerSpec, name: str) -> str:
        return f"layers.{self._layer}.{within_block(spec, name)}"


class _Output(NamedTuple):
    """One logical matrix of a column-parallel layer."""

    name: str
    rows: int
    replicas: Group  # The tensor-parallel ranks that hold the same share of it.
