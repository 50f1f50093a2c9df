"""Check the flags together, before anything is allocated. One message lists every problem."""

from collections.abc import Iterator

from megafp8.config.attention_checks import attention_problems
from megafp8.config.batches import BatchSchedule
from megafp8.config.config import Config
from megafp8.config.data_checks import data_problems
from megafp8.config.expert_checks import expert_problems, with_routing_settled
from megafp8.config.flags import require_within_limits, spelling
from megafp8.config.idle import with_idle_note
from megafp8.config.layers import LENGTHS
from megafp8.config.layout_checks import layout_problems
from megafp8.config.limits import MAX_PASSES, MAX_POSITIONS, MAX_TOKENS
from megafp8.config.muon_checks import muon_problems
from megafp8.config.sft_checks import sft_problems
from megafp8.errors import UserError


def checked(config: Config) -> Config:
    """`config` with its defaults filled in and its idle flags noted. The world size must be known."""
    if not config.model.max_position_embeddings:
        config = config.replace(max_position_embeddings=config.data.seq_length)
    config = with_routing_settled(config)
    require_within_limits(config.model)  # It may be a checkpoint's.
    _refuse([*_missing(config), *sft_problems(config), *data_problems(config)])
    parts = _model, expert_problems, _precision, muon_problems, _schedule, _run, layout_problems
    _refuse([problem for part in parts for problem in part(config)])
    _refuse([*_step_size(config, BatchSchedule.of(config))])
    return with_idle_note(config)


def check_before_launch(config: Config) -> None:
    """As much as can be told with no checkpoint at hand. The world size must be known."""
    checkpoint = config.checkpoint
    if checkpoint.use_checkpoint_args and (checkpoint.load or checkpoint.pretrained_checkpoint or checkpoint.save):
        _refuse([*_missing(config, with_model=False), *sft_problems(config), *data_problems(config)])
        _refuse([*_schedule(config), *_run(config)])
    else:
        checked(config)


def _refuse(problems: list[str]) -> None:
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        raise UserError("\n  - ".join(["The flags have problems:", *problems]))


def _missing(config: Config, with_model: bool = True) -> Iterator[str]:
    model, batch, trains = config.model, config.batch, not config.eval.skip_train
    lengths = batch.train_iters, batch.train_samples, config.length.train_tokens, config.sft.train_epochs
    required = {
        "--num-layers": model.num_layers or not with_model,
        "--hidden-size": model.hidden_size or not with_model,
        "--num-attention-heads": model.num_attention_heads or not with_model,
        "--seq-length": config.data.seq_length,
        "--micro-batch-size": batch.micro_batch_size,
        "--train-iters or --train-samples": not trains or any(length is not None for length in lengths),
        "--lr": not trains or config.rate.lr is not None,
    }
    if missing := [name for name, value in required.items() if not value]:
        advice = ""
        if "--num-layers" in missing:
            advice = " The architecture may also come from --model, or from a checkpoint with --use-checkpoint-args."
        yield f"These flags are required: {', '.join(missing)}.{advice}"


def _model(config: Config) -> Iterator[str]:
    model = config.model
    if not model.kv_channels and model.hidden_size % model.num_attention_heads:
        yield (
            f"--hidden-size {model.hidden_size} is not a multiple of --num-attention-heads "
            f"{model.num_attention_heads}. Change one of them, or give --kv-channels."
        )
    if model.num_attention_heads % model.kv_heads:
        yield f"--num-query-groups {model.kv_heads} must divide --num-attention-heads {model.num_attention_heads}."
    if model.swiglu and model.squared_relu:
        yield "Give --swiglu or --squared-relu, not both."
    if not model.ffn_size:
        yield f"--hidden-size {model.hidden_size} is too small for --swiglu's default width. Give --ffn-hidden-size."
    if config.data.seq_length > model.max_position_embeddings:
        yield (
            f"--seq-length {config.data.seq_length} exceeds --max-position-embeddings "
            f"{model.max_position_embeddings}. Lower the first or raise the second."
        )
    if model.position_embedding_type == "learned_absolute" and model.max_position_embeddings > MAX_POSITIONS:
        yield (
            f"--max-position-embeddings {model.max_position_embeddings} is over the limit of {MAX_POSITIONS:,} "
            "learned positions. Give a smaller value."
        )
    if "--no-position-embedding" in dict(config.idle) and model.position_embedding_type == "learned_absolute":
        yield "--no-position-embedding needs --position-embedding-type rope or none. Give one, or drop the flag."
    yield from attention_problems(config)


def _precision(config: Config) -> Iterator[str]:
    precision, optimizer = config.precision, config.optimizer
    if precision.bf16 and precision.fp16:
        yield "Give --bf16 or --fp16, not both."
    dtype_fields = ("main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
    below_fp32 = [spelling(name) for name in dtype_fields if getattr(optimizer, name) != "fp32"]
    if below_fp32 and not optimizer.use_precision_aware_optimizer:
        yield f"{', '.join(below_fp32)} needs --use-precision-aware-optimizer. Add that flag."
    if config.bf16_gradients and not precision.bf16:
        remedy = "Give it in place of --fp16" if precision.fp16 else "Add it"
        yield f"BF16 gradients (--main-grads-dtype bf16) need --bf16. {remedy}, or drop them."
    outer = precision.num_layers_at_start_in_bf16 + precision.num_layers_at_end_in_bf16
    if precision.fp8_format and precision.first_last_layers_bf16 and outer > config.model.num_layers:
        yield (
            f"--first-last-layers-bf16 asks for {outer} layers of {config.model.num_layers}. "
            "Lower --num-layers-at-start-in-bf16 or --num-layers-at-end-in-bf16."
        )


def _schedule(config: Config) -> Iterator[str]:
    rate = config.rate
    in_steps = _lengths_given(config, "iters")
    in_samples = _lengths_given(config, "samples")
    lengths = [spelling(name) for name in LENGTHS if name in config.given]
    if in_steps and in_samples:
        yield f"{in_steps[0]} counts steps but {in_samples[0]} counts samples. Use one unit for all lengths."
    elif len(lengths) > 1:
        yield f"{' and '.join(lengths)} each give the run's length. Keep one of them."
    if rate.lr_warmup_fraction is not None and (rate.lr_warmup_iters or rate.lr_warmup_samples):
        yield "Give --lr-warmup-fraction or the warm-up's length, not both."
    if rate.lr is not None and max(rate.min_lr, rate.lr_warmup_init) > rate.lr:
        yield f"--min-lr and --lr-warmup-init may not exceed --lr {rate.lr:g}. Lower them."
    floor = rate.min_lr if rate.decoupled_min_lr is None else rate.decoupled_min_lr
    if rate.decoupled_lr is not None and floor > rate.decoupled_lr:
        yield f"The floor {floor:g} exceeds --decoupled-lr {rate.decoupled_lr:g}. Give a lower --decoupled-min-lr."
    if rate.lr_decay_style == "WSD" and not (rate.lr_wsd_decay_iters or rate.lr_wsd_decay_samples):
        yield "--lr-decay-style WSD needs the length of its tail: --lr-wsd-decay-iters or --lr-wsd-decay-samples."
    ramp_given = [
        rate.start_weight_decay is not None,
        rate.end_weight_decay is not None,
        rate.weight_decay_incr_style != "constant",
    ]
    if any(ramp_given) and not all(ramp_given):
        yield (
            "A weight-decay ramp needs all of --start-weight-decay, --end-weight-decay and "
            "--weight-decay-incr-style linear or cosine. For a constant one, give only --weight-decay."
        )


def _step_size(config: Config, batches: BatchSchedule) -> Iterator[str]:
    parallel, micro = config.parallel, config.batch.micro_batch_size
    if micro * config.data.seq_length > MAX_TOKENS:
        yield (
            f"--micro-batch-size {micro} times --seq-length {config.data.seq_length} is over the limit of "
            f"{MAX_TOKENS:,} tokens in a microbatch. Lower one of them."
        )
    stages = parallel.pp * parallel.virtual_stages(config.model.num_layers)
    sizes = {
        "A global batch of": max(batches.sizes),
        "--eval-global-batch-size": config.eval.eval_global_batch_size or 0,
    }
    for name, size in sizes.items():
        passes = size // (micro * parallel.dp) * stages
        if passes > MAX_PASSES:
            yield (
                f"{name} {size} takes {passes:,} passes of a microbatch through a stage, and the limit for a step is "
                f"{MAX_PASSES:,}. Lower it, or raise --micro-batch-size."
            )


def _lengths_given(config: Config, unit: str) -> list[str]:
    """The flags that give a length in this unit, which is "iters" or "samples"."""
    flags = []
    is_from_epochs = "train_epochs" in config.given and f"train_{unit}" not in config.given
    if getattr(config.batch, f"train_{unit}") is not None and not is_from_epochs:
        flags.append(spelling(f"train_{unit}"))
    lengths = ["lr_decay", "lr_warmup"]
    if config.rate.lr_decay_style == "WSD":
        lengths.append("lr_wsd_decay")
    for length in lengths:
        if getattr(config.rate, f"{length}_{unit}"):
            flags.append(spelling(f"{length}_{unit}"))
    return flags


def _run(config: Config) -> Iterator[str]:
    checkpoint, log, ranks = config.checkpoint, config.log, config.parallel.world_size
    if checkpoint.override_opt_param_scheduler and checkpoint.use_checkpoint_opt_param_scheduler:
        yield "Give --override-opt-param-scheduler or --use-checkpoint-opt-param-scheduler, not both."
    needs_checkpoint = checkpoint.finetune or checkpoint.ckpt_step is not None
    if needs_checkpoint and not (checkpoint.load or checkpoint.pretrained_checkpoint):
        yield "--finetune and --ckpt-step need a checkpoint. Give --load, or drop them."
    if config.control.spike_action == "rollback" and not config.eval.skip_train:
        if not checkpoint.save:
            yield "--spike-action rollback needs checkpoints to return to. Give --save, or use skip."
        elif checkpoint.no_save_optim:
            yield "--spike-action rollback needs Adam's moments in its checkpoints. Drop --no-save-optim, or use skip."
    if log.profile and log.profile_step_end <= log.profile_step_start:
        yield f"--profile-step-end {log.profile_step_end} must exceed --profile-step-start {log.profile_step_start}."
    if log.profile and min(log.profile_ranks, default=0) >= ranks:
        yield f"--profile-ranks has {min(log.profile_ranks)}, but the job's ranks end at {ranks - 1}. Name one of them."
