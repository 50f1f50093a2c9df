"""The forward pass of a whole model in one process: tokens to the last block's states, and those to logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.inference.cpu_kernels import for_fp32_inference
from megafp8.kernels import Kernels
from megafp8.kernels.attention.definition import Mask
from megafp8.kernels.attention.selection import select_attention
from megafp8.model import GPT, Inputs, Runtime
from megafp8.model.inputs import Past
from megafp8.model.user.branches import SequenceBranch
from megafp8.model.user.cores import UserAttention


class Network:
    """Its parameters have no storage until a caller gives them some."""

    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype) -> None:
        config = config.replace(attention_dropout=0.0, device=device.type)
        self.architecture = config.model
        self.device = device
        self.kernels = Kernels.select(device, "auto", experts=any(config.model.expert_layers))
        attention = select_attention(config, device, dtype, self.kernels)
        if device.type == "cpu" and dtype == torch.float32:
            self.kernels = for_fp32_inference(self.kernels)
        model = GPT(config, Runtime(device, dtype, self.kernels, attention))
        (self._stage,) = model.stages
        assert self._stage.head
        self._head = self._stage.head
        self.parameters = model.parameters
        self.chunk_tokens = self._head.chunk_tokens  # How many tokens' logits should exist at a time.
        # A user's module that looks along the sequence must see all of it again for each new token.
        self.can_cache = not any(isinstance(each, SequenceBranch | UserAttention) for each in model.adapters)

    @torch.no_grad()
    def states(self, tokens: Tensor, past: Past | None = None, positions: Tensor | None = None) -> Tensor:
        """From ids `[batch, seq]` to `[batch * seq, hidden]`. `positions` is flat, and starts at 0 unless given."""
        self._require_fitting(tokens)
        batch, length = tokens.shape
        flat = tokens.to(self.device, torch.int64).flatten()
        if positions is None:
            positions = torch.arange(length, device=self.device).repeat(batch)
        inputs = Inputs(batch, flat, positions, positions, Mask(), labels=flat, loss_mask=flat, past=past)
        return self._stage.forward(None, inputs, tape=None)

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        return self._head.logits(states)

    def _require_fitting(self, tokens: Tensor) -> None:
        architecture = self.architecture
        if tokens.dim() != 2 or tokens.is_floating_point() or not tokens.numel():
            raise UserError(f"Pass integer token ids of shape [batch, seq], not {tokens.dtype} {list(tokens.shape)}.")
        require_known_ids(int(tokens.min()), int(tokens.max()), architecture.vocabulary)
        positions = architecture.max_position_embeddings
        if architecture.position_embedding_type == "learned_absolute" and tokens.shape[1] > positions:
            raise UserError(f"The model has {positions} positions. Pass no more tokens.")


def require_known_ids(lowest: int, highest: int, vocabulary: int) -> None:
    if lowest < 0 or highest >= vocabulary:
        found = lowest if lowest < 0 else highest
        raise UserError(f"Token ids must be from 0 to {vocabulary - 1}, but one is {found}. Check the tokenizer.")


def padded(rows: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
    """Int64 `[rows, longest]`. The padding is on the right, where causal attention hides it from every real token."""
    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for line, row in zip(batch, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(batch)
