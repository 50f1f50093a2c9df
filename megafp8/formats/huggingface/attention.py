"""Read what `config.json` says of RoPE and of windows, layer by layer."""

import dataclasses
import math

from megafp8.config import ModelConfig
from megafp8.config.attention_checks import require_sound_yarn
from megafp8.config.layer_patterns import pattern_of
from megafp8.formats.settings import MAX_STORED_SIZE, Settings

FULL, SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
_THETAS = {"smollm3": 2e6, "mixtral": 1e6}  # The defaults that are not 10,000.


def with_windows(model: ModelConfig, settings: Settings, family: str) -> ModelConfig:
    """Call it after `with_rope`: SmolLM3 gives its window to the layers without RoPE."""
    if family in ("llama", "glm4_moe"):
        return model
    is_qwen = family.startswith("qwen")
    settings.pass_over("sliding_window", *(["max_window_layers"] if is_qwen or family == "smollm3" else []))
    is_on = family in ("mistral", "ministral", "mixtral") or settings.switch("use_sliding_window")
    if "sliding_window" not in settings.values or (is_qwen and not is_on):
        return model
    sliding = _sliding_layers(model, settings, family, is_on)
    if not any(sliding):
        return model
    if not is_on:
        raise settings.unsupported(
            "layer_types", "Without use_sliding_window, only some of transformers' kernels obey it."
        )
    return dataclasses.replace(
        model,
        window_size=f"{settings.count('sliding_window') - 1},0",  # Theirs counts the token itself.
        window_attn_skip_freq=pattern_of(sliding, nth=False),
    )


def _sliding_layers(model: ModelConfig, settings: Settings, family: str, is_on: bool) -> list[bool]:
    layers = model.num_layers
    if family in ("mixtral", "qwen3_moe"):
        return [True] * layers
    if (kinds := settings.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (FULL, SLIDING) for kind in kinds):
            raise settings.unsupported("layer_types", f"It needs {FULL!r} or {SLIDING!r} for each of {layers} layers.")
        return [kind == SLIDING for kind in kinds]
    if family == "smollm3":
        return [is_on and not turns for turns in model.rotary_layers]
    if family == "qwen2_moe":
        raise settings.unsupported(
            "use_sliding_window", "Without layer_types, releases of transformers disagree on it."
        )
    full = 0
    if family.startswith("qwen"):  # Despite its name, the key counts the layers that come first and have no window.
        full = settings.count_from_zero("max_window_layers", default=28)
    return [layer >= full for layer in range(layers)]


def with_rope(model: ModelConfig, settings: Settings, family: str, notes: list[str]) -> ModelConfig:
    """Transformers 4 has `rope_theta` beside `rope_scaling`; version 5 has both in `rope_parameters`.

    A key that stands both in the section and beside it is taken from where transformers 5 takes it.
    """
    section = "rope_scaling" if settings.section("rope_scaling") else "rope_parameters"
    rope = settings.inner(section)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise settings.unsupported(section, "All its layers have the same RoPE.")
    if settings.values.get("rope_parameters") == settings.section(section):
        settings.pass_over("rope_parameters")
    theta = _holder("rope_theta", rope, settings).number("rope_theta", default=_THETAS.get(family, 1e4))
    model = dataclasses.replace(model, rotary_base=theta, rotary_percent=_rotary_share(rope, settings, family))
    if family == "smollm3":
        model = dataclasses.replace(model, no_rope_freq=_no_rope_freq(settings, model.num_layers))
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", "default", "linear", "llama3", "yarn")
    if kind == "linear":
        model = dataclasses.replace(model, rotary_seq_len_interpolation_factor=rope.number("factor"))
    elif kind != "default":
        original = _holder(_ORIGINAL, settings, rope).count(_ORIGINAL, model.max_position_embeddings)
        if kind == "llama3":
            model = _with_llama_3(model, rope, original)
        else:
            rounds = rope.switch("truncate", default="truncate" not in settings.section(section))  # A null is false.
            model = _with_yarn(model, rope, original, rounds)
    notes += rope.notes_on_unread({"type": kind, "factor": 1})
    return model


def _rotary_share(rope: Settings, settings: Settings, family: str) -> float:
    """Only GLM's attention can turn a part of a head."""
    key = "partial_rotary_factor"
    holder = _holder(key, rope, settings)
    if family != "glm4_moe":
        return float(holder.choice(key, 1))
    settings.pass_over(key)  # The family's default stands there, whatever the section says.
    if holder.number(key, default=1) > 1:
        raise holder.unsupported(key, "It may be at most 1.")
    return holder.number(key, default=1)


def _no_rope_freq(settings: Settings, layers: int) -> str | None:
    settings.pass_over("no_rope_layer_interval")
    if "no_rope_layers" not in settings.values:
        return str(settings.count("no_rope_layer_interval", default=4))
    has_rope = settings.marks("no_rope_layers", layers)  # Despite its name.
    return pattern_of([not each for each in has_rope], nth=True)


def _with_llama_3(model: ModelConfig, rope: Settings, original: int) -> ModelConfig:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.unsupported("high_freq_factor", "It must be at least low_freq_factor.")
    return dataclasses.replace(
        model,
        use_rope_scaling=True,
        rope_scaling_factor=rope.number("factor"),
        rope_scaling_original_context=original,
        rope_scaling_low_freq_factor=low,
        rope_scaling_high_freq_factor=high,
    )


def _with_yarn(model: ModelConfig, rope: Settings, original: int, rounds: bool) -> ModelConfig:
    def unless_zero(key: str, default: float) -> float:
        return rope.number(key) if rope.get(key) else default

    factor = rope.number("factor", default=model.max_position_embeddings / original)
    mscale, mscale_all_dim = unless_zero("mscale", 0), unless_zero("mscale_all_dim", 0)
    if "attention_factor" in rope.values:
        mscale, mscale_all_dim = _mscales(rope, factor)
    elif not (mscale and mscale_all_dim):  # transformers takes them only as a pair.
        mscale, mscale_all_dim = 1.0, 0.0
    model = dataclasses.replace(
        model,
        position_embedding_type="yarn",
        # Qwen's users are told to add YaRN to the file, and to leave its length as it was.
        max_position_embeddings=max(model.max_position_embeddings, round(min(factor * original, MAX_STORED_SIZE))),
        rotary_scaling_factor=factor,
        yarn_original_max_position_embeddings=original,
        yarn_beta_fast=unless_zero("beta_fast", 32.0),
        yarn_beta_slow=unless_zero("beta_slow", 1.0),
        yarn_correction_range_round_to_int=rounds,
        mscale=mscale,
        mscale_all_dim=mscale_all_dim,
    )
    require_sound_yarn(rope.source, model)
    return model


def _mscales(rope: Settings, factor: float) -> tuple[float, float]:
    """Those that give the file's `attention_factor` as the model's `yarn_magnitude`."""
    magnitude, growth = rope.number("attention_factor"), 0.1 * math.log(factor)
    if magnitude == 1:
        return 0.0, 0.0
    if not growth:
        raise rope.unsupported("attention_factor", "It needs a factor above 1.")
    return ((magnitude - 1) / growth, 0.0) if magnitude > 1 else (0.0, (1 / magnitude - 1) / growth)


def _holder(key: str, first: Settings, second: Settings) -> Settings:
    """The one from which to read a key. A second value that differs stays unread, and so gets a note."""
    if key not in first.values:
        return second
    if second.values.get(key) == first.values[key]:
        second.pass_over(key)
    return first
