"""A whole model, whatever its layout: its tensors, its blocks, its losses and its arithmetic.

A rank builds only its own stages. For what all ranks must agree on, each builds the whole model on `meta`.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from megafp8.config import Config, DataConfig, ModelConfig
from megafp8.errors import UserError
from megafp8.extension.definition import NO_EXTENSION, Extension, ParameterInfo
from megafp8.kernels import Kernels
from megafp8.kernels.attention.definition import DryAttention, Mask
from megafp8.model.block import block_specs
from megafp8.model.freezing import is_frozen, require_sound_patterns
from megafp8.model.gpt import GPT
from megafp8.model.inputs import LM_LOSS, Inputs
from megafp8.model.linear_names import kept_in_bf16, linear_weights
from megafp8.model.patterns import require_matches
from megafp8.model.runtime import DTYPES, Gradient, Runtime, Tape, unwind
from megafp8.model.z_loss import Z_LOSS
from megafp8.parallel import Totals

META = torch.device("meta")


@dataclass(frozen=True)
class Outline:
    """Callers share it, and only read it."""

    shapes: dict[str, tuple[int, ...]]  # Of every logical tensor.
    trained: list[ParameterInfo]
    frozen: list[str]  # Parameters that have no gradient.
    expert_biases: list[str]  # Those of them that change all the same, with the experts' loads.
    blocks: list[list[str]]  # Each one's layers, in words.

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @functools.cached_property
    def first_alike(self) -> list[int]:
        """For each block, the first that has the same layers and the same shapes."""
        shapes: list[list[object]] = [[] for _ in self.blocks]
        for name, shape in self.shapes.items():
            if name.startswith("layers."):
                _, block, within = name.split(".", 2)
                shapes[int(block)].append((within, shape))
        kinds = list(zip(self.blocks, shapes, strict=True))
        return [kinds.index(kind) for kind in kinds]


@functools.lru_cache(maxsize=16)
def outline(model: ModelConfig, user_code: Extension = NO_EXTENSION) -> Outline:
    config = Config.of_model(model, user_code)
    parameters = _on_meta(config, torch.float32).parameters
    pieces = [piece for parameter in parameters for piece in parameter.pieces]
    for named in pieces, parameters:
        for name, count in Counter(each.name for each in named).items():
            if count > 1:
                raise UserError(
                    f"Two of the model's tensors are called {name}. Give the extension's layer another name."
                )
    return Outline(
        shapes={piece.name: piece.shape for piece in pieces},
        trained=[parameter.info for parameter in parameters if parameter.trains],
        frozen=[parameter.name for parameter in parameters if not parameter.trains],
        expert_biases=[parameter.name for parameter in parameters if parameter.stays_fp32],
        blocks=[list(map(str, block_specs(block, config))) for block in range(model.num_layers)],
    )


def active_parameter_count(config: Config) -> int:
    """Those that a token meets: all but the experts that it does not choose."""
    model, whole = config.model, outline(config.model, config.user_code)
    first_experts = tuple(f"layers.{layer}.experts.0." for layer, routed in enumerate(model.expert_layers) if routed)
    of_one_expert = sum(math.prod(shape) for name, shape in whole.shapes.items() if name.startswith(first_experts))
    return whole.parameter_count - of_one_expert * ((model.num_experts or 0) - model.moe_router_topk)


def frozen_names(config: Config) -> list[str]:
    """The logical tensors that `--freeze` keeps from training. It refuses patterns that cannot be meant."""
    if not (patterns := config.optimizer.freeze):
        return []
    model = outline(config.model, config.user_code)
    trained = [name for name in model.shapes if name not in model.frozen]
    require_sound_patterns(patterns, trained, model.expert_biases)
    return [name for name in (*trained, *model.expert_biases) if is_frozen(name, patterns)]


def untrained_names(config: Config) -> set[str]:
    """The logical tensors that have no gradient and no optimizer state, by their nature or through `--freeze`."""
    return {*outline(config.model, config.user_code).frozen, *frozen_names(config)}


def linear_layers(config: Config) -> dict[str, list[str]]:
    """The names of all blocks' linear layers, in order, each with those of its logical matrices."""
    blocks = (linear_weights(block, block_specs(block, config), config) for block in range(config.model.num_layers))
    return {name: weights for block in blocks for name, weights in block.items()}


def bf16_linears(config: Config) -> list[str]:
    """The linear layers that `--bf16-layers` keeps out of FP8. It refuses patterns that cannot be meant."""
    if not (patterns := config.precision.bf16_layers):
        return []
    linears = linear_layers(config)
    names = [*linears, *(weight for weights in linears.values() for weight in weights)]
    require_matches("--bf16-layers", patterns, names, "linear layer, nor any matrix of one")
    return kept_in_bf16(linears, config)


def logical_shapes(model: ModelConfig, user_code: Extension = NO_EXTENSION) -> dict[str, tuple[int, ...]]:
    """Every weight of a model by name, as its parameters describe themselves."""
    return dict(outline(model, user_code).shapes)


def loss_names(config: Config) -> tuple[str, ...]:
    """The language loss, the z-loss, and the extension's. Finding those runs all of its code once, on `meta`."""
    own = (LM_LOSS, Z_LOSS) if config.optimizer.z_loss else (LM_LOSS,)
    if not (config.user_code.block or config.user_code.losses):
        return own
    data = DataConfig(seq_length=config.data.seq_length, reset_attention_mask=config.data.masks_documents)
    traced = _traced_losses(config.model, config.user_code, data, DTYPES[config.precision.dtype_name])
    if Z_LOSS in own and Z_LOSS in traced:
        raise UserError(f"The extension has a loss called {Z_LOSS}, as --z-loss-coeff does. Give it another name.")
    return tuple(dict.fromkeys([*own, *traced]))


class _AnyTotals(Totals):
    """Notes the names that are added to."""

    def __init__(self) -> None:
        self.names = {LM_LOSS: None}

    def __contains__(self, name: str) -> bool:
        return True

    def __getitem__(self, name: str) -> Tensor:
        self.names[name] = None
        return torch.empty(1, dtype=torch.float64, device=META)


@functools.lru_cache(maxsize=64)
def _traced_losses(model: ModelConfig, user_code: Extension, data: DataConfig, dtype: torch.dtype) -> tuple[str, ...]:
    """Take a microbatch of two samples through an evaluation and a training step."""
    whole = _on_meta(Config.of_model(model, user_code).replace(data=data), dtype)
    for parameter in whole.parameters:
        parameter.data = torch.empty(parameter.shape, dtype=parameter.type_in(dtype), device=META)
        parameter.grad = torch.empty(parameter.shape, dtype=torch.float32, device=META)
    (stage,), totals = whole.stages, _AnyTotals()
    assert stage.head
    ids = torch.empty(2 * data.seq_length, dtype=torch.int64, device=META)
    starts = torch.empty(3, dtype=torch.int32, device=META) if data.masks_documents else None
    mask = Mask(starts=starts, longest=data.seq_length)
    for training in False, True:
        inputs = Inputs(2, ids, ids, ids, mask, ids, ids.float(), loss_weight=1.0, training=training, totals=totals)
        tape: Tape = []
        x = stage.forward(None, inputs, tape if training else None)
        if training:
            unwind(tape, Gradient(stage.head.backward(x, inputs)))
    return tuple(totals.names)


def _on_meta(config: Config, dtype: torch.dtype) -> GPT:
    return GPT(config, Runtime(META, dtype, Kernels.select(META, "reference"), DryAttention()))


def flops_per_token(config: Config) -> float:
    """Of the forward and backward GEMMs, with causal attention at half and no recomputation, as Megatron counts.

    A layer with a window counts only the scores inside it. One with experts counts a token's chosen experts and the
    shared one, and not the router. It is the standard block, whatever an extension makes of it.
    """
    model, length = config.model, config.data.seq_length
    reaches = [length if window is None else min(length, window + 1) for window in model.windows]
    keys = sum(reach * (1 - reach / (2 * length)) for reach in reaches)  # That a query sees on average, in all layers.
    q_width, kv_width = model.num_attention_heads * model.head_size, model.kv_heads * model.head_size
    active_width = model.moe_router_topk * model.expert_ffn_size + (model.moe_shared_expert_intermediate_size or 0)
    mlp_widths = sum(active_width if has_experts else model.ffn_size for has_experts in model.expert_layers)
    widths = model.num_layers * 2 * (q_width + kv_width) + (3 if model.swiglu else 2) * mlp_widths + model.vocabulary
    return 6.0 * (model.hidden_size * widths + 2 * keys * q_width)
