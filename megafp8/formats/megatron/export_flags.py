"""The flags under which Megatron computes the same model, and goes on with the same run."""

import dataclasses
import shlex
from typing import Any

from megafp8.checkpoint.interface import Checkpoint
from megafp8.config import Config, ModelConfig, PrecisionConfig
from megafp8.config.config import sections
from megafp8.config.data import DEFAULT_SPLIT
from megafp8.config.flags import build, changed_flags, flag_fields, spelling
from megafp8.config.layer_patterns import expert_pattern, pattern_of
from megafp8.config.model import REPLACED_BY_YARN, YARN
from megafp8.errors import UserError
from megafp8.formats.megatron.reader import MegatronCheckpoint
from megafp8.formats.megatron.typed_args import flag_values
from megafp8.formats.settings import Settings
from megafp8.optim import Schedule

Flags = dict[str, Any]  # By field name.

# Megatron holds these at their defaults.
_FIXED = ("rope_scaling_original_context", "rope_scaling_low_freq_factor", "rope_scaling_high_freq_factor")
_WHOLE_NUMBERS = ("rotary_base", "rotary_seq_len_interpolation_factor")
_RUN_SECTIONS = ("random", "precision", "optimizer", "muon", "balancing", "batch", "data", "fim")
_ALSO_USED = ("eval_iters", "eval_interval", "use_distributed_optimizer")
# Of those sections. The schedule gives the run's length, and the rest choose how it is stored or started.
_LEFT_OUT = """train_iters train_samples data_cache_path init_method_std embedding_init_method_std
    init_method_xavier_uniform fp8_activations fp8_param_gather fp8_weight_cache fp8_weight_cache_layers
    fp8_stats_interval fp8_audit_interval use_precision_aware_optimizer main_grads_dtype exp_avg_dtype
    exp_avg_sq_dtype moe_planned_imbalance"""
# Megatron lacks these, or trains otherwise under them.
NOT_CARRIED = ("freeze", "sft", "rampup_batch_size", "z_loss_coeff", "use_z_loss", "bf16_layers")


def model_flags(model: ModelConfig) -> Flags:
    """Megatron would pad the vocabulary with rows of zeros, which take a share of the softmax."""
    defaults, has_yarn = ModelConfig(), model.position_embedding_type == "yarn"
    if has_yarn and model.rotary_interleaved:
        raise UserError("The model has --rotary-interleaved, which Megatron's YaRN refuses. Export it with --to hf.")
    idle = REPLACED_BY_YARN if has_yarn else YARN
    model = dataclasses.replace(model, **{name: getattr(defaults, name) for name in idle})
    for name in _FIXED if model.use_rope_scaling else ():
        if getattr(model, name) != getattr(defaults, name):
            raise _inexpressible(model, name, f"Megatron has only {getattr(defaults, name):g}")
    flags = {name: value for name, value in changed_flags(model).items() if name not in _FIXED}
    for name in flags.keys() & _WHOLE_NUMBERS:
        if flags[name] != int(flags[name]):
            raise _inexpressible(model, name, "Megatron takes only whole numbers for it")
        flags[name] = int(flags[name])
    if has_yarn:  # Megatron has no defaults for some of these.
        flags |= {name: getattr(model, name) for name in YARN}
        flags["no_yarn_correction_range_round_to_int"] = not model.yarn_correction_range_round_to_int
    if model.num_experts:  # Megatron's router would otherwise compute in the activations' type.
        flags |= {"moe_layer_freq": expert_pattern(model.expert_layers), "moe_router_dtype": "fp32"}
        if not model.disable_bias_linear:  # It cannot cut an expert that has biases.
            flags["expert_tensor_parallel_size"] = 1
    return flags | {
        "no_rope_freq": pattern_of([bool(model.rotary_size) and not each for each in model.rotary_layers], nth=True),
        "window_attn_skip_freq": pattern_of([window == model.window for window in model.windows], nth=False),
        "ffn_hidden_size": model.ffn_size,
        "window_size": None if model.window is None else f"{model.window},0",
        "no_bias_gelu_fusion": not model.swiglu and model.activation != "gelu_tanh",
        "padded_vocab_size": model.vocabulary,
        "make_vocab_size_divisible_by": 1,
    }


def recorded_flags(checkpoint: Checkpoint) -> Flags:
    """Those of the run that saved it, as far as it says."""
    if not isinstance(checkpoint, MegatronCheckpoint):
        return dict(checkpoint.flags or {})
    args = checkpoint.args.values
    flags = {name: args[name] for name in Config.from_values({}).flags() if _is_plain(args.get(name))}
    if isinstance(args.get("fp8"), str):
        flags = {"fp8_recipe": "delayed", "no_fp8_wgrad": args.get("fp8_wgrad") is False} | flags
        flags["fp8_format"] = args["fp8"]
    if checkpoint.uses_muon:
        flags["optimizer"] = "muon"
        if args["optimizer"] == "dist_muon" or args.get("use_layer_wise_distributed_optimizer"):
            flags["use_distributed_optimizer"] = True
        flags.setdefault("muon_no_split_qkv", args.get("muon_split_qkv") is False)
        flags.setdefault("muon_nesterov", bool(args.get("muon_use_nesterov")))
    if args.get("data_sharding") is False:
        flags["no_data_sharding"] = True
    if isinstance(steps := flags.get("phase_transition_iterations"), list):  # Megatron saves it parsed.
        flags["phase_transition_iterations"] = ",".join(map(str, steps))
    if checkpoint.model.num_experts:
        flags["expert_model_parallel_size"] = checkpoint.args.count("expert_model_parallel_size", default=1)
    used = [field for section in sections().values() for field in flag_fields(section) if field.name in _ALSO_USED]
    return flags | flag_values(Settings(checkpoint.args.source, flags), [*_run_fields(), *used])


def _run_fields() -> list[dataclasses.Field[Any]]:
    return [field for section in _RUN_SECTIONS for field in flag_fields(sections()[section])]


def run_flags(recorded: Flags) -> Flags:
    """Those that decide what the run computes next, where they are not at their defaults."""
    defaults = Config.from_values({}).flags()
    names = [field.name for field in _run_fields()]
    names = [name for name in (*names, "iterations_to_skip") if name not in (*_LEFT_OUT.split(), *NOT_CARRIED)]
    if recipe := build(PrecisionConfig, recorded).recipe:
        recorded = recorded | {"fp8_recipe": recipe}  # The two have other defaults.
    else:
        names = [name for name in names if "fp8" not in name]
    if recorded.get("optimizer") != "muon":
        names = [name for name in names if not name.startswith("muon_")]
    if not recorded.get("num_experts"):
        names = [name for name in names if not name.startswith("moe_")]
    flags = {name: recorded[name] for name in names if recorded.get(name, defaults[name]) not in (defaults[name], [])}
    if steps := flags.get("step_batch_size_schedule"):  # Megatron takes it as one word, and in place of the batch size.
        flags["step_batch_size_schedule"] = " ".join(_words(steps))
        flags.pop("global_batch_size", None)
    if "moe_expert_capacity_factor" in flags:  # Its default dispatcher is not made for dropping tokens.
        flags["moe_token_dispatcher_type"] = "alltoall"
    if flags.get("data_args_path"):  # Megatron has this default only for --data-path.
        flags.setdefault("split", DEFAULT_SPLIT)
    return flags | {name: recorded[name] for name in ("eval_iters", "eval_interval") if name in recorded}


def schedule_flags(schedule: Schedule) -> Flags:
    """All lengths in samples, in which Megatron's scheduler counts. It cannot mix them with lengths in steps."""
    config = schedule.config
    in_samples = dataclasses.replace(
        config,
        lr_decay_iters=None,
        lr_warmup_iters=0,
        lr_wsd_decay_iters=None,
        lr_decay_samples=None if schedule.decay == schedule.total else schedule.decay,
        lr_warmup_samples=int(schedule.warmup) if config.lr_warmup_fraction is None else 0,
        lr_wsd_decay_samples=schedule.tail or None,
    )
    return changed_flags(in_samples) | {"train_samples": schedule.total}


def command_line(flags: Flags) -> str:
    words = []
    for name, value in flags.items():
        if value is True:
            words.append(spelling(name))
        elif value is not None and value is not False:
            words += [spelling(name), *_words(value)]
    return shlex.join(words)


def _words(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]


def _is_plain(value: object) -> bool:
    return all(isinstance(each, int | float | str) for each in (value if isinstance(value, list) else [value]))


def _inexpressible(model: ModelConfig, name: str, why: str) -> UserError:
    return UserError(f"The model has {spelling(name)} {getattr(model, name):g}, and {why}. Export it with --to hf.")
