"""Read Hugging Face's `config.json`. Each key is honoured, refused, known to be harmless, or named in a note."""

import dataclasses
import re
from typing import Any, NamedTuple

from megafp8.checkpoint.interface import Dropouts
from megafp8.config import ModelConfig
from megafp8.errors import UserError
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
}
_STANDARD_CLASS = re.compile(rf"({'|'.join(_DEFAULTS)})(ForCausalLM|LMHeadModel|Model)", re.IGNORECASE)
_FULL, _SLIDING = "full_attention", "sliding_attention"


class Description(NamedTuple):
    model: ModelConfig
    dropouts: Dropouts
    fp8_blocks: set[Block]  # What a scale may cover. Empty if the weights are not quantised.
    notes: list[str]  # On what the file says, and the model leaves out.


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
    notes += settings.notes_on_unread(NEUTRAL | {"layer_types": [_FULL] * model.num_layers})
    return Description(model, dropouts, blocks, notes)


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
    positions = settings.count("max_position_embeddings")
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
        max_position_embeddings=positions,
        window_size=_window_size(settings, family, layers, positions, notes),
        vocabulary=settings.count("vocab_size"),
    )
    return _with_rope(model, settings, notes)


def _window_size(settings: Settings, family: str, layers: int, positions: int, notes: list[str]) -> str | None:
    """The layers must agree, unless the window is as long as the context, and so hides nothing."""
    if family == "llama":
        return None
    is_qwen = family.startswith("qwen")
    settings.pass_over("sliding_window", *(["max_window_layers"] if is_qwen else []))
    if (is_qwen and not settings.switch("use_sliding_window")) or "sliding_window" not in settings.values:
        return None
    sliding = _sliding_layers(settings, layers, is_qwen)
    if not sliding:
        return None
    window = settings.count("sliding_window")
    if sliding < layers:
        key = "layer_types" if "layer_types" in settings.values else "use_sliding_window"
        if window < positions:
            raise settings.unsupported(key, "Its window is for all layers or for none.")
        notes.append(f"all layers get the window that {key} gives to some, which differs only past {window:,} tokens")
    return f"{window - 1},0"  # Theirs counts the token itself.


def _sliding_layers(settings: Settings, layers: int, is_qwen: bool) -> int:
    """How many have the window."""
    if (kinds := settings.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (_FULL, _SLIDING) for kind in kinds):
            raise settings.unsupported(
                "layer_types", f"It needs {_FULL!r} or {_SLIDING!r} for each of {layers} layers."
            )
        return kinds.count(_SLIDING)
    if is_qwen and settings.get("max_window_layers") != 0:  # Despite its name, those that come first and have none.
        return max(0, layers - settings.count("max_window_layers", default=28))
    return layers


def _with_rope(model: ModelConfig, settings: Settings, notes: list[str]) -> ModelConfig:
    """Transformers 4 has `rope_theta` beside `rope_scaling`; version 5 has both in `rope_parameters`.

    A key that stands both in the section and beside it is taken from where transformers 5 takes it.
    """
    section = "rope_scaling" if settings.section("rope_scaling") else "rope_parameters"
    rope = settings.inner(section)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise settings.unsupported(section, "All its layers have the same RoPE.")
    if settings.values.get("rope_parameters") == settings.section(section):
        settings.pass_over("rope_parameters")
    _holder("partial_rotary_factor", rope, settings).choice("partial_rotary_factor", 1)
    theta = _holder("rope_theta", rope, settings).number("rope_theta", default=10000)
    model = dataclasses.replace(model, rotary_base=theta)
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", "default", "linear", "llama3")
    if kind == "linear":
        model = dataclasses.replace(model, rotary_seq_len_interpolation_factor=rope.number("factor"))
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high < low:
            raise rope.unsupported("high_freq_factor", "It must be at least low_freq_factor.")
        key = "original_max_position_embeddings"
        model = dataclasses.replace(
            model,
            use_rope_scaling=True,
            rope_scaling_factor=rope.number("factor"),
            rope_scaling_original_context=_holder(key, settings, rope).count(key, model.max_position_embeddings),
            rope_scaling_low_freq_factor=low,
            rope_scaling_high_freq_factor=high,
        )
    notes += rope.notes_on_unread({"type": kind, "factor": 1})
    return model


def _holder(key: str, first: Settings, second: Settings) -> Settings:
    """The one from which to read a key. A second value that differs stays unread, and so gets a note."""
    if key not in first.values:
        return second
    if second.values.get(key) == first.values[key]:
        second.pass_over(key)
    return first
