"""The residual stream's type: the model's own, or FP32 under `--fp32-residual-connection`.

A 16-bit stream rounds at every addition, to the precision of its largest terms, so a deep model loses its small
branches. An FP32 stream keeps them, and so does its gradient. The branches still compute in the model's type: a norm
reads FP32 and writes that type or FP8, and a branch is widened as it joins the stream.
"""

import torch
from torch import Tensor

from megafp8.config import ModelConfig
from megafp8.model.runtime import Runtime


def stream_dtype(model: ModelConfig, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if model.fp32_residual_connection else dtype


class StreamType:
    """Moves tensors between the model's type and the stream's. Where those are the same, nothing is copied."""

    def __init__(self, dtype: torch.dtype, runtime: Runtime) -> None:
        self.dtype = dtype
        self.is_wider = dtype != runtime.dtype
        self._runtime = runtime

    @classmethod
    def of(cls, model: ModelConfig, runtime: Runtime) -> "StreamType":
        return cls(stream_dtype(model, runtime.dtype), runtime)

    def widened(self, x: Tensor) -> Tensor:
        return self.copied(x, torch.empty_like(x, dtype=self.dtype)) if self.is_wider else x

    def narrowed(self, x: Tensor) -> Tensor:
        return self.copied(x, torch.empty_like(x, dtype=self._runtime.dtype)) if self.is_wider else x

    def copied(self, x: Tensor, out: Tensor) -> Tensor:
        with self._runtime.around_user_code():  # It is none of our kernels, so a dry run would not count it.
            return out.copy_(x)
