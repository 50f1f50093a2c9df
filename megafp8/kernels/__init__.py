"""The operations: one definition each in plain PyTorch, and a table of the fastest kernels that match them."""

from megafp8.kernels.definitions.sinks import Sink
from megafp8.kernels.fp8_tensor import E4M3, E5M2, GROUP, Fp8Tensor
from megafp8.kernels.table import Kernels

__all__ = ["E4M3", "E5M2", "GROUP", "Fp8Tensor", "Kernels", "Sink"]
