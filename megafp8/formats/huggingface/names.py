"""Where Hugging Face's families keep each tensor."""

from megafp8.config import ModelConfig
from megafp8.formats.huggingface.experts import family_of
from megafp8.formats.tensor_map import Stored, TensorMap
from megafp8.model.experts.router import EXPERT_BIAS

HEAD = "lm_head"

_LLAMA = [
    Stored("model.embed_tokens.{kind}", "embedding"),
    Stored("model.layers.{layer}.input_layernorm.{kind}", "attention_norm"),
    Stored("model.layers.{layer}.self_attn.q_proj.{kind}", "q"),
    Stored("model.layers.{layer}.self_attn.k_proj.{kind}", "k"),
    Stored("model.layers.{layer}.self_attn.v_proj.{kind}", "v"),
    Stored("model.layers.{layer}.self_attn.q_norm.{kind}", "q_norm"),
    Stored("model.layers.{layer}.self_attn.k_norm.{kind}", "k_norm"),
    Stored("model.layers.{layer}.self_attn.o_proj.{kind}", "attention_out"),
    Stored("model.layers.{layer}.post_attention_layernorm.{kind}", "mlp_norm"),
    Stored("model.layers.{layer}.mlp.gate_proj.{kind}", "gate"),
    Stored("model.layers.{layer}.mlp.up_proj.{kind}", "up"),
    Stored("model.layers.{layer}.mlp.down_proj.{kind}", "down"),
    Stored("model.norm.{kind}", "final_norm"),
    Stored(HEAD + ".{kind}", "output"),
]


def _mixture(module: str, matrices: str = "gate_proj up_proj down_proj", shared: str = "shared_experts") -> TensorMap:
    """The families differ in their words for the mixture, for an expert's three matrices, and for the shared expert."""
    prefix = "model.layers.{layer}." + module
    lines = [Stored(prefix + ".gate.{kind}", "router"), Stored(prefix + ".shared_expert_gate.{kind}", "shared_gate")]
    for theirs, ours in zip(matrices.split(), ("gate", "up", "down"), strict=True):
        lines.append(Stored(f"{prefix}.experts.{{expert}}.{theirs}.{{kind}}", f"experts.{ours}"))
        lines.append(Stored(f"{prefix}.{shared}.{theirs}.{{kind}}", f"shared.{ours}"))
    return TensorMap([*_LLAMA, *lines], kinds={EXPERT_BIAS: "e_score_correction_bias"})


_MIXTURES = {
    "mixtral": _mixture("block_sparse_moe", matrices="w1 w3 w2"),
    "qwen2_moe": _mixture("mlp", shared="shared_expert"),
    "qwen3_moe": _mixture("mlp"),
    "glm4_moe": _mixture("mlp"),
}


def _gpt2(width: int) -> TensorMap:
    return TensorMap(
        [
            Stored("transformer.wte.{kind}", "embedding"),
            Stored("transformer.wpe.{kind}", "positions"),
            Stored("transformer.h.{layer}.ln_1.{kind}", "attention_norm"),
            Stored("transformer.h.{layer}.attn.c_attn.{kind}", {"q": width, "k": width, "v": width}, transposed=True),
            Stored("transformer.h.{layer}.attn.c_proj.{kind}", "attention_out", transposed=True),
            Stored("transformer.h.{layer}.ln_2.{kind}", "mlp_norm"),
            Stored("transformer.h.{layer}.mlp.c_fc.{kind}", "up", transposed=True),
            Stored("transformer.h.{layer}.mlp.c_proj.{kind}", "down", transposed=True),
            Stored("transformer.ln_f.{kind}", "final_norm"),
            Stored(HEAD + ".{kind}", "output"),
        ]
    )


def is_gpt2(model: ModelConfig) -> bool:
    return model.position_embedding_type == "learned_absolute" and not model.num_experts


def tensor_map(model: ModelConfig) -> TensorMap:
    """Mistral and Qwen use Llama's names."""
    if model.num_experts:
        return _MIXTURES[family_of(model)]
    return _gpt2(model.num_attention_heads * model.head_size) if is_gpt2(model) else TensorMap(_LLAMA)
