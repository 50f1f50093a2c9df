"""A checkpoint as a PyTorch module, for logits and for sampling."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from megafp8.checkpoint.extensions import require_same_model
from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.lazy import CHUNK
from megafp8.config import Config
from megafp8.console import remark_notes
from megafp8.errors import UserError
from megafp8.extension.definition import NO_EXTENSION, Extension
from megafp8.formats.detect import open_checkpoint
from megafp8.inference.generation import Decoder, Sampler
from megafp8.inference.network import Network
from megafp8.model.runtime import DTYPES


def load_model(
    path: str | os.PathLike[str], dtype: torch.dtype = torch.float32, extension: Extension | None = None
) -> nn.Module:
    """Load any checkpoint that megafp8 reads, as a module from token ids `[batch, seq]` to `[batch, seq, vocabulary]`.

    The module is for inference and starts on the CPU; `.to(device)` moves it. It computes in `dtype`, without FP8.
    If an extension built the checkpoint's blocks, it must be given again.
    """
    checkpoint = open_checkpoint(os.fspath(path))
    remark_notes(checkpoint.notes)
    return LanguageModel(checkpoint, dtype, extension or NO_EXTENSION)


class LanguageModel(nn.Module):
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, extension: Extension) -> None:
        super().__init__()
        if dtype not in DTYPES.values():
            raise UserError(f"A model cannot compute in {dtype}. Use torch.float32, torch.bfloat16 or torch.float16.")
        require_same_model(checkpoint, checkpoint.model, extension)
        self._config = Config.of_model(checkpoint.model, extension).replace(make_vocab_size_divisible_by=1)
        self._built: dict[tuple[torch.device, torch.dtype], Network] = {}
        self.weights = nn.ParameterDict()
        for parameter in self._network(torch.device("cpu"), dtype).parameters:
            data = torch.empty(parameter.shape, dtype=parameter.type_in(dtype))
            for start in range(0, parameter.numel, CHUNK):
                parameter.fill(data.view(-1)[start : start + CHUNK], start, checkpoint.read)
            key = parameter.name.replace(".", "_")
            while key in self.weights:  # A user's `a.b_c` and `a_b.c`.
                key += "_"
            # As integers, the bits of what must stay FP32 are out of the reach of `.to(dtype)`.
            held = data.view(torch.int32) if parameter.stays_fp32 else data
            self.weights[key] = nn.Parameter(held, requires_grad=False)

    def forward(self, tokens: Tensor) -> Tensor:
        network = self.network()
        return network.logits(network.states(tokens)).unflatten(0, tuple(tokens.shape))

    def sample(self, prompt: list[int], temperature: float, top_k: int, ids: int, seed: int) -> Iterator[int]:
        """Continue `prompt` for ever, among the first `ids` tokens."""
        decoder = Decoder(self.network(), [prompt], self._config.model.max_position_embeddings)
        sampler, generator = Sampler(temperature, top_k), torch.Generator().manual_seed(seed)
        while True:
            token = sampler.choose(decoder.logits()[0, :ids], generator)
            yield token
            decoder.append([token])

    def network(self) -> Network:
        """The layers over these weights, on the device and in the type that they have now."""
        weights = list(self.weights.values())
        network = self._network(weights[0].device, weights[0].dtype)
        for parameter, weight in zip(network.parameters, weights, strict=True):
            parameter.data = weight.data.view(torch.float32) if parameter.stays_fp32 else weight.data
        return network

    def _network(self, device: torch.device, dtype: torch.dtype) -> Network:
        if (device, dtype) not in self._built:
            self._built[device, dtype] = Network(self._config, device, dtype)
        return self._built[device, dtype]
