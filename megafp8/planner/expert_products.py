"""How the experts' products run, and what would make them run faster: for a plan, and for the start-up summary."""

from megafp8.config import Config
from megafp8.fp8.grouped_gemm import Operands, loop_reason
from megafp8.fp8.state import fp8_layers
from megafp8.kernels import Kernels
from megafp8.model.runtime import DTYPES


def expert_products(config: Config, kernels: Kernels) -> list[str]:
    model, parallel, precision = config.model, config.parallel, config.precision
    if not any(model.expert_layers):
        return []
    if config.compute.device == "cpu":
        return ["one expert at a time"]
    assert model.num_experts
    forward: Operands = "plain"
    if kernels.has_fp8_gemm and any(model.expert_layers[layer] for layer in fp8_layers(config)):
        forward = "blocks" if precision.recipe == "blockwise" else "e4m3"
    backward = "e5m2" if forward == "e4m3" and precision.fp8_format == "hybrid" else forward
    dtype, count = DTYPES[precision.dtype_name], model.num_experts // parallel.ep
    sizes = model.hidden_size, model.expert_ffn_size // parallel.etp
    products: dict[str, tuple[str, Operands]] = {
        "outputs": ("grouped_rows", forward),
        "input gradients": ("grouped_rows", backward),
        "weight gradients": ("grouped_columns", "plain" if precision.no_fp8_wgrad else backward),
    }
    by_reason: dict[str | None, list[str]] = {}
    for name, (operation, operands) in products.items():
        by_reason.setdefault(loop_reason(kernels, operation, operands, dtype, count, sizes), []).append(name)
    return [
        f"{', '.join(names)}: " + (f"one expert at a time, since {reason}" if reason else "all experts in one launch")
        for reason, names in by_reason.items()
    ]
