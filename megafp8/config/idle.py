"""Tell the user which of the given flags do nothing, among them ours that the other flags leave without work."""

import dataclasses
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Any

from megafp8.config.balancing import WITHOUT_EXPERTS
from megafp8.config.config import Config
from megafp8.config.data import TokenizerConfig
from megafp8.config.dormant import may_be_dormant
from megafp8.config.expert_checks import expert_cases
from megafp8.config.fim import FimConfig
from megafp8.config.flags import build, flag_fields, spelling
from megafp8.config.megatron import idle_line
from megafp8.config.model import EXPERTS, IDLE_MODULES, REPLACED_BY_YARN, ROPE_SCALING, ROTARY_TYPES, YARN, ModelConfig
from megafp8.config.muon_checks import muon_cases
from megafp8.config.parallel import NOTHING, STRATEGIES
from megafp8.config.sft_checks import sft_cases
from megafp8.console import remark

_IDLE = "no effect here: "
_MASK = "--reset-attention-mask holds; Megatron drops it under --no-create-attention-mask-in-dataloader"

# Whether the flags are idle in this run, why, and their fields. The first reason that applies is the one given.
Case = tuple[object, str, str]


def with_idle_note(config: Config) -> Config:
    """`config` with a note of its idle flags, in place of any earlier one."""
    idle = idle_flags(config, config.given)
    notes = [note for note in config.notes if not note.startswith((_IDLE, _MASK))]
    if config.data.reset_attention_mask and "--no-create-attention-mask-in-dataloader" in idle:
        notes.append(_MASK)
    if idle:
        notes.append(_IDLE + idle_line(idle.items()))
    return dataclasses.replace(config, notes=tuple(notes))


def idle_flags(config: Config, given: Container[str]) -> dict[str, str]:
    """Those of a checked run, with their reasons. Of the flags that a section defines, only those `given` count."""
    modules = {f"--recompute-modules {name}": reason for name, reason in _idle_modules(config).items()}
    return dict(config.idle) | idle_among(given, cases(config)) | modules


def _idle_modules(config: Config) -> dict[str, str]:
    reasons = dict(IDLE_MODULES)
    if not config.model.num_experts:
        reasons["moe"] = WITHOUT_EXPERTS
    elif all(config.model.expert_layers):
        reasons["mlp"] = "no layer is dense; moe recomputes the experts"
    return {name: reasons[name] for name in config.compute.recomputed if name in reasons}


def idle_among(given: Container[str], cases: Iterable[Case]) -> dict[str, str]:
    """The flags of those `given` fields that a case applies to, each with its reason."""
    idle: dict[str, str] = {}
    for applies, reason, fields in cases:
        for name in fields.split():
            if applies and name in given:
                idle.setdefault(spelling(name), reason)
    return idle


def idle_in_any_job(config: Config, fields: Collection[str]) -> dict[str, str]:
    """As `idle_among`, while the number of ranks, the device, a checkpoint and a Hub model are not yet known."""
    dormant = [name for name in fields if may_be_dormant(spelling(name))]  # Passed over, whatever those turn on.
    checkpoint = config.checkpoint
    if config.unread_model or checkpoint.use_checkpoint_args:
        fields = set(fields) - {field.name for field in flag_fields(ModelConfig) if field.name not in EXPERTS}
    elif (checkpoint.load or checkpoint.pretrained_checkpoint) and config.model.position_embedding_type == "rope":
        fields = set(fields) - {*ROPE_SCALING, *YARN}  # The checkpoint may turn them on.
    parallel = config.parallel
    with_replicas = config.replace(world_size=2 * parallel.tp * parallel.cp * parallel.pp, device="cuda")
    passed_over = dict.fromkeys(idle_among(dormant, cases(with_replicas)), "it takes no such value")
    return passed_over | idle_among(fields, cases(with_replicas))


def name_idle_flags(idle: Mapping[str, str]) -> None:
    """For a command that has no start-up summary."""
    if idle:
        remark(f"No effect here: {idle_line(idle.items())}.")


def cases(config: Config) -> Iterator[Case]:
    for part in (_model, _precision, _layout, _sharding, _optimizer, muon_cases, data_cases, _run, _log):
        yield from part(config)
    yield from expert_cases(config)
    yield from tokenizer_cases(config.tokenizer.tokenizer_type)


def _model(config: Config) -> Iterator[Case]:
    model = config.model
    rope = "rotary_base rotary_percent rotary_interleaved no_rope_freq"
    yield not model.group_query_attention, "without --group-query-attention", "num_query_groups"
    yield model.position_embedding_type not in ROTARY_TYPES, "without RoPE", " ".join([rope, *REPLACED_BY_YARN])
    yield model.position_embedding_type == "yarn", "YaRN stretches RoPE instead", " ".join(REPLACED_BY_YARN)
    yield model.position_embedding_type != "yarn", "without YaRN", " ".join(YARN)
    yield not model.window_size, "without --window-size", "window_attn_skip_freq"
    yield not model.use_rope_scaling, "without --use-rope-scaling", " ".join(ROPE_SCALING)
    yield model.position_embedding_type != "learned_absolute", "without learned positions", "reset_position_ids"
    yield not model.disable_bias_linear, "every linear layer has a bias", "add_qkv_bias"
    yield model.swiglu or model.squared_relu, "without GELU", "no_bias_gelu_fusion"
    yield model.disable_bias_linear, "without biases GELU is exact anyway", "no_bias_gelu_fusion"
    yield not model.qk_layernorm, "without --qk-layernorm", "apply_wd_to_qk_layernorm"


def _precision(config: Config) -> Iterator[Case]:
    precision = config.precision
    dynamic = "initial_loss_scale min_loss_scale loss_scale_window hysteresis"
    delayed = "fp8_amax_history_len fp8_amax_compute_algo fp8_margin"
    outer = "num_layers_at_start_in_bf16 num_layers_at_end_in_bf16"
    fp8 = f"fp8_recipe no_fp8_wgrad first_last_layers_bf16 fp8_weight_cache fp8_stats_interval {delayed} {outer}"
    yield not precision.fp16, "without --fp16", f"loss_scale {dynamic}"
    yield precision.dtype_name == "fp32", "without --bf16 or --fp16", "fp32_residual_connection"
    yield not precision.bf16, "without --bf16", "grad_reduce_in_bf16"
    yield precision.loss_scale, "--loss-scale is fixed", dynamic
    yield not precision.fp8_format, "without --fp8-format", f"{fp8} fp8_weight_cache_layers fp8_audit_interval"
    yield not (precision.fp8_format or precision.saves_fp8), "without --fp8-format", "bf16_layers"
    yield config.eval.skip_train, "with --skip-train", "fp8_audit_interval"
    yield not precision.fp8_weight_cache, "without --fp8-weight-cache", "fp8_weight_cache_layers"
    yield precision.recipe != "delayed", "without --fp8-recipe delayed", delayed
    yield not precision.first_last_layers_bf16, "without --first-last-layers-bf16", outer


def _layout(config: Config) -> Iterator[Case]:
    parallel, compute = config.parallel, config.compute
    stages = """num_virtual_stages_per_pipeline_rank num_layers_per_virtual_pipeline_stage
        decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers
        account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split"""
    yield compute.device == "cpu" and parallel.distributed_backend == "nccl", "without a GPU", "distributed_backend"
    yield parallel.tp == 1, "without tensor parallelism", "sequence_parallel tp_comm_overlap"
    yield not parallel.sequence_parallel, "without --sequence-parallel", "tp_comm_overlap"
    yield parallel.pp == 1, "without pipeline parallelism", stages
    yield not parallel.has_experts, "without --num-experts", "expert_model_parallel_size expert_tensor_parallel_size"
    replicas = "use_distributed_optimizer grad_reduce_method check_weight_hash_across_dp_replicas_interval"
    yield not parallel.has_copies, "with one copy of the model", replicas
    yield not config.bf16_gradients, "without BF16 gradients", "grad_reduce_method"
    yield compute.recompute_granularity != "full", "without full recomputation", "recompute_method recompute_num_layers"
    yield compute.recompute_granularity != "selective", "without selective recomputation", "recompute_modules"


def _sharding(config: Config) -> Iterator[Case]:
    parallel = config.parallel
    strategy, instances = "data_parallel_sharding_strategy", "num_distributed_optimizer_instances"
    fsdp, no_reshard = "use_megatron_fsdp use_torch_fsdp2", "torch_fsdp2_no_reshard_after_forward"
    ranks, is_named = parallel.dp * parallel.cp, parallel.data_parallel_sharding_strategy in STRATEGIES
    yield not parallel.has_copies, "with one copy of the model", f"{fsdp} {no_reshard} {strategy} {instances}"
    yield not is_named, f"it is none of {', '.join(STRATEGIES)}", strategy
    yield is_named, "--data-parallel-sharding-strategy decides", no_reshard
    yield not parallel.use_torch_fsdp2, "without --use-torch-fsdp2", no_reshard
    yield parallel.strategy == NOTHING, "nothing is sharded", f"{fsdp} {instances}"
    yield not parallel.divides_into_instances, f"it does not divide the {ranks} data-parallel ranks", instances
    yield not parallel.shards_state, "each instance has one rank", f"use_distributed_optimizer {fsdp} {strategy}"
    fraction = "optimizer_offload_fraction"
    yield not parallel.optimizer_cpu_offload, "without --optimizer-cpu-offload", fraction
    yield parallel.optimizer_offload_fraction not in (0, 1), "all of the optimizer's state is offloaded", fraction
    yield parallel.cpu_offloading_num_layers < 0, "it is negative", "cpu_offloading_num_layers"
    yield parallel.streams_weights, "the weights do not stay on the device", "fp8_weight_cache fp8_weight_cache_layers"


def _optimizer(config: Config) -> Iterator[Case]:
    rate, optimizer = config.rate, config.optimizer
    all_fp32 = {optimizer.main_grads_dtype, optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype} == {"fp32"}
    warms_up = rate.lr_warmup_iters or rate.lr_warmup_samples or rate.lr_warmup_fraction
    yield all_fp32, "all its types are FP32", "use_precision_aware_optimizer"
    yield optimizer.z_loss_coeff is not None, "--z-loss-coeff decides", "use_z_loss"
    yield rate.decoupled_lr is None, "without --decoupled-lr", "decoupled_min_lr"
    yield rate.lr_decay_style != "WSD", "without WSD", "lr_wsd_decay_style lr_wsd_decay_iters lr_wsd_decay_samples"
    yield rate.lr_decay_style == "constant", "the rate is constant", "min_lr decoupled_min_lr"
    constant = rate.lr_decay_style == "constant" and not rate.lr_warmup_fraction
    yield constant, "the rate is constant", "lr_decay_iters lr_decay_samples"
    yield not warms_up, "without a warm-up", "lr_warmup_init"
    yield rate.weight_decay_incr_style != "constant", "the decay follows its ramp", "weight_decay"


def data_cases(config: Config) -> Iterator[Case]:
    data = config.data
    yield data.mock_data, "mock data is split in thirds", "split"
    yield data.dataloader_type != "cyclic", "without the cyclic loader", "no_data_sharding"
    yield config.eval.skip_train, "with --skip-train", "phase_transition_iterations"
    settings = " ".join(field.name for field in flag_fields(FimConfig) if field.name != "fim_data")
    yield not config.fim.fim_data, "without --fim-data", settings
    yield not config.fim.fim_split_sample, "without --fim-split-sample", "fim_fragment_rate"
    yield from sft_cases(config)


def _log(config: Config) -> Iterator[Case]:
    log = config.log
    series = """tensorboard_log_interval log_timers_to_tensorboard log_memory_to_tensorboard
        log_validation_ppl_to_tensorboard log_world_size_to_tensorboard no_log_loss_scale_to_tensorboard"""
    profile = """profile_step_start profile_step_end profile_ranks profile_dir use_pytorch_profiler
        pytorch_profiler_collect_shapes pytorch_profiler_collect_callstack"""
    yield not (log.tensorboard_dir or log.wandb_project), "without --tensorboard-dir or --wandb-project", series
    yield config.compute.device == "cpu", "without a GPU", "log_memory_to_tensorboard"
    yield not log.wandb_project, "without --wandb-project", "wandb_exp_name wandb_entity wandb_save_dir"
    recorded = log.metrics_file or log.tensorboard_dir or log.wandb_project
    yield not recorded, "without --metrics-file, --tensorboard-dir or --wandb-project", "layer_stats_interval"
    yield config.eval.skip_train, "with --skip-train", "layer_stats_interval"
    yield not log.profile, "without --profile", profile


def tokenizer_cases(kind: str) -> Iterator[Case]:
    hugging_face = ("HuggingFaceTokenizer", "PretrainedFromHF", "HFTokenizer", "Llama3Tokenizer")
    reason = f"with {kind}"
    yield kind != "GPT2BPETokenizer", reason, "vocab_file merge_file"
    yield kind in ("GPT2BPETokenizer", "NullTokenizer"), reason, "tokenizer_model"
    yield kind not in ("NullTokenizer", "TikTokenizer"), reason, "vocab_size"
    yield kind != "TikTokenizer", reason, "tiktoken_pattern tiktoken_num_special_tokens"
    yield kind != "NullTokenizer", reason, "null_tokenizer_eod_id null_tokenizer_pad_id"
    yield kind not in hugging_face, reason, "tokenizer_hf_no_include_special_tokens"


def cases_without_training(given: dict[str, Any], uses_pad_id: bool = False) -> Iterator[Case]:
    """For any other command that takes the tokenizer's flags."""
    yield True, "only training pads the vocabulary", "padded_vocab_size"
    yield not uses_pad_id, "only training masks padding", "null_tokenizer_pad_id"
    yield from tokenizer_cases(build(TokenizerConfig, given).tokenizer_type)


def _run(config: Config) -> Iterator[Case]:
    checkpoint = config.checkpoint
    resuming = "no_load_optim override_opt_param_scheduler use_checkpoint_opt_param_scheduler"
    saving = "save_interval keep_checkpoints save_retain_interval async_save no_save_optim"
    yield not checkpoint.save, "without --save", saving
    yield config.eval.skip_train, "with --skip-train", f"save {saving} trigger_path"
    yield not checkpoint.load, "without --load", f"{resuming} exit_on_missing_checkpoint"
    yield not (checkpoint.load or checkpoint.pretrained_checkpoint), "without --load", "use_checkpoint_args"
    yield config.control.spike_action != "rollback", "without --spike-action rollback", "max_rollbacks"
    yield config.parallel.world_size == 1, "with one rank", "log_straggler"
    sampling = "fixed_validation multiple_validation_sets"
    yield config.eval.full_validation, "--full-validation reads all of every set", sampling
    evaluates = config.eval.eval_iters or config.eval.full_validation
    yield not evaluates, "nothing is evaluated", f"eval_interval eval_global_batch_size start_eval_at_iter {sampling}"
