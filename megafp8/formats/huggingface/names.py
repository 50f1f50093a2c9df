"""Where Hugging Face's families keep each tensor."""

from megafp8.config import ModelConfig
from megafp8.formats.tensor_map import Stored, TensorMap

HEAD = "lm_head"

_LLAMA = TensorMap(
    [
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
)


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
    return model.position_embedding_type == "learned_absolute"


def tensor_map(model: ModelConfig) -> TensorMap:
    """Mistral and Qwen use Llama's names."""
    return _gpt2(model.num_attention_heads * model.head_size) if is_gpt2(model) else _LLAMA
