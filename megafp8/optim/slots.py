"""Which state the built-in rules keep for which weights, for those that read or write it by name."""

from collections.abc import Mapping

from megafp8.model.experts.router import EXPERT_BIAS
from megafp8.optim.adamw import MOMENTS
from megafp8.optim.muon.rule import MOMENTUM

_VOCABULARY = "embedding.weight", "output.weight"


def is_expert_bias(name: str) -> bool:
    """It is saved among the weights, but no optimizer has it, and it is FP32 in any model."""
    return name.endswith(f".router.{EXPERT_BIAS}")


def weights_by_slot(shapes: Mapping[str, tuple[int, ...]], uses_muon: bool) -> dict[str, list[str]]:
    """For a model without an extension's tensors, all of which trains."""
    shapes = {name: shape for name, shape in shapes.items() if not is_expert_bias(name)}
    if not uses_muon:
        return {slot: list(shapes) for slot in MOMENTS}
    matrices = dict.fromkeys(name for name, shape in shapes.items() if len(shape) == 2 and name not in _VOCABULARY)
    return {slot: [name for name in shapes if name not in matrices] for slot in MOMENTS} | {MOMENTUM: list(matrices)}
