"""A microbatch as one rank sees it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megafp8.kernels.attention.definition import Mask
from megafp8.model.experts.ledger import Ledger
from megafp8.model.guide import STAY, Guide
from megafp8.parallel import Totals

LM_LOSS = "lm_loss"  # Its name in the totals, the metrics and the log.


class Past(Protocol):
    """The keys and values of a batch's earlier tokens, in generation. `layer` tells the attention layers apart."""

    @property
    def is_empty(self) -> bool:
        """True while the prompts pass through, which attend as in training. Later passes have one token a sample."""

    @property
    def angles(self) -> Tensor:
        """RoPE's table, with a row for each sample's new token."""

    def start(self, layer: object, k: Tensor, v: Tensor, window: int | None) -> None:
        """Keep the prompts' keys and values, `[batch, seq, heads, d]`, as far as the layer's window reaches."""

    def attend(self, layer: object, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Keep the new tokens' keys and values, and attend over those in the window. Each is `[batch, 1, heads, d]`."""


@dataclass(frozen=True)
class Inputs:
    """Tensors are flat, sample after sample. Context parallelism gives a rank one stretch of each sample.

    `tokens` counts that stretch. `own` counts the share of it that sequence parallelism leaves on this rank.
    """

    batch: int
    tokens: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [own], for learned positions
    identities: Tensor  # int64 [own]: where each token stands in the whole run, which decides its dropout
    mask: Mask  # Of the documents. Each layer adds its own window.
    labels: Tensor  # int64 [tokens]
    loss_mask: Tensor  # FP32 [tokens]
    loss_weight: float = 0.0  # What the gradient of each unmasked token's loss is multiplied by.
    first_sample: int = 0  # Decides the attention dropout.
    training: bool = False
    totals: Totals | None = None  # Where the unmasked tokens' losses are added up; None if nobody asks for them.
    guide: Guide = STAY  # Of the stage that it is in. Each layer tells it what it saves.
    past: Past | None = None
    ledger: Ledger | None = None  # Of a training step with experts. Without one, routers have no auxiliary losses.
