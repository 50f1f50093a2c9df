"""Translate between Hugging Face's `config.json` and an architecture."""

import dataclasses
from typing import Any, NamedTuple

from megafp8.checkpoint.interface import Dropouts
from megafp8.config import ModelConfig
from megafp8.errors import UserError
from megafp8.formats.huggingface.fp8 import declared_blocks
from megafp8.formats.huggingface.names import is_gpt2
from megafp8.formats.settings import Settings

_GPT2_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "relu2": "squared_relu"}
# What transformers takes for a key that the file lacks.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
}


def from_config(source: object, values: dict[str, Any]) -> ModelConfig:
    """The architecture that a `config.json` describes. `source` names it in messages."""
    if not values.get("model_type"):
        raise UserError(f"{source} has no model_type, so it describes no Hugging Face model. Check the path.")
    family = Settings(source, values).choice("model_type", "gpt2", *_DEFAULTS)
    settings = Settings(source, {**_DEFAULTS.get(family, {}), **values})
    declared_blocks(settings)
    settings.choice("is_causal", True)
    return _gpt2(settings) if family == "gpt2" else _llama(settings, family)


def dropouts(settings: Settings, model: ModelConfig) -> tuple[Dropouts, list[str]]:
    """And notes on them. The Llama families drop out only in attention."""
    if not is_gpt2(model):
        return Dropouts(hidden_dropout=0.0, attention_dropout=settings.rate("attention_dropout", default=0)), []
    hidden, embedding, attention = (settings.rate(f"{part}_pdrop", default=0.1) for part in ("resid", "embd", "attn"))
    notes = []
    if embedding != hidden:
        notes.append(f"embd_pdrop {embedding} is not used: the embedding has --hidden-dropout, as the blocks do")
    return Dropouts(hidden_dropout=hidden, attention_dropout=attention), notes


def _gpt2(settings: Settings) -> ModelConfig:
    settings.choice("scale_attn_weights", True)
    settings.choice("scale_attn_by_inverse_layer_idx", False)
    settings.choice("add_cross_attention", False)
    activation = _GPT2_ACTIVATIONS[settings.choice("activation_function", *_GPT2_ACTIVATIONS)]
    hidden = settings.count("n_embd", default=768)
    return ModelConfig(
        num_layers=settings.layers("n_layer", default=12),
        hidden_size=hidden,
        num_attention_heads=settings.count("n_head", default=12),
        ffn_hidden_size=settings.count("n_inner", default=4 * hidden),
        norm_epsilon=settings.number("layer_norm_epsilon", default=1e-5),
        squared_relu=activation == "squared_relu",
        no_bias_gelu_fusion=activation == "gelu",
        untie_embeddings_and_output_weights=not settings.switch("tie_word_embeddings", default=True),
        max_position_embeddings=settings.count("n_positions", default=1024),
        vocabulary=settings.count("vocab_size", default=50257),
    )


def _llama(settings: Settings, family: str) -> ModelConfig:
    settings.choice("hidden_act", "silu", "swish")
    biased = family == "llama" and settings.switch("mlp_bias")
    if family in ("llama", "qwen3") and settings.switch("attention_bias") != biased:
        key = "mlp_bias" if biased else "attention_bias"
        raise settings.unsupported(
            key, "Its blocks have a bias on every linear layer, on Q, K and V alone, or on none."
        )
    hidden = settings.count("hidden_size")
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", default=heads)
    layers = settings.layers("num_hidden_layers")
    slides = family == "mistral" or (family != "llama" and _qwen_slides(settings, layers))
    window_size = None
    if slides and "sliding_window" in settings.values:
        window_size = f"{settings.count('sliding_window') - 1},0"  # Theirs counts the token itself.
    model = ModelConfig(
        num_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        group_query_attention=kv_heads != heads,
        num_query_groups=kv_heads if kv_heads != heads else 1,
        kv_channels=settings.count("head_dim", default=hidden // heads),
        ffn_hidden_size=settings.count("intermediate_size"),
        normalization="RMSNorm",
        norm_epsilon=settings.number("rms_norm_eps", default=1e-6),
        qk_layernorm=family == "qwen3",
        swiglu=True,
        disable_bias_linear=not biased,
        add_qkv_bias=family == "qwen2",
        untie_embeddings_and_output_weights=not settings.switch("tie_word_embeddings"),
        position_embedding_type="rope",
        max_position_embeddings=settings.count("max_position_embeddings"),
        window_size=window_size,
        vocabulary=settings.count("vocab_size"),
    )
    return _with_rope(model, settings)


def _qwen_slides(settings: Settings, layers: int) -> bool:
    """Whether all layers have the window. Qwen can also give it to only some of them, which is refused."""
    if not settings.switch("use_sliding_window"):
        return False
    if "layer_types" in settings.values:
        sliding = ["sliding_attention"] * layers
        return settings.choice("layer_types", ["full_attention"] * layers, sliding) == sliding
    full_layers = settings.values.get("max_window_layers", 28)
    if full_layers != 0 and settings.count("max_window_layers", default=28) < layers:
        raise settings.unsupported("use_sliding_window", "Its window is for all layers or for none.")
    return full_layers == 0


def _with_rope(model: ModelConfig, settings: Settings) -> ModelConfig:
    """Transformers 4 has `rope_theta` beside `rope_scaling`; version 5 has both in `rope_parameters`."""
    inner = settings.section("rope_scaling") or settings.section("rope_parameters")
    if any(isinstance(value, dict) for value in inner.values()):
        key = "rope_scaling" if settings.section("rope_scaling") else "rope_parameters"
        raise settings.unsupported(key, "All its layers have the same RoPE.")
    rope = Settings(settings.source, {**settings.values, "rope_type": inner.get("type"), **inner})
    rope.choice("partial_rotary_factor", 1)
    kind = rope.choice("rope_type", "default", "linear", "llama3")
    model = dataclasses.replace(model, rotary_base=rope.number("rope_theta", default=10000))
    if kind == "linear":
        return dataclasses.replace(model, rotary_seq_len_interpolation_factor=rope.number("factor"))
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high < low:
            raise rope.unsupported("high_freq_factor", "It must be at least low_freq_factor.")
        key = "original_max_position_embeddings"  # In transformers, one beside RoPE's section wins over one in it.
        original = (settings if key in settings.values else rope).count(key, default=model.max_position_embeddings)
        return dataclasses.replace(
            model,
            use_rope_scaling=True,
            rope_scaling_factor=rope.number("factor"),
            rope_scaling_original_context=original,
            rope_scaling_low_freq_factor=low,
            rope_scaling_high_freq_factor=high,
        )
    return model


class _Translation(NamedTuple):
    """An architecture in the terms of the nearest family."""

    family: str
    values: dict[str, Any]  # For `config.json`.
    obstacles: dict[str, bool]  # What the family cannot compute, and whether the model has it.


def to_config(model: ModelConfig) -> dict[str, Any]:
    """The `config.json` of the family that computes what `model` does, in keys that transformers 4 and 5 both read."""
    family, values, obstacles = _to_gpt2(model) if is_gpt2(model) else _to_llama(model)
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise UserError(
            f"This model cannot be exported: the nearest Hugging Face family, {family}, cannot reproduce "
            f"{' or '.join(found)}. megafp8.load_model runs it as it is."
        )
    head = "LMHeadModel" if is_gpt2(model) else "ForCausalLM"
    shared = {"vocab_size": model.vocabulary, "tie_word_embeddings": model.tied}
    return {"architectures": [family + head], "model_type": family.lower(), **values, **shared}


def _to_gpt2(model: ModelConfig) -> _Translation:
    values = {
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_head": model.num_attention_heads,
        "n_inner": model.ffn_size,
        "n_positions": model.max_position_embeddings,
        "layer_norm_epsilon": model.norm_epsilon,
        "activation_function": next((key for key, ours in _GPT2_ACTIVATIONS.items() if ours == model.activation), None),
    }
    obstacles = {
        "--swiglu": model.swiglu,
        "--normalization RMSNorm": model.normalization == "RMSNorm",
        "--group-query-attention": model.kv_heads != model.num_attention_heads,
        f"--kv-channels {model.head_size}": model.head_size * model.num_attention_heads != model.hidden_size,
        "--qk-layernorm": model.qk_layernorm,
        "--window-size": model.window is not None,
    }
    return _Translation("GPT2", values, obstacles)


def _llama_family(model: ModelConfig) -> str:
    if model.qk_layernorm:
        return "Qwen3"
    if model.add_qkv_bias and model.disable_bias_linear:
        return "Qwen2"
    return "Llama" if model.window is None else "Mistral"


def _to_llama(model: ModelConfig) -> _Translation:
    family = _llama_family(model)
    biased = not model.disable_bias_linear
    divisor = model.rotary_seq_len_interpolation_factor or 1
    values: dict[str, Any] = {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "intermediate_size": model.ffn_size,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "max_position_embeddings": model.max_position_embeddings,
        "rope_theta": float(model.rotary_base),
    }
    if model.use_rope_scaling:
        values["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": float(model.rope_scaling_factor),
            "original_max_position_embeddings": model.rope_scaling_original_context,
            "low_freq_factor": float(model.rope_scaling_low_freq_factor),
            "high_freq_factor": float(model.rope_scaling_high_freq_factor),
        }
    elif divisor != 1:
        values["rope_scaling"] = {"rope_type": "linear", "factor": float(divisor)}
    if family == "Llama":
        values |= {"attention_bias": biased, "mlp_bias": biased}
    elif model.window is not None:
        values["sliding_window"] = model.window + 1
        if family != "Mistral":
            values |= {"use_sliding_window": True, "max_window_layers": 0}
    partly_rotary = 0 < model.rotary_size < model.head_size or not model.rotary_percent
    obstacles = {
        "--position-embedding-type none": model.position_embedding_type != "rope",
        "--normalization LayerNorm": model.normalization != "RMSNorm",
        "an MLP without --swiglu": not model.swiglu,
        f"--rotary-percent {model.rotary_percent:g}": partly_rotary,
        "--use-rope-scaling with --rotary-seq-len-interpolation-factor": model.use_rope_scaling and divisor != 1,
        "biases without --disable-bias-linear": biased and family != "Llama",
        "--add-qkv-bias": model.add_qkv_bias and not biased and family == "Qwen3",
        f"{model.num_attention_heads} heads at --hidden-size {model.hidden_size}": (
            family == "Llama" and model.hidden_size % model.num_attention_heads != 0
        ),
    }
    return _Translation(family, values, obstacles)
