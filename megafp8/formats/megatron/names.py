"""Megatron's tensors: their names, how they are fused, and how tensor parallelism splits them."""

import re
from collections.abc import Sequence
from pathlib import Path

from megafp8.checkpoint.lazy import Lazy, concatenated, stripes
from megafp8.config import ModelConfig
from megafp8.formats.foreign import Stock, largest_difference
from megafp8.formats.tensor_map import Stored, TensorMap

State = dict[str, dict[str, Lazy]]  # By kind, such as the weights or a moment, and then by Megatron's name.
WEIGHTS = ""  # The kind of the model's own tensors.

LAYERS = "decoder.layers."
EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
EXPERTS = "mlp.experts.local_experts."  # The expert's number follows.
STACKED_EXPERTS = "mlp.experts.experts."  # In `torch_dist`, where that number is an axis.
# The norm before experts. Transformer Engine's layers save it under the second name, and the others under the first.
FUSED_NORM, LONE_NORM = "mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."

# The names that the older model code, grouped GEMM, and layers without Transformer Engine give the same tensors.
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
    (r"\.mlp\.experts\.(linear_fc[12]\.(?:weight|bias))(\d+)$", rf".{EXPERTS}\2.\1"),
]


def tensor_map(model: ModelConfig) -> TensorMap:
    """For each query group, `linear_qkv` has its queries, its key and its value."""
    head = model.head_size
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
            *_mlp(model, mlp, "", model.ffn_size),
            Stored(mlp + "router.{kind}", "router"),
            *_mlp(model, LAYERS + "{layer}." + EXPERTS + "{expert}.", "experts.", model.expert_ffn_size),
            *_mlp(model, mlp + "shared_experts.", "shared.", model.moe_shared_expert_intermediate_size or 0),
            Stored(mlp + "shared_experts.gate_{kind}", "shared_gate"),
            Stored("decoder.final_layernorm.{kind}", "final_norm"),
            Stored("output_layer.{kind}", "output"),
        ]
    )


def _mlp(model: ModelConfig, theirs: str, ours: str, width: int) -> list[Stored]:
    """Under these two prefixes. SwiGLU's `linear_fc1` has gate rows and then up rows."""
    first = {ours + "gate": width, ours + "up": width} if model.swiglu else ours + "up"
    return [Stored(theirs + "linear_fc1.{kind}", first), Stored(theirs + "linear_fc2.{kind}", ours + "down")]


def logical_tensors(path: Path, model: ModelConfig, stored: dict[str, Lazy]) -> dict[str, Lazy]:
    if model.tied:  # Its last pipeline stage holds a copy of the embedding.
        stored = {key: tensor for key, tensor in stored.items() if key != OUTPUT}
    stock, table = Stock(path, stored), tensor_map(model)
    return stock.logical(model, lambda name, shape: table.find(name, shape, stock.take))


def second_names(model: ModelConfig) -> dict[str, str]:
    """Of the norms before experts, by their keys in the table."""
    return {
        f"{LAYERS}{layer}.{FUSED_NORM}{kind}": f"{LAYERS}{layer}.{LONE_NORM}{kind}"
        for layer, has_experts in enumerate(model.expert_layers)
        for kind in ("weight", "bias")
        if has_experts
    }


def without_copies(model: ModelConfig, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """An export has those norms under both names. A copy that differs stays, and will be left over."""
    copies = {
        second
        for key, second in second_names(model).items()
        if key in tensors and second in tensors and not largest_difference(tensors[key], tensors[second])
    }
    return {key: tensor for key, tensor in tensors.items() if key not in copies}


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


def is_routed(key: str) -> bool:
    """Whether it is a routed expert's, and so follows the experts' parallel sizes."""
    return EXPERTS in key


def from_shards(key: str, shards: Sequence[Lazy], swiglu: bool) -> Lazy:
    """The whole tensor from each tensor-parallel rank's share, or from the first rank's copy."""
    axis = split_axis(key)
    if axis is None or len(shards) == 1:
        return shards[0]
    if swiglu and ".linear_fc1." in key:  # Each share has its own gate rows, and then its own up rows.
        rows = shards[0].shape[0]
        halves = (0, rows // 2), (rows // 2, rows - rows // 2)
        shards = [stripes(shard, first, count, period=rows) for first, count in halves for shard in shards]
    return concatenated(shards, axis)
