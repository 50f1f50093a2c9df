"""Write an architecture as the `config.json` of the Hugging Face family that computes the same."""

from typing import Any, NamedTuple

from megafp8.checkpoint.interface import Dropouts
from megafp8.config import ModelConfig
from megafp8.config.model import ROTARY_TYPES
from megafp8.errors import UserError
from megafp8.formats.huggingface.attention import FULL, SLIDING
from megafp8.formats.huggingface.config import GPT2_ACTIVATIONS
from megafp8.formats.huggingface.experts import FAMILIES, family_of, to_experts
from megafp8.formats.huggingface.names import is_gpt2

_MAY_HAVE_BIASES = "Llama", "SmolLM3"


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
    model_type = family_of(model) if model.num_experts else family.lower()
    return {"architectures": [family + head], "model_type": model_type, **values, **shared}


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
        "--window-size": set(model.windows) != {None},
    }
    return _Translation("GPT2", values, obstacles)


def _llama_family(model: ModelConfig) -> str:
    if model.num_experts:
        return FAMILIES[family_of(model)]
    if model.qk_layernorm:
        return "Qwen3"
    if model.add_qkv_bias and model.disable_bias_linear:
        return "Qwen2"
    if _skips_rope(model):
        return "SmolLM3"
    windows = set(model.windows)
    if len(windows) > 1:
        return "Ministral"
    return "Llama" if None in windows else "Mistral"


def _skips_rope(model: ModelConfig) -> bool:
    return bool(model.rotary_size) and not all(model.rotary_layers)


def _to_llama(model: ModelConfig) -> _Translation:
    family = _llama_family(model)
    biased = not model.disable_bias_linear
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
    if scaling := _rope_scaling(model):
        values["rope_scaling"] = scaling
    if family in _MAY_HAVE_BIASES:
        values |= {"attention_bias": biased, "mlp_bias": biased}
    if family == "SmolLM3":
        values["no_rope_layers"] = list(map(int, model.rotary_layers))
        values["pad_token_id"] = None  # Its default is a row that a smaller vocabulary lacks.
    values |= _windows(model, family)
    partly_rotary = (0 < model.rotary_size < model.head_size and family != "Glm4Moe") or not model.rotary_percent
    scales_twice = model.use_rope_scaling and (model.rotary_seq_len_interpolation_factor or 1) != 1
    obstacles = {
        f"--position-embedding-type {model.position_embedding_type}": model.position_embedding_type not in ROTARY_TYPES,
        "--no-rope-freq": _skips_rope(model) and family != "SmolLM3",
        "--normalization LayerNorm": model.normalization != "RMSNorm",
        "an MLP without --swiglu": not model.swiglu,
        f"--rotary-percent {model.rotary_percent:g}": partly_rotary,
        "--use-rope-scaling with --rotary-seq-len-interpolation-factor": (
            scales_twice and model.position_embedding_type == "rope"
        ),
        "biases without --disable-bias-linear": biased and family not in _MAY_HAVE_BIASES,
        "--add-qkv-bias": model.add_qkv_bias and not biased and family == "Qwen3",
        f"{model.num_attention_heads} heads at --hidden-size {model.hidden_size}": (
            family == "Llama" and model.hidden_size % model.num_attention_heads != 0
        ),
        "--window-size": family == "Glm4Moe" and set(model.windows) != {None},
        "--window-attn-skip-freq": family in ("Mixtral", "Qwen3Moe") and len(set(model.windows)) > 1,
    }
    if model.num_experts:
        own_values, own_obstacles = to_experts(model)
        return _Translation(family, values | own_values, obstacles | own_obstacles)
    return _Translation(family, values, obstacles)


def _rope_scaling(model: ModelConfig) -> dict[str, Any] | None:
    if model.position_embedding_type == "yarn":
        return _yarn(model)
    if model.use_rope_scaling:
        return {
            "rope_type": "llama3",
            "factor": float(model.rope_scaling_factor),
            "original_max_position_embeddings": model.rope_scaling_original_context,
            "low_freq_factor": float(model.rope_scaling_low_freq_factor),
            "high_freq_factor": float(model.rope_scaling_high_freq_factor),
        }
    divisor = model.rotary_seq_len_interpolation_factor or 1
    return {"rope_type": "linear", "factor": float(divisor)} if divisor != 1 else None


def _yarn(model: ModelConfig) -> dict[str, Any]:
    """Keys at their defaults are left out, since not every program that serves a model knows them."""
    values: dict[str, Any] = {
        "rope_type": "yarn",
        "factor": float(model.rotary_scaling_factor),
        "original_max_position_embeddings": model.yarn_original_max_position_embeddings,
    }
    if (model.yarn_beta_fast, model.yarn_beta_slow) != (32, 1):
        values |= {"beta_fast": float(model.yarn_beta_fast), "beta_slow": float(model.yarn_beta_slow)}
    if not model.yarn_correction_range_round_to_int:
        values["truncate"] = False
    if model.mscale and model.mscale_all_dim:
        values |= {"mscale": float(model.mscale), "mscale_all_dim": float(model.mscale_all_dim)}
    elif (model.mscale, model.mscale_all_dim) != (1, 0):  # transformers would pass over a pair with a 0 in it.
        values["attention_factor"] = model.yarn_magnitude
    return values


def _windows(model: ModelConfig, family: str) -> dict[str, Any]:
    sliding = [window is not None for window in model.windows]
    if model.window is None or not any(sliding):
        return {}
    values: dict[str, Any] = {"sliding_window": model.window + 1}
    if family.startswith("Qwen") or family == "SmolLM3":
        values["use_sliding_window"] = True
    if family in ("Qwen2", "Qwen3"):
        values["max_window_layers"] = sliding.index(True)
    if family in ("SmolLM3", "Qwen2Moe") or not all(sliding):
        values["layer_types"] = [SLIDING if each else FULL for each in sliding]
    return values
