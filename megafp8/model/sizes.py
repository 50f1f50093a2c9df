"""The size of a whole model, whatever its layout: its tensors and its arithmetic."""

import dataclasses

import torch

from megafp8.config import Config, ModelConfig
from megafp8.kernels import Kernels
from megafp8.kernels.attention.definition import DryAttention
from megafp8.model.gpt import GPT
from megafp8.model.runtime import Runtime


def logical_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every weight of a model by name, as its parameters describe themselves."""
    meta = torch.device("meta")
    runtime = Runtime(meta, torch.float32, Kernels.select(meta, "reference"), DryAttention())
    parameters = GPT(dataclasses.replace(Config.from_args([]), model=model), runtime).parameters
    return {piece.name: piece.shape for parameter in parameters for piece in parameter.pieces}


def flops_per_token(config: Config) -> float:
    """Of the forward and backward GEMMs, with causal attention at half and no recomputation, as Megatron counts."""
    model = config.model
    q_width, kv_width = model.num_attention_heads * model.head_size, model.kv_heads * model.head_size
    block = model.hidden_size * (2 * q_width + 2 * kv_width + (3 if model.swiglu else 2) * model.ffn_size)
    return 6.0 * (model.num_layers * (block + config.data.seq_length * q_width) + model.vocabulary * model.hidden_size)
