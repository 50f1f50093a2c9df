"""The few lines that say, at start-up, what is about to run."""

import math
from collections import Counter

from megafp8.checkpoint.extensions import record_of
from megafp8.config import Config, ModelConfig, ParallelConfig
from megafp8.config.flags import spelling
from megafp8.config.parallel import OFFLOADABLE
from megafp8.fp8.state import fp8_layers
from megafp8.model.outline import active_parameter_count, bf16_linears, frozen_names, outline
from megafp8.model.z_loss import Z_LOSS
from megafp8.optim.storage import fp8_gather_obstacle
from megafp8.planner.expert_products import expert_products
from megafp8.training.changes import Reach
from megafp8.training.run import Run

ADAMS_FLAGS = ("adam_beta1", "adam_beta2", "adam_eps", "exp_avg_dtype", "exp_avg_sq_dtype")
SMALL_GEMM = 1024  # Below this size on any side, the casts cost about what FP8 tensor cores save.


def summary(run: Run) -> str:
    config, runtime = run.config, run.engine.runtime
    batches, sizes = run.batches, " to ".join(map(str, dict.fromkeys((run.batches.sizes[0], run.batches.final_size))))
    length = f"{batches.iterations:,} steps of {sizes} x {config.data.seq_length} tokens"
    rows = [
        ("model", _model(config)),
        *(("experts", line) for line in _experts(config)),
        *(("routing", line) for line in _routing(config)),
        *(("frozen", line) for line in _frozen(config)),
        *(("extension", line) for line in _extension(run)),
        ("layout", _layout(config)),
        ("precision", _precision(config, runtime.kernels.has_fp8_gemm)),
        ("kernels", f"{runtime.kernels.summary}; attention: {runtime.attention.name}"),
        *(("MoE GEMMs", line) for line in expert_products(config, runtime.kernels)),
        *(("data", line) for line in run.streams.summary()),
        ("run", f"{'evaluation only' if config.eval.skip_train else length}; {run.source}"),
        *([] if config.eval.skip_train else [("tokens", _tokens(run)), ("schedule", _schedule(run))]),
        *(("changed", change.text) for change in run.changes),
        *(("note", note) for note in (*_notes_on_start(run), *_notes(run), *config.notes)),
    ]
    return "\n".join(["megafp8", *(f"  {label:10} {text}" for label, text in rows)])


def _model(config: Config) -> str:
    model = config.model
    count = outline(model, config.user_code).parameter_count
    active = f", {active_parameter_count(config):,} active" if model.num_experts else ""
    mlp = model.activation if all(model.expert_layers) else f"{model.activation} {model.ffn_size}"
    return (
        f"{count:,} parameters{active}: {model.num_layers} layers, hidden {model.hidden_size}, "
        f"{model.num_attention_heads} heads ({model.kv_heads} K/V), {mlp}, "
        f"{model.normalization}, {_attention(model)}, "
        f"vocabulary {model.vocabulary:,} {'tied' if model.tied else 'untied'}"
    )


def _experts(config: Config) -> list[str]:
    model = config.model
    if not model.num_experts:
        return []
    layers = sum(model.expert_layers)
    text = f"{model.num_experts} of width {model.expert_ffn_size} in {layers} {'layer' if layers == 1 else 'layers'}"
    text += f", top-{model.moe_router_topk}"
    if shared := model.moe_shared_expert_intermediate_size:
        text += f", and a shared expert of width {shared}"
    return [text]


def _routing(config: Config) -> list[str]:
    """No checkpoint supplies these settings, so a run that continues a model may lack them unawares."""
    model, balancing = config.model, config.balancing
    if not model.num_experts:
        return []
    factor = balancing.capacity_factor
    capacity = f"tokens are dropped beyond a capacity factor of {factor:g}" if factor else "dropless"
    if config.eval.skip_train:
        return [capacity]
    means = [f"{name} x {coefficient:g}" for name, coefficient in balancing.coefficients.items() if coefficient]
    if balancing.uses_sinkhorn:
        means.append("Sinkhorn")
    if model.moe_router_enable_expert_bias and balancing.moe_router_bias_update_rate:
        means.append("the expert bias, unless frozen" if config.optimizer.freeze else "the expert bias")
    balance = f"balanced by {' and '.join(means)}" if means else "no load balancing (see --moe-aux-loss-coeff)"
    return [f"{balance}; {capacity}"]


def _attention(model: ModelConfig) -> str:
    words = f"positions {model.position_embedding_type}"
    if model.position_embedding_type == "yarn":
        words += f" ({model.rotary_scaling_factor:g} x {model.yarn_original_max_position_embeddings:,})"
    if model.rotary_size and not all(model.rotary_layers):
        words += f" in {sum(model.rotary_layers)} layers"
    if model.window is not None:
        words += f", a window of {model.window + 1:,} in {model.windows.count(model.window)} layers"
    return words


def _frozen(config: Config) -> list[str]:
    model, names = outline(config.model, config.user_code), frozen_names(config)
    count = sum(math.prod(model.shapes[name]) for name in names)
    tensors = f"{len(names):,} {'tensor' if len(names) == 1 else 'tensors'}"
    return [f"{count:,} parameters in {tensors}, {count / model.parameter_count:.1%}"] if names else []


def _extension(run: Run) -> list[str]:
    record = record_of(run.config)
    if record is None:
        return []
    parts = [record.name]
    for block, count in Counter(" + ".join(block) for block in record.blocks or ()).items():
        parts.append(f"{count} x {block}")
    if added := [name for name in run.engine.loss_names[1:] if name != Z_LOSS]:
        parts.append(f"losses {', '.join(added)}")
    for rule, count in Counter(record.rules.values()).items():
        parts.append(f"{rule} for {count} parameters")
    if callbacks := run.config.user_code.callbacks:
        parts.append(f"callbacks {', '.join(type(callback).__name__ for callback in callbacks)}")
    return ["; ".join(parts)]


def _layout(config: Config) -> str:
    parallel = config.parallel
    sizes = f"TP {parallel.tp}, CP {parallel.cp}, PP {parallel.pp}, DP {parallel.dp}"
    parts = [f"{parallel.world_size} x {config.compute.device}: {sizes}"]
    if parallel.has_experts:
        parts.append(f"experts at EP {parallel.ep}, ETP {parallel.etp}, EDP {parallel.edp}")
    if parallel.pp > 1:
        parts.append(f"layers by stage {[len(layers) for layers in parallel.stage_layers(config.model.num_layers)]}")
    if parallel.splits_tokens:
        parts.append("sequence parallel")
    if parallel.overlaps_tp:
        parts.append("TP traffic overlapped")
    if parallel.shards_state:
        parts.append(_sharding(parallel))
    if offloaded := [part for part in OFFLOADABLE if part in parallel.offloaded]:
        parts.append(f"offloaded to the CPU: {', '.join(offloaded)}")
    if config.compute.recompute_granularity or config.compute.recomputed:
        kind = config.compute.recompute_granularity or "selective"
        parts.append(" ".join([f"{kind} recomputation", *config.compute.recomputed]))
    return "; ".join(parts)


def _sharding(parallel: ParallelConfig) -> str:
    text = "distributed optimizer"
    large = {"gradients": parallel.shards_gradients, "weights": parallel.shards_weights}
    if sharded := [name for name, is_sharded in large.items() if is_sharded]:
        text += f", with sharded {' and '.join(sharded)}"
    if 1 < parallel.shard_ranks < parallel.dp * parallel.cp:
        text += f", in groups of {parallel.shard_ranks} ranks"
    return text


def _precision(config: Config, has_fp8_gemm: bool) -> str:
    precision, optimizer = config.precision, config.optimizer
    parts = [precision.dtype_name.upper()]
    if precision.fp8_format and has_fp8_gemm:
        format = "e4m3" if precision.recipe == "blockwise" else precision.fp8_format
        emulated = ", emulated" if config.compute.device == "cpu" else ""
        parts.append(f"FP8 GEMMs in {len(fp8_layers(config))} layers ({format}, {precision.recipe}{emulated})")
        if kept := bf16_linears(config):
            parts.append(f"{len(kept)} of the linear layers kept out of FP8 by name")
        if precision.fp8_weight_cache and not config.parallel.streams_weights:
            count = precision.fp8_weight_cache_layers
            parts.append(f"FP8 weights cached in {'all layers' if count is None else f'up to {count} layers per rank'}")
    if precision.saves_fp8:
        parts.append("activations saved in FP8")
    if has_fp8_gemm and fp8_gather_obstacle(config) is None:
        parts.append("weights held in FP8")
    parts.append(f"gradients {'BF16' if config.bf16_gradients else 'FP32'}")
    if optimizer.uses_muon:
        parts.append("Muon for the matrices")
    parts.append(f"moments {optimizer.exp_avg_dtype.upper()} and {optimizer.exp_avg_sq_dtype.upper()}")
    return "; ".join(parts)


def _tokens(run: Run) -> str:
    config, progress = run.config, run.progress
    steps_left = max(0, run.batches.iterations - progress.iteration)
    samples_left = run.batches.samples_after(steps_left, progress.consumed_samples) - progress.consumed_samples
    left = samples_left * config.data.seq_length
    total = progress.consumed_tokens + left
    ratio = total / outline(config.model, config.user_code).parameter_count
    text = f"{total:,} in all, {ratio:{',.0f' if ratio >= 100 else '.3g'}} per parameter"
    return f"{text}; {left:,} to go" if progress.iteration else text


def _schedule(run: Run) -> str:
    schedule, rate = run.schedule, run.schedule.config
    peak, end = f"{rate.lr or 0:g}", f"{rate.min_lr:g} at step {_step_at(run, schedule.decay):,}"
    start = f"learning rate {peak} from the start"
    if schedule.warmup:
        start = f"warm-up to a learning rate of {peak} by step {_step_at(run, math.ceil(schedule.warmup) - 1) + 1:,}"
    if rate.lr_decay_style == "constant":
        return f"{start}, then constant"
    if rate.lr_decay_style == "WSD":
        steady = _step_at(run, max(0, schedule.decay - schedule.tail))
        return f"{start}, constant to step {steady:,}, then {rate.lr_wsd_decay_style} decay to {end}"
    if rate.lr_decay_style == "inverse-square-root":
        return f"{start}, then inverse-square-root decay, no lower than {rate.min_lr:g}"
    return f"{start}, then {rate.lr_decay_style} decay to {end}"


def _step_at(run: Run, samples: int) -> int:
    """The last step that ends within so many samples of the schedule. The steps to come may have another batch size."""
    progress = run.progress
    if samples < progress.trained_samples:
        return min(run.batches.steps_within(samples), progress.iteration)
    return progress.iteration + run.batches.steps_within(samples - progress.trained_samples, progress.consumed_samples)


def _notes_on_start(run: Run) -> list[str]:
    notes = list(run.origin.notes)
    if run.resumed and run.start and run.start.hides_flags and not run.config.eval.skip_train:
        notes.append(
            "the checkpoint is of format version 1, which has no record of flags, so no change to them is listed"
        )
    reach = max((change.reach for change in run.changes), default=Reach.OPERATION)
    if reach >= Reach.UPDATES and run.config.control.spike_action == "rollback":
        notes.append(f"after these changes, no rollback goes back past step {run.progress.iteration}")
    return notes


def _notes(run: Run) -> list[str]:
    config, precision, model = run.config, run.config.precision, run.config.model
    notes = []
    if model.vocabulary % (config.parallel.make_vocab_size_divisible_by * config.parallel.tp):
        notes.append("the vocabulary's padding rows stay out of the softmax; Megatron trains them")
    if precision.fp8_format and not run.engine.runtime.kernels.has_fp8_gemm:
        notes.append(f"this GPU has no FP8 GEMMs, so they run in {precision.dtype_name.upper()}")
    elif precision.fp8_format:
        tokens = config.batch.micro_batch_size * config.data.seq_length // config.parallel.cp
        if min(tokens, model.hidden_size, model.ffn_size // config.parallel.tp) < SMALL_GEMM:
            notes.append(f"GEMMs this small (a side under {SMALL_GEMM}) gain no speed from FP8")
        if run.start and not run.resumed and precision.recipe != "blockwise":
            notes.append("for pretrained weights, --fp8-recipe blockwise is the more accurate")
    if precision.fp8_param_gather and (obstacle := fp8_gather_obstacle(config)):
        notes.append(f"--fp8-param-gather has no effect here: {obstacle}")
    elif precision.fp8_format and not fp8_gather_obstacle(config) and any(model.expert_layers):
        notes.append("the routed experts' weights are neither held nor gathered in FP8, since each has its own scale")
    adams = [spelling(name) for name in ADAMS_FLAGS if name in config.given]
    if adams and config.user_code.optimizer:
        notes.append(f"no effect on the extension's optimizer, whose state is FP32: {', '.join(adams)}")
    had_other_length = run.progress.consumed_tokens != run.progress.consumed_samples * config.data.seq_length
    if config.length.train_tokens and had_other_length:
        notes.append("--train-tokens counts the samples so far as if they had this --seq-length")
    if config.batch.train_iters and len(run.batches.sizes) > 1:
        notes.append("the LR schedule's lengths in steps follow the growing batch; Megatron's end too early")
    return notes
