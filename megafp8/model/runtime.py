"""What every layer runs on, and the tape that takes the place of autograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.kernels import Kernels
from megafp8.kernels.attention.definition import Attention
from megafp8.parallel import Grid, HostLink

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Gradient(NamedTuple):
    """The gradient of the residual stream, as one step of the backward pass hands it to the next."""

    x: Tensor
    amax: Tensor | None = None  # Its amax, if the kernel that wrote it has measured that.
    postponed: Callable[[], None] | None = None  # Work that the next step must do, best while it waits for a transfer.


# The model is a chain, so its backward pass is a list: each step maps its output's gradient to its input's.
# A step keeps alive exactly the tensors that it names, and they are freed as soon as it has run.
Tape = list[Callable[[Gradient], Gradient]]


@dataclass
class Runtime:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    attention: Attention
    grid: Grid = field(default_factory=Grid)
    around_user_code: Callable[[], AbstractContextManager[object]] = nullcontext  # A dry run counts its work there.
    # On `meta` there are no counts of tokens. A rank's experts are taken to receive this many times their even share.
    imbalance: float = 1.0
    link: HostLink = field(init=False)

    def __post_init__(self) -> None:
        self.link = HostLink(self.device, self.grid.world.traffic)


def unwind(tape: Tape, grad: Gradient) -> Gradient:
    while tape:
        grad = tape.pop()(grad)
    return grad
