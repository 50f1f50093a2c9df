"""Write an architecture as the `config.json` of the Hugging Face family that computes the same."""

from typing import Any, NamedTuple

from megafp8.checkpoint.interface import Dropouts
from megafp8.config import ModelConfig
from megafp8.errors import UserError
from megafp8.formats.huggingface.config import GPT2_ACTIVATIONS
from megafp8.formats.huggingface.names import is_gpt2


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


def dropout_config(model: ModelConfig, dropouts: Dropouts) -> dict[str, float]:
    """The Llama families drop out only in attention."""
    hidden, attention = dropouts.hidden_dropout, dropouts.attention_dropout
    if is_gpt2(model):
        return {"resid_pdrop": hidden, "embd_pdrop": hidden, "attn_pdrop": attention}
    return {"attention_dropout": attention}


def _to_gpt2(model: ModelConfig) -> _Translation:
    values = {
        "n_layer": model.num_layers,
        "n_embd": model.hidden_size,
        "n_head": model.num_attention_heads,
        "n_inner": model.ffn_size,
        "n_positions": model.max_position_embeddings,
        "layer_norm_epsilon": model.norm_epsilon,
        "activation_function": next((key for key, ours in GPT2_ACTIVATIONS.items() if ours == model.activation), None),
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
