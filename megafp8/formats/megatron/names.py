"""Megatron's tensors: their names, how they are fused, and how tensor parallelism splits them."""

import re
from collections.abc import Sequence
from pathlib import Path

from megafp8.checkpoint.lazy import Lazy, concatenated
from megafp8.config import ModelConfig
from megafp8.formats.foreign import Stock
from megafp8.formats.tensor_map import Stored, TensorMap

State = dict[str, dict[str, Lazy]]  # By kind, such as the weights or a moment, and then by Megatron's name.
WEIGHTS = ""  # The kind of the model's own tensors.

LAYERS = "decoder.layers."
EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

# The names that the older model code, and layers without Transformer Engine, give the same tensors.
_ALIASES = [
    (r"^language_model\.", ""),
    (r"^(encoder|transformer)\.", "decoder."),
    (r"^word_embeddings_for_head\.", "output_layer."),
    (r"\.attention\.", ".self_attention."),
    (r"\.query_key_value\.", ".linear_qkv."),
    (r"\.dense\.", ".linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
    (r"\.input_(layer)?norm\.", ".self_attention.linear_qkv.layer_norm_"),
    (r"\.(pre_mlp_layernorm|post_attention_(layer)?norm)\.", ".mlp.linear_fc1.layer_norm_"),
    (r"\.final_norm\.", ".final_layernorm."),
]


def tensor_map(model: ModelConfig, shards: int = 1) -> TensorMap:
    """For each query group, `linear_qkv` has its queries, its key and its value.

    SwiGLU's `linear_fc1` has gate rows and then up rows, once for each of the `shards` that it was joined from.
    """
    head, share = model.head_size, model.ffn_size // shards
    group = {"q": model.num_attention_heads // model.kv_heads * head, "k": head, "v": head}
    attention, mlp = LAYERS + "{layer}.self_attention.", LAYERS + "{layer}.mlp."
    return TensorMap(
        [
            Stored("embedding.word_embeddings.{kind}", "embedding"),
            Stored("embedding.position_embeddings.{kind}", "positions"),
            Stored(attention + "linear_qkv.layer_norm_{kind}", "attention_norm"),
            Stored(attention + "linear_qkv.{kind}", group),
            Stored(attention + "q_layernorm.{kind}", "q_norm"),
            Stored(attention + "k_layernorm.{kind}", "k_norm"),
            Stored(attention + "linear_proj.{kind}", "attention_out"),
            Stored(mlp + "linear_fc1.layer_norm_{kind}", "mlp_norm"),
            Stored(mlp + "linear_fc1.{kind}", {"gate": share, "up": share} if model.swiglu else "up"),
            Stored(mlp + "linear_fc2.{kind}", "down"),
            Stored("decoder.final_layernorm.{kind}", "final_norm"),
            Stored("output_layer.{kind}", "output"),
        ]
    )


def logical_tensors(path: Path, model: ModelConfig, stored: dict[str, Lazy], shards: int) -> dict[str, Lazy]:
    if model.tied:  # Its last pipeline stage holds a copy of the embedding.
        stored = {key: tensor for key, tensor in stored.items() if key != OUTPUT}
    stock, table = Stock(path, stored), tensor_map(model, shards)
    return stock.logical(model, lambda name, shape: table.find(name, shape, stock.take))


def canonical(tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """Under the table's names. A second tensor for one name keeps its own, and will be left over."""
    renamed = {}
    for key, tensor in tensors.items():
        name = key
        for pattern, replacement in _ALIASES:
            name = re.sub(pattern, replacement, name)
        if name in tensors or name in renamed:
            name = key
        renamed[name] = tensor
    return renamed


def split_axis(key: str) -> int | None:
    """Along which the tensor-parallel ranks share this tensor. None if each has a copy."""
    if re.search(r"(linear_proj|linear_fc2)\.weight$", key):
        return 1
    if re.search(r"(linear_qkv|linear_fc1|word_embeddings|output_layer)\.(weight|bias)$", key):
        return 0
    return None


def from_shards(key: str, shards: Sequence[Lazy]) -> Lazy:
    """The whole tensor from each tensor-parallel rank's share, or from the first rank's copy."""
    axis = split_axis(key)
    return shards[0] if axis is None else concatenated(shards, axis)
