"""Put one set of parsed flags over another: the command line over `--config`, and both over `--model`."""

import os
from typing import Any, NamedTuple

from megafp8 import hub
from megafp8.config.data import TokenizerConfig
from megafp8.config.flags import IDLE, flag_fields, is_empty, spelling
from megafp8.config.model import ModelConfig
from megafp8.config.presets import PRESETS, preset_flags
from megafp8.errors import UserError

Values = dict[str, Any]  # By field name. Beside the flags it may hold `IDLE` and `UNSET`.
UNSET = "unset"  # The fields that are to get no value from below.

LENGTHS = "train_iters", "train_samples", "train_tokens", "train_epochs"
# Ways to say one thing, of which a run takes one. A way is the field that chooses it, and then those that go with it.
_RIVALS = (
    LENGTHS,
    ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"),
    ("lr_decay_iters", "lr_decay_samples"),
    ("lr_wsd_decay_iters", "lr_wsd_decay_samples"),
    ("rampup_batch_size", "step_batch_size_schedule"),
    ("bf16", "fp16"),
    ("swiglu", "squared_relu"),
    ("num_virtual_stages_per_pipeline_rank", "num_layers_per_virtual_pipeline_stage"),
    ("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler"),
    (
        "mock_data",
        "data_path split",
        "data_args_path split",
        "train_data_path valid_data_path test_data_path",
        "per_split_data_args_path",
    ),
)


class NamedModel(NamedTuple):
    """A `--model` whose files have yet to be read, and the fields that it may not set."""

    name: str
    unset: tuple[str, ...]


def layered(lower: Values, upper: Values) -> Values:
    """`upper`, and what it leaves standing of `lower`."""
    dropped = {*upper.get(UNSET, ()), *_displaced(upper)}
    idle = dict(lower.get(IDLE, ())) | dict(upper.get(IDLE, ()))
    if "model" in upper and "model" not in lower:  # Otherwise those flags are changes to whichever model it is.
        spelt_out = [field.name for field in flag_fields(ModelConfig) if field.name in lower.keys() - upper.keys()]
        dropped.update(spelt_out)
        idle |= {spelling(name): "--model replaces the file's architecture" for name in spelt_out}
    values = {name: value for name, value in lower.items() if name not in dropped} | upper
    if unset := [*lower.get(UNSET, ()), *upper.get(UNSET, ())]:
        values[UNSET] = unset
    return values | {IDLE: tuple(idle.items())}


def require_model(name: str) -> None:
    """As far as that can be told without reading it."""
    if not (preset_flags(name) or os.path.exists(name) or hub.is_hub_name(name)):
        raise UserError(f"--model {name} is none of the presets ({', '.join(PRESETS)}), and no folder or Hub name.")


def over_model(described: Values, values: Values) -> Values:
    """A run's `values` over those of its `--model`. The size of the vocabulary is the tokenizer's, if there is one."""
    described = dict(described)
    names_tokenizer = any(field.name in values for field in flag_fields(TokenizerConfig) if field.name != "vocab_size")
    if values.get("mock_data") and not names_tokenizer:
        described["tokenizer_type"] = "NullTokenizer"
    if (described | values).get("tokenizer_type") != "NullTokenizer":
        del described["vocab_size"]
    return layered(described, values)


def _displaced(upper: Values) -> set[str]:
    displaced: set[str] = set()
    for group in _RIVALS:
        ways = [way.split() for way in group]
        if kept := {name for way in ways if not is_empty(upper.get(way[0], [])) for name in way}:
            displaced |= {name for way in ways for name in way} - kept
    return displaced
