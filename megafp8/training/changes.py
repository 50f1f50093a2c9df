"""Record a run's flags, and say what a resume changes and how much that matters."""

import enum
import functools
import json
from dataclasses import dataclass
from typing import Any

from megafp8.checkpoint.extensions import record_of
from megafp8.checkpoint.history import Line
from megafp8.checkpoint.interface import Checkpoint, ExtensionRecord, Progress
from megafp8.config import Config
from megafp8.config.config import sections
from megafp8.config.dormant import dormant_fields
from megafp8.config.flags import flag_fields, spelling


class Reach(enum.IntEnum):
    """How far a change goes. Each level includes those before it."""

    OPERATION = 0  # What is logged, and when a launch stops. With these changed, a command is still the same.
    EXECUTION = 1  # The same updates, apart from rounding, by other means.
    UPDATES = 2  # Steps from before it cannot be replayed as they were, so no rollback crosses it.
    OBJECTIVE = 3  # The loss and the gradient norm find a new level, so the spike guard starts anew.


_BY_SECTION = {
    "log": Reach.OPERATION,
    **dict.fromkeys(("compute", "parallel", "eval", "checkpoint", "control", "extension"), Reach.EXECUTION),
    **dict.fromkeys(("precision", "batch", "length", "rate", "optimizer", "muon"), Reach.UPDATES),
    **dict.fromkeys(("model", "random", "tokenizer", "data", "fim", "sft", "balancing"), Reach.OBJECTIVE),
}
_BY_FLAG = {
    Reach.OPERATION: """save exit_interval exit_duration_in_mins exit_signal exit_signal_handler stall_timeout_seconds
        distributed_timeout_minutes data_cache_path fp8_stats_interval fp8_audit_interval trigger_path use_mpi
        moe_per_layer_logging moe_planned_imbalance""",
    # Files may move. Whether they hold other data, or another tokenizer, is told from their contents.
    Reach.EXECUTION: """micro_batch_size fp8_weight_cache fp8_weight_cache_layers fp8_param_gather init_method_std
        embedding_init_method_std init_method_xavier_uniform tokenizer_model vocab_file merge_file padded_vocab_size
        data_path data_args_path train_data_path valid_data_path test_data_path per_split_data_args_path split""",
    Reach.UPDATES: "train_epochs phase_transition_iterations fp32_residual_connection moe_router_bias_update_rate",
    Reach.OBJECTIVE: "calculate_per_token_loss freeze z_loss_coeff use_z_loss",
}
# These differ from one launch of a run to the next by their nature, and the summary says where this one starts.
_START_FLAGS = ("load", "save", "pretrained_checkpoint", "finetune", "ckpt_step", "no_load_optim")
_VALUE_WIDTH = 200


@functools.cache
def reaches() -> dict[str, Reach]:
    """Of every flag, by field name."""
    found = {field.name: _BY_SECTION[name] for name, section in sections().items() for field in flag_fields(section)}
    return found | {name: reach for reach, names in _BY_FLAG.items() for name in names.split()}


def flag_values(config: Config) -> dict[str, Any]:
    """Every flag by field name, as it comes back from JSON."""
    return json.loads(json.dumps(config.flags()))


@functools.cache
def default_values() -> dict[str, Any]:
    return flag_values(Config.from_values({}))


def differing_flags(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Their field names. A flag that one side leaves out has its default there."""
    defaults = default_values()
    before, now = defaults | before, defaults | now
    return [name for name in before | now if before.get(name) != now.get(name)]


@dataclass(frozen=True)
class Change:
    text: str
    reach: Reach


def changes_since(checkpoint: Checkpoint, config: Config, flags: dict[str, Any]) -> list[Change]:
    """Of the resolved `flags` and of the extension, as far as the checkpoint recorded them."""
    changes = []
    if checkpoint.flags is not None:
        before, dormant = default_values() | checkpoint.flags, dormant_fields(config)
        for name in differing_flags(before, flags):
            if name not in _START_FLAGS and not name.startswith(dormant):
                text = f"{spelling(name)}: {_shown(before[name])} -> {_shown(flags.get(name))}"
                is_noisier = name == "global_batch_size" and flags[name] < before[name]
                changes.append(Change(text, Reach.OBJECTIVE if is_noisier else reaches().get(name, Reach.UPDATES)))
    if (rows := checkpoint.model.vocabulary) != config.model.vocabulary:
        changes.append(Change(f"the vocabulary's rows: {rows} -> {config.model.vocabulary}", Reach.OBJECTIVE))
    then, now = _doors(checkpoint.extension), _doors(record_of(config))
    if then != now:
        changes.append(Change(f"the extension's parts: {_shown(then)} -> {_shown(now)}", Reach.OBJECTIVE))
    return changes


def mark_boundary(changes: list[Change], progress: Progress, line: Line) -> None:
    """Bar rollbacks at the step that `progress` has reached, and restart the spike guard, as far as `changes` go."""
    reach = max((change.reach for change in changes), default=Reach.OPERATION)
    if reach >= Reach.UPDATES:
        line.boundary = progress.iteration
        if spikes := progress.extras.get("spikes"):  # The update that they would blame is now out of reach.
            spikes.update(streak=0, last_update=progress.iteration)
    if reach >= Reach.OBJECTIVE:
        progress.extras.pop("spikes", None)


def _doors(record: ExtensionRecord | None) -> list[str]:
    return [door for door in record.doors if door != "callbacks"] if record else []


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == []:
        return "unset"
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= _VALUE_WIDTH else f"{text[:_VALUE_WIDTH]}..."
