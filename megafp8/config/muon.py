"""The settings of `--optimizer muon`."""

from dataclasses import dataclass

from megafp8.config import limits
from megafp8.config.flags import flag


@dataclass(frozen=True)
class MuonConfig:
    """Muon."""

    muon_momentum: float = flag(0.9, "Decay of the momentum.", at_least=0, below=1)
    muon_nesterov: bool = flag(False, "Use Nesterov momentum.", also=["--muon-use-nesterov"])
    muon_no_split_qkv: bool = flag(False, "Orthogonalise Q, K and V as one matrix.")
    muon_scale_mode: str = flag(
        "spectral",
        "How a matrix's shape scales its update.",
        choices=["spectral", "unit_rms_norm", "shape_scaling"],
    )
    muon_extra_scale_factor: float = flag(1.0, "Multiplies the update; 0.2 gives it about AdamW's size.", at_least=0)
    muon_coefficient_type: str = flag(
        "quintic",
        "Polynomials of the Newton-Schulz iteration.",
        choices=["quintic", "simple", "polar_express", "cans", "aol", "deepseekv4"],
    )
    muon_num_ns_steps: int = flag(
        5, "Steps of the Newton-Schulz iteration.", at_least=1, at_most=limits.MAX_NEWTON_SCHULZ_STEPS
    )
    muon_fp32_matmul_prec: str = flag(
        "medium",
        "Precision of the Newton-Schulz iteration: medium is BF16, and high is FP32.",
        choices=["medium", "high"],
    )
    muon_tp_mode: str = flag(
        "duplicated",
        "blockwise orthogonalises each tensor-parallel shard alone; the others both take the whole matrix.",
        choices=["duplicated", "distributed", "blockwise"],
    )
    muon_scalar_optimizer: str = flag(
        "adam", "The optimizer of the tensors that Muon does not take, which is always Adam.", choices=["adam"]
    )
