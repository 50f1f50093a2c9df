"""Reconcile the architecture in the flags with the one in a checkpoint."""

import dataclasses

from megafp8.checkpoint.extensions import require_extension
from megafp8.checkpoint.interface import Checkpoint, Dropouts
from megafp8.config import Config, ModelConfig
from megafp8.config.flags import spelling
from megafp8.config.layer_patterns import expert_pattern
from megafp8.config.model import EXPERTS, ROPE_SCALING, ROTARY_TYPES, ROUTING, YARN
from megafp8.errors import UserError

# These change what the model computes but not which tensors it has, so a run may mean to change them.
ADJUSTABLE = (
    "norm_epsilon",
    "apply_layernorm_1p",
    "no_bias_gelu_fusion",
    "rotary_base",
    "rotary_percent",
    "rotary_interleaved",
    "rotary_seq_len_interpolation_factor",
    "use_rope_scaling",
    *ROPE_SCALING,
    *YARN,
    "no_rope_freq",
    "window_size",
    "window_attn_skip_freq",
    "fp32_residual_connection",
    *ROUTING,
)


def reconciled(config: Config, checkpoint: Checkpoint) -> Config:
    """Shapes must agree, or `--use-checkpoint-args` must be given. An adjustable setting follows its flag if given."""
    require_extension(checkpoint, config.user_code)
    stored, flags, given = checkpoint.model, config.model, config.given
    _require_same_kind(config, checkpoint)
    if not stored.num_experts:
        flags, given = flags.without_idle_experts(), given.difference(EXPERTS)
    complete = flags.num_layers and flags.hidden_size and flags.num_attention_heads
    if not config.checkpoint.use_checkpoint_args and not complete:
        raise UserError("Give --num-layers, --hidden-size and --num-attention-heads, or --use-checkpoint-args.")
    if "max_position_embeddings" not in given:
        flags = dataclasses.replace(flags, max_position_embeddings=stored.max_position_embeddings)
    notes = list(checkpoint.notes)
    if {flags.position_embedding_type, stored.position_embedding_type} == set(ROTARY_TYPES):
        notes += _notes_on_yarn(flags, stored, given)
        flags, stored = (dataclasses.replace(each, position_embedding_type="yarn") for each in (flags, stored))
    if config.checkpoint.use_checkpoint_args:
        for field in dataclasses.fields(flags):
            ours, theirs = getattr(flags, field.name), getattr(stored, field.name)
            if field.name in given - {*ADJUSTABLE, *_free(stored)} and ours != theirs:
                notes.append(f"{spelling(field.name)} {ours} gives way to the checkpoint's {theirs}")
    elif clashes := [
        f"{what} is {ours} in the flags but {theirs} in the checkpoint"
        for (what, ours), theirs in zip(_shape(flags).items(), _shape(stored).values(), strict=False)
        if ours != theirs
    ]:
        problems = "\n  - ".join([f"{checkpoint.path} holds another model than the flags describe:", *clashes])
        raise UserError(f"{problems}\nMake the flags agree, or give --use-checkpoint-args.")
    if flags.rotary_interleaved and not stored.rotary_interleaved and stored.rotary_size:
        raise UserError(f"{checkpoint.path} pairs RoPE's channels by halves. Drop --rotary-interleaved.")
    chosen = {name: getattr(flags, name) for name in (*ADJUSTABLE, *_free(stored)) if name in given}
    for name in ADJUSTABLE:
        ours, theirs = getattr(flags, name), getattr(stored, name)
        if ours != theirs and name in given:
            notes.append(f"{spelling(name)} {ours} replaces the checkpoint's {theirs}")
        elif ours != theirs and not config.checkpoint.use_checkpoint_args:
            notes.append(f"{spelling(name)} is {theirs}, as in the checkpoint")
    config = dataclasses.replace(config, model=dataclasses.replace(stored, **chosen), notes=(*config.notes, *notes))
    return _with_dropouts(config, checkpoint.dropouts) if checkpoint.dropouts else config


def _require_same_kind(config: Config, checkpoint: Checkpoint) -> None:
    """Both have experts, or neither. Whoever asks for experts must not be left training a dense model."""
    asked, stored = config.model.num_experts, checkpoint.model.num_experts
    if asked and not stored:
        raise UserError(
            f"{checkpoint.path} holds a dense model, and the flags ask for --num-experts {asked}. A dense model is "
            "not turned into experts. Drop that flag, or start without this checkpoint."
        )
    if stored and not asked and not config.checkpoint.use_checkpoint_args:
        raise UserError(
            f"{checkpoint.path} holds a mixture of {stored} experts, and the flags describe a dense model. "
            "Give --use-checkpoint-args, or the flags that `megafp8 inspect` shows for it."
        )


def _notes_on_yarn(flags: ModelConfig, stored: ModelConfig, given: frozenset[str]) -> list[str]:
    """One of the two has YaRN and the other plain RoPE. YaRN holds, as Llama's scaling does if either has it."""
    if stored.position_embedding_type == "yarn":
        return ["--position-embedding-type is yarn, as in the checkpoint; --rotary-scaling-factor 1 gives plain RoPE"]
    notes = ["--position-embedding-type yarn replaces the checkpoint's rope"]
    if stored.use_rope_scaling or (stored.rotary_seq_len_interpolation_factor or 1) != 1:
        notes.append("warning: YaRN takes the place of the checkpoint's own RoPE scaling, and does not add to it")
    original, positions = flags.yarn_original_max_position_embeddings, stored.max_position_embeddings
    if "yarn_original_max_position_embeddings" not in given and original != positions:
        notes.append(
            f"warning: --yarn-original-max-position-embeddings is {original} by default, but the checkpoint has "
            f"{positions} positions; give the length that it was trained with"
        )
    return notes


def _with_dropouts(config: Config, stored: Dropouts) -> Config:
    """Without `--use-checkpoint-args` the flags hold, but a default that is not the checkpoint's gets a note."""
    takes = config.checkpoint.use_checkpoint_args
    taken = {}
    notes = list(config.notes)
    for name in ("hidden_dropout", "attention_dropout"):
        ours, theirs = getattr(config.random, name), getattr(stored, name)
        if ours == theirs:
            continue
        if name not in config.given and takes:
            taken[name] = theirs
            notes.append(f"{spelling(name)} is {theirs}, as in the checkpoint")
        elif name not in config.given:
            notes.append(f"{spelling(name)} is {ours} by default, but {theirs} in the checkpoint")
        elif takes:
            notes.append(f"{spelling(name)} {ours} replaces the checkpoint's {theirs}")
    return config.replace(**taken, notes=tuple(notes))


def _free(model: ModelConfig) -> tuple[str, ...]:
    return () if model.position_embedding_type == "learned_absolute" else ("max_position_embeddings",)


def _shape(model: ModelConfig) -> dict[str, object]:
    """A dense model's ends early."""
    return {
        "--num-layers": model.num_layers,
        "--hidden-size": model.hidden_size,
        "--num-attention-heads": model.num_attention_heads,
        "--num-query-groups": model.kv_heads,
        "--kv-channels": model.head_size,
        "--ffn-hidden-size": "unused" if all(model.expert_layers) else model.ffn_size,
        "--normalization": model.normalization,
        "--qk-layernorm": model.qk_layernorm,
        "--swiglu": model.swiglu,
        "--squared-relu": model.squared_relu,
        "--disable-bias-linear": model.disable_bias_linear,
        "the QKV bias (--add-qkv-bias)": model.add_qkv_bias or not model.disable_bias_linear,
        "--untie-embeddings-and-output-weights": not model.tied,
        "--position-embedding-type": model.position_embedding_type,
        "--max-position-embeddings": "unused" if _free(model) else model.max_position_embeddings,
        "--num-experts": model.num_experts or 0,
        **(_expert_shape(model) if model.num_experts else {}),
    }


def _expert_shape(model: ModelConfig) -> dict[str, object]:
    """What decides which tensors the layers of experts have."""
    shared = model.moe_shared_expert_intermediate_size or 0
    return {
        "--moe-layer-freq": expert_pattern(model.expert_layers),
        "--moe-ffn-hidden-size": model.expert_ffn_size,
        "--moe-router-enable-expert-bias": model.moe_router_enable_expert_bias,
        "--moe-shared-expert-intermediate-size": shared,
        "--moe-shared-expert-gate": bool(shared) and model.moe_shared_expert_gate,
    }
