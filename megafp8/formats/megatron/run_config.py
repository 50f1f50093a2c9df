"""Read `run_config.yaml`, which Megatron-Bridge saves in place of arguments, under the arguments' names."""

import re
from pathlib import Path
from typing import Any

import yaml

from megafp8.checkpoint.reading import parsing
from megafp8.errors import UserError
from megafp8.formats.megatron.known_args import is_known
from megafp8.formats.settings import Settings

NAME = "run_config.yaml"
MAX_RUN_CONFIG_BYTES = 10_000_000

_RENAMED = {
    "seq_length": "max_position_embeddings",
    "vocab_size": "padded_vocab_size",  # The tokenizer has a vocab_size of its own.
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "fp8_param": "fp8_param_gather",
    # Those of its Llama 3.1.
    "scale_factor": "rope_factor",
    "low_freq_factor": "rope_low_freq_factor",
    "high_freq_factor": "rope_high_freq_factor",
    "old_context_len": "rope_original_max_positional_embeddings",
}
_CODE = "_target_", "transformer_layer_spec"
_PLAIN_CODE = re.compile(
    r"(GPT|Llama[23]?\d*|M(is|ix)tral|Qwen[23]\d*(MoE)?|GLM(MoE|45(Air)?))Model(Provider|Config)\w*"
    r"|(default|local|transformer_engine)_layer_spec|get_gpt_decoder_block_spec"
)
# By the function's name, and whether it is gated.
_ACTIVATIONS: dict[tuple[str, bool], dict[str, bool]] = {
    ("silu", True): {"swiglu": True},
    ("squared_relu", False): {"squared_relu": True},
    ("gelu", False): {},
    **{(name, False): {"bias_gelu_fusion": True} for name in ("openai_gelu", "fast_gelu")},
}


def read_run_config(path: Path) -> Settings:
    with parsing(path):
        if (size := path.stat().st_size) > MAX_RUN_CONFIG_BYTES:
            raise UserError(
                f"{path} has {size:,} bytes, over {MAX_RUN_CONFIG_BYTES:,}. Check that it is the right file."
            )
        content = yaml.safe_load(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no sections")
    whole = Settings(path, content)
    run: dict[str, Any] = {}  # These sections say nothing about the model, so an unknown key in them needs no note.
    for section in "tokenizer", "optimizer", "scheduler", "train", "validation", "rng":
        run |= {key: value for key, value in whole.section(section).items() if is_known(str(key))}
    outer = Settings(path, whole.section("model"))
    model = Settings(path, outer.section("transformer") | outer.values)  # Later releases nest a part of it.
    own = {_RENAMED.get(key, key): value for key, value in model.values.items() if key not in (*_CODE, "transformer")}
    # A class or a layer spec of another family may change the model in its code alone, so it counts as an unknown key.
    for key in _CODE:
        if key in model.values and not _PLAIN_CODE.fullmatch(name := _name(model.values[key])):
            own[f"{key} {name}"] = True
    heads = model.count("num_attention_heads")
    # Its own default is false, and that of Megatron-Bridge's class is true.
    is_tied = model.switch("share_embeddings_and_output_weights", default="transformer" not in outer.values)
    derived = {
        "group_query_attention": model.count("num_query_groups", default=heads) != heads,
        "untie_embeddings_and_output_weights": not is_tied,
        "bias_gelu_fusion": model.switch("bias_activation_fusion"),
    }
    return Settings(path, run | own | derived | _activation(model))


def _name(code: object) -> str:
    """Of a function or a class, without its module."""
    target = code.get("_target_") if isinstance(code, dict) else code
    return target.rpartition(".")[2][:80] if isinstance(target, str) else type(target).__name__


def _activation(model: Settings) -> dict[str, bool]:
    name = _name(model.values.get("activation_func", "gelu"))
    is_gated = model.switch("gated_linear_unit")
    flags = _ACTIVATIONS.get((name, is_gated))
    if flags is None or (flags.get("bias_gelu_fusion") and not model.switch("add_bias_linear", default=True)):
        raise UserError(
            f"{model.source} has the {'gated ' * is_gated}activation_func {name}, which megafp8 cannot reproduce."
        )
    return flags
