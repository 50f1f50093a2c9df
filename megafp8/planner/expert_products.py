"""How the experts' products run, and what would make them run faster: for a plan, and for the start-up summary."""

import torch

from megafp8.config import Config
from megafp8.fp8 import Amaxes, Fp8State, Recipe, Source
from megafp8.fp8.gemm import Matrix
from megafp8.fp8.grouped_gemm import loop_reason
from megafp8.fp8.recipes import Role
from megafp8.kernels import GROUP, Kernels
from megafp8.model.block import block_specs
from megafp8.model.linear_names import LINEARS, ROUTED, fp8_linears, within_block
from megafp8.model.outline import META
from megafp8.model.runtime import DTYPES


def expert_products(config: Config, kernels: Kernels) -> list[str]:
    model, parallel, precision = config.model, config.parallel, config.precision
    if not any(model.expert_layers):
        return []
    if config.compute.device == "cpu":
        return ["one expert at a time"]
    assert model.num_experts
    recipe = _fp8_recipe(config) if kernels.has_fp8_gemm else Recipe()
    dtype, count = DTYPES[precision.dtype_name], model.num_experts // parallel.ep
    sizes = model.hidden_size, model.expert_ffn_size // parallel.etp
    products = {
        "outputs": ("grouped_rows", _operand(recipe, "input")),
        "input gradients": ("grouped_rows", _operand(recipe, "gradient")),
        "weight gradients": ("grouped_columns", _operand(Recipe() if precision.no_fp8_wgrad else recipe, "gradient")),
    }
    by_reason: dict[str | None, list[str]] = {}
    for name, (operation, operand) in products.items():
        by_reason.setdefault(loop_reason(kernels, operation, operand, dtype, count, sizes), []).append(name)
    return [
        f"{', '.join(names)}: " + (f"one expert at a time, since {reason}" if reason else "all experts in one launch")
        for reason, names in by_reason.items()
    ]


def _fp8_recipe(config: Config) -> Recipe:
    """That of the experts' first linear layer in FP8, on `meta`. If they have none, one that casts nothing."""
    for layer, has_experts in enumerate(config.model.expert_layers):
        in_fp8 = fp8_linears(layer, block_specs(layer, config), config) if has_experts else []
        for name in (within_block(ROUTED, linear) for linear in LINEARS["mlp"]):
            if f"layers.{layer}.{name}" in in_fp8:
                return Fp8State(config, {layer: in_fp8}, Kernels.select(META, "reference"), META).recipe(layer, name)
    return Recipe()


def _operand(recipe: Recipe, role: Role) -> Matrix:
    """In the form that a product would get it."""
    source = Source.of(torch.empty(GROUP, GROUP, device=META))
    rows, _ = recipe.cast(role, source, recipe.amax(role, source, Amaxes(1, META)), rows=True, columns=False)
    assert rows is not None
    return rows
