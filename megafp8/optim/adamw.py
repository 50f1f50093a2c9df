"""AdamW in one fused kernel, with moments in FP32, BF16 or FP8."""

import math

import torch

from megafp8.config import Config
from megafp8.kernels import E4M3, GROUP, Kernels
from megafp8.kernels.definitions.adam import AdamStep
from megafp8.kernels.definitions.random import make_key
from megafp8.model import Parameter
from megafp8.model.runtime import DTYPES
from megafp8.optim.rule import Segment, Slot, Update

MOMENTS = FIRST, SECOND = "exp_avg", "exp_avg_sq"


class AdamW:
    name = "AdamW"

    def __init__(self, config: Config, kernels: Kernels) -> None:
        self._config = config.optimizer
        self._seed = config.random.seed
        self._kernels = kernels

    def slots(self, parameter: Parameter) -> tuple[Slot, ...]:
        """Only the large matrices' moments follow the flags."""
        first = second = torch.float32
        if parameter.kind in ("matrix", "words"):
            first = {**DTYPES, "fp8": E4M3}[self._config.exp_avg_dtype]
            second = {**DTYPES, "fp8": torch.uint8}[self._config.exp_avg_sq_dtype]
        # An idle embedding row drifts when it shares a scale with a busy one. So FP8 needs rows of whole groups.
        if parameter.kind == "words" and parameter.shape[1] % GROUP:
            first, second = (torch.bfloat16 if dtype.itemsize == 1 else dtype for dtype in (first, second))
        return Slot(FIRST, first), Slot(SECOND, second)

    def update(self, segment: Segment, update: Update) -> None:
        config = self._config
        scalars = AdamStep(
            grad_scale=update.grad_scale,
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            eps=config.adam_eps,
            step_size=update.lr / (1 - config.adam_beta1**update.step),
            root_correction=1 / math.sqrt(1 - config.adam_beta2**update.step),
            decay=1 - update.lr * update.weight_decay,
        )
        key = make_key(self._seed, "adam", segment.parameter.name, update.step)
        first, second = segment.state[FIRST], segment.state[SECOND]
        self._kernels.adam(segment.weights, segment.extra, segment.grads, first, second, scalars, key, segment.offset)
