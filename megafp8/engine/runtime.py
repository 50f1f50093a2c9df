"""Connect a rank to its groups, and choose its kernels."""

import gc
from typing import Any

import torch

from megafp8.config import Config
from megafp8.console import warn
from megafp8.kernels import Kernels
from megafp8.kernels.attention.selection import select_attention
from megafp8.kernels.backends.gpu_gemm import keep_sums_in_fp32
from megafp8.model import Runtime
from megafp8.model.runtime import DTYPES
from megafp8.parallel import Grid
from megafp8.parallel.control import Control
from megafp8.parallel.environment import fix_order_of_sums
from megafp8.parallel.grid import Uses


def make_runtime(config: Config, device: torch.device, control: Control) -> Runtime:
    def agree(findings: Any) -> list[Any]:
        """Where all ranks found the same, as they usually do, one's findings stand for everyone's."""
        return [findings] if control.same(findings) else control.gather(findings)

    if config.parallel.offloaded:
        gc.collect()  # An earlier run's parts refer to each other, and may still hold most of the host's memory.
    dtype = DTYPES[config.precision.dtype_name]
    may_use_nccl = device.type == "cuda" and control.size > 1
    if may_use_nccl and config.compute.deterministic_mode and (trouble := fix_order_of_sums()):
        warn(control, trouble)
    grid = Grid.build(config.parallel, config.model.kv_heads, control.rank, control if control.size > 1 else None)
    grid.connect(device, Uses.of(config))
    if device.type == "cuda":
        keep_sums_in_fp32()
    experts = any(config.model.expert_layers)
    kernels = Kernels.select(device, config.compute.kernels, agree, config.compute.norm_backend, dtype, experts)
    with control.agreed():
        attention = select_attention(config, device, dtype, kernels)
    return Runtime(device, dtype, kernels, attention, grid)
