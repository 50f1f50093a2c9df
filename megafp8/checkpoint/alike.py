"""Make sure that checkpoints give their weights one meaning, so that they can be added up."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from megafp8.checkpoint.interface import Checkpoint
from megafp8.config import ModelConfig, TokenizerConfig
from megafp8.config.flags import spelling
from megafp8.config.layer_patterns import expert_pattern, pattern_of
from megafp8.config.model import EXPERTS, REPLACED_BY_YARN, ROPE_SCALING, YARN
from megafp8.errors import UserError
from megafp8.tokenizer import carried
from megafp8.tokenizer.templates import own_template
from megafp8.tokenizer.tokenizers import Tokenizer

_ROTARY = ("rotary_base", "rotary_percent", "rotary_interleaved", "rotary_seq_len_interpolation_factor")


def require_one_model(first: Checkpoint, other: Checkpoint) -> None:
    """They may differ in --apply-layernorm-1p, where it is known which tensors are the gains."""
    ours, theirs = _settings(first.model), _settings(other.model)
    if differing := [name for name in ours if ours[name] != theirs[name]]:
        lines = [f"{first.path} and {other.path} hold different models:"]
        for name in differing:
            label = "the vocabulary" if name == "vocabulary" else spelling(name)
            lines.append(f"  - {label} is {ours[name]} in the first and {theirs[name]} in the second")
        if differing == ["rotary_interleaved"]:
            lines.append("Convert the interleaved one with `megafp8 convert`, which reorders its rows.")
        else:
            lines.append("Name checkpoints of one model.")
        raise UserError("\n".join(lines))
    # As on loading, extensions are compared by what they build, since code may be moved and renamed.
    if _blocks(first) != _blocks(other) or first.shapes() != other.shapes():
        raise UserError(
            f"{first.path} was trained with {_extension(first)} and {other.path} with {_extension(other)}, and their "
            f"layers differ{_first_other_tensor(first, other)}. Name checkpoints of one model."
        )
    if _blocks(first) and first.model.apply_layernorm_1p != other.model.apply_layernorm_1p:
        raise UserError(
            f"{first.path} and {other.path} differ in --apply-layernorm-1p, and only the code of {_extension(first)} "
            "knows which of its norms follow that flag. Name checkpoints that agree on it."
        )


def shared_tokenizer(sources: Sequence[Checkpoint]) -> tuple[tuple[TokenizerConfig, Tokenizer] | None, list[str]]:
    """The first that the sources have, or the first with a chat template, and notes.

    Another's files may differ, if every id is the same token.
    """
    found = ((source, chosen) for source in sources if (chosen := source.tokenizer()))  # One at a time.
    owner, first = next(found, (None, None))
    if owner is None or first is None:
        return None, []
    notes = []
    for source, chosen in found:
        tokenizer = chosen[1]
        if _identity(tokenizer) == _identity(first[1]):
            continue
        if difference := _other_token(first[1], tokenizer):
            raise UserError(
                f"{owner.path} and {source.path} have different tokenizers: {difference}. Name checkpoints with one "
                "vocabulary, or choose the mean's tokenizer with --tokenizer-type and --tokenizer-model."
            )
        if own_template(tokenizer) and not own_template(first[1]):
            owner, source, first, tokenizer = source, owner, chosen, first[1]
        stops = carried.stop_ids(first[1].files()) + carried.stop_ids(tokenizer.files())  # The mean has learned both.
        first = first[0], first[1].carrying(carried.with_stops(first[1].files(), stops))
        notes.append(f"the tokenizer is that of {owner.path}; that of {source.path} has other settings or files")
    return first, notes


def _settings(model: ModelConfig) -> dict[str, Any]:
    """By field name. Formats spell one model in several ways, so defaults are resolved and idle settings left unset."""
    settings = dataclasses.asdict(model) | {
        "group_query_attention": None,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_size,
        "ffn_hidden_size": model.ffn_size,
        "apply_layernorm_1p": None,
        "no_bias_gelu_fusion": model.activation == "gelu",
        "add_qkv_bias": model.add_qkv_bias or not model.disable_bias_linear,
        "rotary_seq_len_interpolation_factor": model.rotary_seq_len_interpolation_factor or 1.0,
        "no_rope_freq": pattern_of([not turns for turns in model.rotary_layers], nth=True),
        "window_size": model.window,
        "window_attn_skip_freq": pattern_of([window == model.window for window in model.windows], nth=False),
        "fp32_residual_connection": None,
        **(_expert_settings(model) if model.num_experts else dict.fromkeys(EXPERTS)),
    }
    if model.position_embedding_type != "learned_absolute":
        settings["max_position_embeddings"] = None
    if not model.rotary_size:
        settings |= dict.fromkeys((*_ROTARY, "use_rope_scaling", "no_rope_freq"))
    settings |= dict.fromkeys(REPLACED_BY_YARN if model.position_embedding_type == "yarn" else YARN)
    if not settings["use_rope_scaling"]:
        settings |= dict.fromkeys(ROPE_SCALING)
    return settings


def _expert_settings(model: ModelConfig) -> dict[str, Any]:
    return {
        "moe_layer_freq": expert_pattern(model.expert_layers),
        "moe_ffn_hidden_size": model.expert_ffn_size,
        "moe_router_pre_softmax": model.moe_router_pre_softmax and model.moe_router_score_function == "softmax",
        "moe_router_topk_scaling_factor": model.moe_router_topk_scaling_factor or 1.0,
        "moe_shared_expert_gate": model.moe_shared_expert_gate and bool(model.moe_shared_expert_intermediate_size),
        **({} if model.limits_expert_groups else dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk"))),
        **({"ffn_hidden_size": None} if all(model.expert_layers) else {}),
    }


def _blocks(checkpoint: Checkpoint) -> list[list[str]] | None:
    return checkpoint.extension.blocks if checkpoint.extension else None


def _extension(checkpoint: Checkpoint) -> str:
    return f"the extension {checkpoint.extension.name}" if checkpoint.extension else "no extension"


def _first_other_tensor(first: Checkpoint, other: Checkpoint) -> str:
    ours, theirs = first.shapes(), other.shapes()
    return next((f", first in {name}" for name in (*ours, *theirs) if ours.get(name) != theirs.get(name)), "")


def _identity(tokenizer: Tokenizer) -> tuple[object, ...]:
    """NullTokenizer has no files, and TikTokenizer takes its sizes from flags."""
    return tokenizer.files(), tokenizer.vocab_size, tokenizer.eos, tokenizer.decode([tokenizer.vocab_size - 1])


def _other_token(first: Tokenizer, other: Tokenizer) -> str | None:
    if first.vocab_size != other.vocab_size:
        return f"one has {first.vocab_size:,} tokens, and the other {other.vocab_size:,}"
    for token in range(first.vocab_size):
        ours, theirs = first.decode([token]), other.decode([token])
        if ours.strip() != theirs.strip():  # Libraries differ on the space before a lone token.
            return f"id {token} is {ours!r} in one, and {theirs!r} in the other"
    return None
