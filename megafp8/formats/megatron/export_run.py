"""What Megatron needs beside the tensors to go on with a run: counters, scheduler and optimizer groups."""

import copy
import dataclasses
import enum
from dataclasses import dataclass, field
from typing import Any

import torch

from megafp8.checkpoint import manifest
from megafp8.checkpoint.interface import Checkpoint, Progress
from megafp8.checkpoint.reading import parsing
from megafp8.checkpoint.records import record, schedule_record
from megafp8.config import BatchConfig, Config, OptimizerConfig, PrecisionConfig
from megafp8.config.batches import BatchSchedule
from megafp8.config.flags import build, flag_fields, spelling
from megafp8.config.muon import MuonConfig
from megafp8.errors import UserError
from megafp8.formats.megatron.export_flags import NOT_CARRIED, Flags, recorded_flags, run_flags, schedule_flags
from megafp8.optim import Schedule
from megafp8.optim.loss_scale import LossScale
from megafp8.optim.slots import weights_by_slot

_SHARDING = "fully_reshardable"  # The distributed optimizer's one form that loads at any layout.
_EP = "expert_model_parallel_size"
_ONLY_ADAMS = "betas", "eps", "step", "bias_correction", "decoupled_weight_decay"  # Of the fields of a group.


class Form(enum.Enum):
    """Each of Megatron's optimizers loads only its own form. The value is its name for the FP32 masters."""

    DISTRIBUTED = "param"
    MIXED = "fp32_param"
    FP32 = None  # Its weights are their own masters.

    @classmethod
    def of(cls, flags: Flags) -> "Form":
        if flags.get("use_distributed_optimizer"):
            return cls.DISTRIBUTED
        return cls.MIXED if flags.get("bf16") or flags.get("fp16") else cls.FP32


@dataclass
class ExportedRun:
    contents: str = "the weights"
    form: Form | None = None  # None without the optimizer's state.
    flags: Flags = field(default_factory=dict)  # For the command line.
    args: Flags = field(default_factory=dict)  # What the checkpoint records besides.
    common: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def exported_run(checkpoint: Checkpoint, given: Flags) -> ExportedRun:
    """As much of it as Megatron can go on with. The `given` flags replace those that the checkpoint records."""
    if not (progress := checkpoint.progress):
        return ExportedRun()
    _check_states(checkpoint, progress)
    recorded = recorded_flags(checkpoint)
    flags = {"use_distributed_optimizer": True} | recorded | given
    run = ExportedRun(
        f"the weights and the place in the data at step {progress.iteration}",
        flags=run_flags(flags),
        args={"consumed_train_samples": progress.consumed_samples, "consumed_valid_samples": progress.consumed_valid},
        common={"iteration": progress.iteration},
        notes=_differences(checkpoint, recorded),
    )
    schedule = Schedule.restored(saved) if (saved := progress.extras.get("schedule")) else None
    if schedule:
        run.flags |= schedule_flags(schedule)
        # Its scheduler's state lacks the length of WSD's tail, and steps would need a batch size to give it.
        tail = {"lr_wsd_decay_iters": None, "lr_wsd_decay_samples": schedule.tail or None}
        run.args |= dataclasses.asdict(schedule.config) | tail
        run.common["opt_param_scheduler"] = _scheduler_state(schedule, progress)
        run.notes += _other_end(checkpoint.flags or {}, run.flags, progress)
    why_not = "--no-load-optim" if given.get("no_load_optim") else _why_no_state(checkpoint)
    if why_not or not schedule:
        run.flags["no_load_optim"] = run.args["no_save_optim"] = True
        run.notes.append(
            f"there is no optimizer state ({why_not or 'it has no schedule'}), "
            "so Megatron starts its optimizer and the rate's schedule afresh"
        )
        return run
    whose = "Muon's and Adam's" if checkpoint.uses_muon else "Adam's"
    run.contents = f"step {progress.iteration}, with {whose} state, the schedule and the place in the data"
    if checkpoint.uses_muon:
        run.notes += _notes_on_muon(recorded, given)
        flags["use_distributed_optimizer"] = False
    run.form = Form.of(flags)
    run.flags["use_distributed_optimizer"] = run.form is Form.DISTRIBUTED
    run.common["optimizer"] = _optimizer_state(run.form, schedule, progress, flags)
    if checkpoint.model.num_experts:
        _fit_to_expert_ranks(run, checkpoint, flags.get(_EP, 1))
    sharding = {"distrib_optim_sharding_type": _SHARDING} if run.form is Form.DISTRIBUTED else {}
    run.common["content_metadata"] = sharding | {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    if unknown := [spelling(name) for name in ("adam_beta1", "adam_beta2", "adam_eps") if name not in flags]:
        run.notes.append(
            f"the export has the defaults of {', '.join(unknown)}, and Megatron takes them from it whatever its flags "
            "say; if the run had others, give them to this command"
        )
    return run


def _check_states(checkpoint: Checkpoint, progress: Progress) -> None:
    """Those that an export takes. Another program's are made by its reader."""
    if checkpoint.history:
        with parsing(path := checkpoint.path / manifest.NAME):
            if schedule := progress.extras.get("schedule"):
                schedule_record(schedule, path)
            record(LossScale, progress.extras.get("loss_scale") or {}, path)


def _why_no_state(checkpoint: Checkpoint) -> str | None:
    if not checkpoint.has_state:
        return checkpoint.why_no_state
    if checkpoint.extension and checkpoint.extension.rules:
        return "the extension has optimizers of its own"
    stored = {name for names in checkpoint.state_names().values() for name in names}
    slots = weights_by_slot(checkpoint.shapes(), checkpoint.uses_muon)
    if any(f"{slot}/{name}" not in stored for slot, names in slots.items() for name in names):
        return "frozen tensors have none, and Megatron trains them all"
    return None


def _fit_to_expert_ranks(run: ExportedRun, checkpoint: Checkpoint, ranks: int) -> None:
    """At any EP above 1, each of Megatron's optimizers is followed in a chain by one for the routed experts."""
    model, state = checkpoint.model, run.common["optimizer"]
    if (model.num_experts or 0) % ranks:
        raise UserError(f"{spelling(_EP)} {ranks} does not divide the model's {model.num_experts} experts. Change it.")
    if ranks == 1:
        run.notes.append(f"Megatron loads the optimizer's state only at {spelling(_EP)} 1; for more, give that here")
        return
    # The experts' matrices are in the first optimizer's first group, and their biases in the last one's last.
    biases = [] if model.disable_bias_linear else [-1]
    links = [(state[0], [0]), (state[1], biases)] if checkpoint.uses_muon else [(state, [0, *biases])]
    chain = []
    for link, groups in links:
        chain += [link, _for_experts(link, groups)] if groups else [link]
    run.common["optimizer"] = dict(enumerate(chain))
    run.flags[_EP] = ranks
    run.notes.append(f"Megatron loads the optimizer's state at any {spelling(_EP)} above 1; for 1, give that here")


def _for_experts(state: dict[str, Any], groups: list[int]) -> dict[str, Any]:
    """The same optimizer's, with only these of its groups."""
    state = copy.deepcopy(state)
    inner = state.get("optimizer", state)
    inner["param_groups"] = [inner["param_groups"][at] | {"is_expert_parallel": True} for at in groups]
    return state


def _notes_on_muon(recorded: Flags, given: Flags) -> list[str]:
    """Its state is written only in the form of Megatron's plain optimizers."""
    if given.get("use_distributed_optimizer"):
        raise UserError("Muon's state cannot be written for --use-distributed-optimizer. Drop that flag.")
    if recorded.get("use_distributed_optimizer") and "use_distributed_optimizer" not in given:
        return ["the run had --use-distributed-optimizer, but Muon's state is written for a run without it"]
    return []


def _differences(checkpoint: Checkpoint, recorded: Flags) -> list[str]:
    """Between the run, and what Megatron will go on with."""
    notes = []
    if not recorded.get("seq_length"):
        notes.append(
            "the checkpoint does not record all of its run's flags; add those of its batch, data, seed, dropout and "
            "precision"
        )
    lost = [spelling(name) for name in NOT_CARRIED if recorded.get(name)]
    if checkpoint.extension:
        lost.append(f"the extension {checkpoint.extension.name}")
    if lost:
        notes.append(f"the run had {' and '.join(lost)}, which Megatron will not repeat")
    if checkpoint.progress and checkpoint.progress.extras.get("data"):
        notes.append(
            "Megatron derives the data's order from the flags, so it goes on with the same samples unless this run's "
            "data, or its length in samples, changed on a resume"
        )
    if recorded.get("dataloader_type") == "cyclic":
        notes.append(
            "the cyclic loader goes on with the same samples only at the data-parallel size and the "
            "--micro-batch-size that the run began with"
        )
    if checkpoint.uses_muon and recorded.get("fp16"):
        notes.append("Megatron refuses --optimizer muon with --fp16; give it --bf16 in its place")
    if recorded.get("reset_attention_mask"):
        notes.append("Megatron's fused attention ignores --reset-attention-mask, and so attends across documents")
    return notes


def _other_end(recorded: Flags, printed: Flags, progress: Progress) -> list[str]:
    """Megatron counts a run's steps as if every one had taken the batch that its flags now give."""
    if not recorded.get("micro_batch_size"):
        return []
    own = _batches(recorded, progress.iteration, progress.consumed_samples).iterations
    theirs = _batches(printed).iterations
    if own == theirs:
        return []
    return [
        f"Megatron will end at step {theirs:,}, where this run would end at step {own:,}: it counts the steps from "
        "--train-samples and the present batch size. More samples there would change its order of the data"
    ]


def _batches(flags: Flags, iteration: int = 0, consumed: int = 0) -> BatchSchedule:
    names = [*(each.name for each in flag_fields(BatchConfig)), "train_tokens", "seq_length"]
    values = {name: flags[name] for name in names if name in flags}
    if isinstance(steps := values.get("step_batch_size_schedule"), str):
        values["step_batch_size_schedule"] = [steps]
    return BatchSchedule.of(Config.from_values(values), iteration, consumed)


def _scheduler_state(schedule: Schedule, progress: Progress) -> dict[str, Any]:
    config = schedule.config
    is_ramp = config.start_weight_decay is not None and config.end_weight_decay is not None
    return {
        "max_lr": config.lr,
        "min_lr": config.min_lr,
        "lr_decay_style": config.lr_decay_style,
        "lr_warmup_steps": schedule.warmup,
        "lr_decay_steps": schedule.decay,
        "num_steps": progress.trained_samples,
        "start_wd": config.start_weight_decay if is_ramp else config.weight_decay,
        "end_wd": config.end_weight_decay if is_ramp else config.weight_decay,
        "wd_incr_style": config.weight_decay_incr_style,
        "wd_incr_steps": schedule.total,
    }


def _optimizer_state(form: Form, schedule: Schedule, progress: Progress, flags: Flags) -> dict[Any, Any]:
    """Under Muon it is a chain of two. Muon's has one group, with only those of Adam's fields that all groups have."""
    optimizer = build(OptimizerConfig, flags)
    groups = _groups(schedule, progress, optimizer)
    if not optimizer.uses_muon:
        return _adam_state(form, groups, progress, flags)
    group = {key: value for key, value in groups[0].items() if key not in _ONLY_ADAMS}
    muon = {"param_groups": [group | {"momentum": build(MuonConfig, flags).muon_momentum}]}
    adam = _adam_state(form, [group | {"optimizer": "adam"} for group in groups], progress, flags)
    return {0: muon if form is Form.FP32 else {"optimizer": muon}, 1: adam}


def _adam_state(form: Form, groups: list[dict[str, Any]], progress: Progress, flags: Flags) -> dict[str, Any]:
    inner = {"state": {"common_step": torch.tensor(float(progress.adam_steps))}, "param_groups": groups}
    if form is Form.FP32:
        return inner
    state: dict[str, Any] = {"optimizer": inner}
    if form is Form.DISTRIBUTED:
        state = {"optimizer": {"param_groups": groups}, "param_state_sharding_type": _SHARDING}
    if saved := progress.extras.get("loss_scale"):
        scale = LossScale(**saved)
        state["grad_scaler"] = {
            "scale": torch.tensor([scale.value]),
            "growth_tracker": scale.clean_steps,
            "hysteresis_tracker": build(PrecisionConfig, flags).hysteresis - scale.overflows,
        }
    return state


def _groups(schedule: Schedule, progress: Progress, adam: OptimizerConfig) -> list[dict[str, Any]]:
    """In Megatron's order. They replace the groups that its flags made, with their betas too."""
    config, rates = schedule.config, schedule.at(progress.trained_samples)
    decayed = {
        "max_lr": config.lr,
        "min_lr": config.min_lr,
        "lr": rates.lr,
        "lr_mult": 1.0,
        "weight_decay": rates.weight_decay,
        "wd_mult": 1.0,
        "is_expert_parallel": False,
        "is_decoupled_lr": False,
        "default_config": True,
        "betas": (adam.adam_beta1, adam.adam_beta2),
        "eps": adam.adam_eps,
        "step": progress.adam_steps,
        "bias_correction": True,  # Transformer Engine's Adam reads this one, and torch's the next.
        "decoupled_weight_decay": True,
    }
    groups = [decayed]
    if config.decoupled_lr is not None:
        own = {"max_lr": config.decoupled_lr, "min_lr": schedule.embedding_floor}
        own |= {"lr": rates.embedding_lr, "default_config": False}
        groups.append(decayed | own)
    return [*groups, decayed | {"weight_decay": 0.0, "wd_mult": 0.0}]
