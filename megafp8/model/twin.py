"""A second model over borrowed weights, which finds a microbatch's gradients in another precision and keeps none.

It has parameters, recipes and scales of its own, so nothing that it does can reach the model whose weights it reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megafp8.config import Config
from megafp8.fp8 import WeightMemo
from megafp8.model.freezing import parts_of
from megafp8.model.gpt import GPT
from megafp8.model.runtime import Runtime


def reference_config(config: Config) -> Config:
    """The same model without any FP8. It recomputes each block, which changes no bit and needs the least memory."""
    return config.replace(
        fp8_format=None,
        fp8_activations=False,
        bf16_layers=(),
        fp8_audit_interval=None,
        recompute_granularity="full",
        recompute_method="uniform",
        recompute_num_layers=1,
        recompute_modules=(),
        moe_layer_recompute=False,
    )


class Twin(GPT):
    """Only its linear layers' weights get gradients, one after another in the same buffer. The caller sets `data`."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self._device = runtime.device
        self._trained = [part for linear in self.linears.values() for part in parts_of(linear.weight) if part.trains]
        for parameter in set(self.parameters) - set(self._trained):
            parameter.trains = False

    @contextmanager
    def one_microbatch(self) -> Iterator[None]:
        """Surrounds its two passes. A gradient can be read only in its weight's `on_product`."""
        largest = max((weight.numel for weight in self._trained), default=0)
        scratch = torch.empty(largest, dtype=torch.float32, device=self._device)
        for weight in self._trained:
            weight.grad, weight.memo = scratch[: weight.numel].view(weight.shape), WeightMemo()
            weight.begin_step(1, rounding=None)
        try:
            yield
        finally:
            for weight in self._trained:
                del weight.grad
