"""Connect a rank to its groups, and choose its kernels."""

import torch

from megafp8.config import Config
from megafp8.kernels import Kernels
from megafp8.kernels.attention.selection import select_attention
from megafp8.kernels.backends.gpu_gemm import keep_sums_in_fp32
from megafp8.model import Runtime
from megafp8.model.runtime import DTYPES
from megafp8.parallel import Grid
from megafp8.parallel.grid import Control


def make_runtime(config: Config, device: torch.device, control: Control) -> Runtime:
    dtype = DTYPES[config.precision.dtype_name]
    grid = Grid.build(config.parallel, config.model.kv_heads, control.rank, control if control.size > 1 else None)
    exchanges_gradients = config.bf16_gradients and config.parallel.grad_reduce_method == "all-to-all"
    grid.connect(device, exchanges_gradients, config.parallel.overlaps_tp)
    if device.type == "cuda":
        keep_sums_in_fp32()
    kernels = Kernels.select(device, config.compute.kernels, control.gather, config.compute.norm_backend, dtype)
    with control.agreed():
        attention = select_attention(config, device, dtype, kernels)
    return Runtime(device, dtype, kernels, attention, grid)
