"""A checkpoint as a PyTorch module, for logits and for sampling."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from megafp8.checkpoint.extensions import require_same_model
from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.lazy import CHUNK
from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.extension.definition import NO_EXTENSION, Extension
from megafp8.formats.detect import open_checkpoint
from megafp8.kernels import Kernels
from megafp8.kernels.attention.definition import Mask
from megafp8.kernels.attention.selection import select_attention
from megafp8.model import GPT, Inputs, Runtime
from megafp8.model.runtime import DTYPES


def load_model(
    path: str | os.PathLike[str], dtype: torch.dtype = torch.float32, extension: Extension | None = None
) -> nn.Module:
    """Load any checkpoint that megafp8 reads, as a module from token ids `[batch, seq]` to `[batch, seq, vocabulary]`.

    The module is for inference and starts on the CPU; `.to(device)` moves it. It computes in `dtype`, without FP8.
    If an extension built the checkpoint's blocks, it must be given again.
    """
    return LanguageModel(open_checkpoint(os.fspath(path)), dtype, extension or NO_EXTENSION)


class LanguageModel(nn.Module):
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, extension: Extension) -> None:
        super().__init__()
        if dtype not in DTYPES.values():
            raise UserError(f"A model cannot compute in {dtype}. Use torch.float32, torch.bfloat16 or torch.float16.")
        require_same_model(checkpoint, checkpoint.model, extension)
        self._config = Config.of_model(checkpoint.model, extension).replace(make_vocab_size_divisible_by=1)
        self._built: dict[tuple[torch.device, torch.dtype], GPT] = {}
        self.weights = nn.ParameterDict()
        for parameter in self._model(torch.device("cpu"), dtype).parameters:
            data = torch.empty(parameter.shape, dtype=dtype)
            for start in range(0, parameter.numel, CHUNK):
                parameter.fill(data.view(-1)[start : start + CHUNK], start, checkpoint.read)
            key = parameter.name.replace(".", "_")
            while key in self.weights:  # A user's `a.b_c` and `a_b.c`.
                key += "_"
            self.weights[key] = nn.Parameter(data, requires_grad=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self._logits(tokens, last_only=False)

    def sample(self, prompt: list[int], temperature: float, top_k: int, ids: int, seed: int) -> Iterator[int]:
        """Continue `prompt` for ever, among the first `ids` tokens. Each token takes a pass over its context."""
        tokens, generator = list(prompt), torch.Generator().manual_seed(seed)
        while True:
            context = torch.tensor([tokens[-self._config.model.max_position_embeddings :]])
            logits = self._logits(context, last_only=True)[0, 0, :ids].float().cpu()
            best, candidates = logits.topk(min(top_k or ids, len(logits)) if temperature else 1)
            choice = torch.multinomial(((best - best[0]) / (temperature or 1)).softmax(dim=0), 1, generator=generator)
            tokens.append(int(candidates[choice]))
            yield tokens[-1]

    @torch.no_grad()
    def _logits(self, tokens: Tensor, last_only: bool) -> Tensor:
        architecture, weights = self._config.model, list(self.weights.values())
        if tokens.dim() != 2 or tokens.is_floating_point() or not tokens.numel():
            raise UserError(f"Pass integer token ids of shape [batch, seq], not {tokens.dtype} {list(tokens.shape)}.")
        if tokens.min() < 0 or tokens.max() >= architecture.vocabulary:
            raise UserError(f"Token ids must be from 0 to {architecture.vocabulary - 1}. Check the tokenizer.")
        batch, length = tokens.shape
        if architecture.position_embedding_type == "learned_absolute" and length > architecture.max_position_embeddings:
            raise UserError(f"The model has {architecture.max_position_embeddings} positions. Pass no more tokens.")
        device = weights[0].device
        model = self._model(device, weights[0].dtype)
        for parameter, weight in zip(model.parameters, weights, strict=True):
            parameter.data = weight.data
        flat, positions = tokens.to(device, torch.int64).flatten(), torch.arange(length, device=device).repeat(batch)
        (stage,) = model.stages
        inputs = Inputs(batch, flat, positions, positions, Mask(architecture.window), labels=flat, loss_mask=flat)
        x = stage.forward(None, inputs, None)
        assert stage.head
        return stage.head.logits(x[length - 1 :: length] if last_only else x).unflatten(0, (batch, -1))

    def _model(self, device: torch.device, dtype: torch.dtype) -> GPT:
        if (device, dtype) not in self._built:
            kernels = Kernels.select(device, "auto")
            attention = select_attention(self._config.replace(attention_dropout=0.0), device, dtype, kernels)
            self._built[device, dtype] = GPT(self._config, Runtime(device, dtype, kernels, attention))
        return self._built[device, dtype]
