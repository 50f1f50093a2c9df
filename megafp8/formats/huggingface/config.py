"""Read Hugging Face's `config.json`. Each key is honoured, refused, known to be harmless, or named in a note."""

import re
from typing import Any, NamedTuple

from megafp8.checkpoint.interface import Dropouts
from megafp8.config import ModelConfig
from megafp8.errors import UserError
from megafp8.formats.huggingface.attention import FULL, with_rope, with_windows
from megafp8.formats.huggingface.experts import prediction_layers, with_experts
from megafp8.formats.huggingface.fp8 import Block, declared_blocks
from megafp8.formats.huggingface.other_keys import HARMLESS, NEUTRAL
from megafp8.formats.settings import Settings

GPT2_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "relu2": "squared_relu"}
# What transformers takes for a key that the file lacks.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "ministral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "smollm3": {"max_position_embeddings": 32768, "num_key_value_heads": 4, "tie_word_embeddings": True},
    "mixtral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 2,
    },
    "qwen2_moe": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 16,
        "sliding_window": 4096,
        "qkv_bias": True,
        "num_experts_per_tok": 4,
    },
    "qwen3_moe": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts_per_tok": 8,
    },
    "glm4_moe": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
_QKV_BIAS_KEYS = {"qwen2_moe": "qkv_bias", "glm4_moe": "attention_bias"}
_STANDARD_CLASS = re.compile(rf"({'|'.join(_DEFAULTS).replace('_', '')})(ForCausalLM|LMHeadModel|Model)", re.IGNORECASE)


class Description(NamedTuple):
    model: ModelConfig
    dropouts: Dropouts
    fp8_blocks: set[Block]  # What a scale may cover. Empty if the weights are not quantised.
    notes: list[str]  # On what the file says, and the model leaves out.
    prediction_layers: int  # As many as this may follow the model's own layers, and are no part of it.


def from_config(source: object, values: dict[str, Any]) -> Description:
    """`source` names the file in messages."""
    if not values.get("model_type"):
        raise UserError(f"{source} has no model_type, so it describes no Hugging Face model. Check the path.")
    family = Settings(source, values).choice("model_type", *_DEFAULTS)
    settings = Settings(source, {**_DEFAULTS[family], **values})
    blocks = declared_blocks(settings)
    settings.choice("is_causal", True)
    settings.choice("per_layer_config", None, {})
    notes: list[str] = []
    if family == "gpt2":
        model, dropouts = _gpt2(settings), _gpt2_dropouts(settings, notes)
    else:
        model = _llama(settings, family, notes)
        dropouts = Dropouts(hidden_dropout=0.0, attention_dropout=settings.rate("attention_dropout", default=0))
    if settings.get("auto_map"):
        notes.append(f"the code that auto_map names is not run; the model is read as a standard {family}")
    settings.pass_over("model_type", "transformers_weights", *HARMLESS)  # The second is checked against the files.
    if _has_standard_class(settings):
        settings.pass_over("architectures")
    trailing = prediction_layers(settings, family)
    notes += settings.notes_on_unread(NEUTRAL | {"layer_types": [FULL] * model.num_layers})
    return Description(model, dropouts, blocks, notes, trailing)


def _has_standard_class(settings: Settings) -> bool:
    """Another class may use the same tensors in another way, such as with attention in both directions."""
    names = settings.values.get("architectures")
    return isinstance(names, list) and all(isinstance(name, str) and _STANDARD_CLASS.fullmatch(name) for name in names)


def _gpt2(settings: Settings) -> ModelConfig:
    def spelled(own: str, common: str) -> str:
        """transformers also takes the other families' names for GPT-2's sizes, and those win."""
        settings.pass_over(own)
        return common if common in settings.values else own

    settings.choice("scale_attn_weights", True)
    settings.choice("scale_attn_by_inverse_layer_idx", False)
    settings.choice("add_cross_attention", False)
    activation = GPT2_ACTIVATIONS[settings.choice("activation_function", *GPT2_ACTIVATIONS)]
    hidden = settings.count(spelled("n_embd", "hidden_size"), default=768)
    return ModelConfig(
        num_layers=settings.layers(spelled("n_layer", "num_hidden_layers"), default=12),
        hidden_size=hidden,
        num_attention_heads=settings.count(spelled("n_head", "num_attention_heads"), default=12),
        ffn_hidden_size=settings.count("n_inner", default=4 * hidden),
        norm_epsilon=settings.number("layer_norm_epsilon", default=1e-5),
        squared_relu=activation == "squared_relu",
        no_bias_gelu_fusion=activation == "gelu",
        untie_embeddings_and_output_weights=not settings.switch("tie_word_embeddings", default=True),
        max_position_embeddings=settings.count(spelled("n_positions", "max_position_embeddings"), default=1024),
        vocabulary=settings.count("vocab_size", default=50257),
    )


def _gpt2_dropouts(settings: Settings, notes: list[str]) -> Dropouts:
    hidden, embedding, attention = (settings.rate(f"{part}_pdrop", default=0.1) for part in ("resid", "embd", "attn"))
    if embedding != hidden:
        notes.append(f"embd_pdrop {embedding} is not used: the embedding has --hidden-dropout, as the blocks do")
    return Dropouts(hidden_dropout=hidden, attention_dropout=attention)


def _llama(settings: Settings, family: str, notes: list[str]) -> ModelConfig:
    settings.choice("hidden_act", "silu", "swish")
    biased = family in ("llama", "smollm3") and settings.switch("mlp_bias")
    if family in ("llama", "smollm3", "qwen3", "qwen3_moe") and settings.switch("attention_bias") != biased:
        key = "mlp_bias" if biased else "attention_bias"
        raise settings.unsupported(
            key, "Its blocks have a bias on every linear layer, on Q, K and V alone, or on none."
        )
    hidden = settings.count("hidden_size")
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", default=heads)
    model = ModelConfig(
        num_layers=settings.layers("num_hidden_layers"),
        hidden_size=hidden,
        num_attention_heads=heads,
        group_query_attention=kv_heads != heads,
        num_query_groups=kv_heads if kv_heads != heads else 1,
        kv_channels=settings.count("head_dim", default=hidden // heads),
        ffn_hidden_size=settings.count("intermediate_size"),
        normalization="RMSNorm",
        norm_epsilon=settings.number("rms_norm_eps", default=1e-6),
        qk_layernorm=family.startswith("qwen3") or (family == "glm4_moe" and settings.switch("use_qk_norm")),
        swiglu=True,
        disable_bias_linear=not biased,
        add_qkv_bias=settings.switch(_QKV_BIAS_KEYS[family]) if family in _QKV_BIAS_KEYS else family == "qwen2",
        untie_embeddings_and_output_weights=not settings.switch("tie_word_embeddings"),
        position_embedding_type="rope",
        max_position_embeddings=settings.count("max_position_embeddings"),
        vocabulary=settings.count("vocab_size"),
    )
    model = with_windows(with_rope(model, settings, family, notes), settings, family)
    return with_experts(model, settings, family)
