"""Flags that a release accepted without effect before their feature was built.

While the feature is off, such a flag is dormant. It still takes any words, and no resume counts it as a change, since
older checkpoints have no record of it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from megafp8.config.flags import spelling

if TYPE_CHECKING:
    from megafp8.config.config import Config

# The prefixes of each feature's fields, and whether a run has that feature.
_FEATURES: "dict[tuple[str, ...], Callable[[Config], bool]]" = {
    ("muon_",): lambda config: config.optimizer.uses_muon,
    ("yarn_", "mscale"): lambda config: config.model.position_embedding_type == "yarn",
    ("moe_", "expert_tensor_parallel_size"): lambda config: bool(config.model.num_experts),
    ("recompute_modules",): lambda config: config.compute.recompute_granularity == "selective",
}
_FLAG_PREFIXES = tuple(spelling(prefix) for prefixes in _FEATURES for prefix in prefixes)


def may_be_dormant(flag_name: str) -> bool:
    return flag_name.startswith(_FLAG_PREFIXES)


def dormant_fields(config: "Config") -> tuple[str, ...]:
    """The prefixes of the fields that are dormant in this run."""
    return tuple(prefix for prefixes, is_on in _FEATURES.items() if not is_on(config) for prefix in prefixes)
