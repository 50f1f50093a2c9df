"""What a run does around its steps: evaluate, report and stop."""

from dataclasses import dataclass

from megafp8.config import limits
from megafp8.config.flags import flag


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation."""

    eval_iters: int = flag(
        100, "Batches in an evaluation; 0 or less for none.", zero_is_off=True, at_most=limits.MAX_STEPS
    )
    eval_interval: int = flag(1000, "Steps between evaluations.", at_least=1)
    eval_global_batch_size: int | None = flag(
        None, "Samples in an evaluation's batch; as in training if unset.", at_least=1, at_most=limits.MAX_BATCH
    )
    start_eval_at_iter: int = flag(0, "Skip the periodic evaluations before this step.", at_least=0)
    full_validation: bool = flag(False, "Validate on one whole pass of the validation split.")
    fixed_validation: bool = flag(False, "Validate on the same samples every time.")
    multiple_validation_sets: bool = flag(False, "Take --eval-iters batches from each validation dataset.")
    skip_train: bool = flag(False, "Only evaluate.")


@dataclass(frozen=True)
class LogConfig:
    """Logging."""

    log_interval: int = flag(100, "Steps between log lines.", at_least=1)
    log_throughput: bool = flag(False, "Add TFLOP/s per GPU to the log line.")
    peak_tflops: float | None = flag(None, "A device's dense BF16 peak, for MFU; known for common GPUs.", at_least=1e-6)
    log_params_norm: bool = flag(False, "Add the norm of the weights to the log line.")
    log_num_zeros_in_grad: bool = flag(False, "Add the number of zero gradients to the log line.")
    layer_stats_interval: int | None = flag(
        None, "Steps between records of each layer's activations, gradients, update and FP8 casts.", at_least=1
    )
    log_straggler: bool = flag(False, "Print the least and the most busy rank every 50 steps.")
    metrics_file: str | None = flag(None, "JSON Lines file that gains a row at every step.", path=True)
    tensorboard_dir: str | None = flag(None, "Folder for TensorBoard events.", path=True)
    tensorboard_log_interval: int = flag(1, "Steps between points in TensorBoard and W&B.", at_least=1)
    log_timers_to_tensorboard: bool = flag(False, "Add the step time and throughput to TensorBoard and W&B.")
    log_memory_to_tensorboard: bool = flag(False, "Add the GPU's allocated and reserved memory to TensorBoard and W&B.")
    log_validation_ppl_to_tensorboard: bool = flag(False, "Add the validation perplexity to TensorBoard and W&B.")
    log_world_size_to_tensorboard: bool = flag(False, "Add the number of ranks to TensorBoard and W&B.")
    no_log_loss_scale_to_tensorboard: bool = flag(
        False, "Leave the loss scale out of TensorBoard and W&B.", also=["--disable-log-loss-scale-to-tensorboard"]
    )
    wandb_project: str | None = flag(
        None, "Log TensorBoard's series to this Weights & Biases (W&B) project.", may_be_empty=True
    )
    wandb_exp_name: str | None = flag(None, "The W&B run's name.", also=["--wandb-name"], may_be_empty=True)
    wandb_entity: str | None = flag(None, "The W&B team or user.", may_be_empty=True)
    wandb_save_dir: str | None = flag(
        None, "Folder for W&B's own files; else --save or the current one.", path=True, may_be_empty=True
    )
    profile: bool = flag(False, "Write a Chrome trace of a few steps; under Nsight Systems, mark them instead.")
    profile_step_start: int = flag(10, "The trace starts after this step.", at_least=0)
    profile_step_end: int = flag(12, "The trace ends with this step.", at_least=1)
    profile_ranks: tuple[int, ...] = flag(
        (), "Ranks that write a trace; rank 0 if unset.", at_least=0, may_be_empty=True
    )
    profile_dir: str | None = flag(
        None, "Folder for traces; else --tensorboard-dir, --save or the current one.", path=True, may_be_empty=True
    )
    use_pytorch_profiler: bool = flag(False, "Write the trace even under Nsight Systems.")
    pytorch_profiler_collect_shapes: bool = flag(False, "Record tensor shapes in the trace.", also=["--record-shapes"])
    pytorch_profiler_collect_callstack: bool = flag(False, "Record Python call stacks in the trace.")


@dataclass(frozen=True)
class ControlConfig:
    """Stopping and guards."""

    exit_interval: int | None = flag(
        None, "Save and stop at the next multiple of this step; 0 for never.", zero_is_off=True
    )
    exit_duration_in_mins: float | None = flag(
        None, "Save and stop this long after the launch; 0 for never.", at_least=0
    )
    exit_signal_handler: bool = flag(False, "Save and stop on SIGTERM, SIGINT and SIGUSR1. This is always on.")
    exit_signal: str = flag(
        "SIGTERM",
        "One more signal on which to save and stop.",
        choices=["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGURG", "SIGXCPU"],
    )
    trigger_path: str | None = flag(
        None, "Folder in which files named save and exit act as SAVE and STOP do in --save.", path=True
    )
    max_non_finite_steps: int = flag(10, "Give up after this many non-finite steps in a row.", at_least=1)
    iterations_to_skip: tuple[int, ...] = flag(
        (), "Steps, counted from 1, whose batches are skipped.", at_least=1, may_be_empty=True
    )
    check_for_spiky_loss: bool = flag(
        False, "Watch the loss and the gradient norm for spikes. This is always on.", also=["--check-for-large-grads"]
    )
    spike_action: str = flag(
        "warn",
        "On a loss or gradient-norm spike: warn, skip the update, or also roll back after three in a row.",
        choices=["warn", "skip", "rollback"],
    )
    spike_threshold: float = flag(
        8.0, "Robust standard deviations above the recent level that count as a spike.", at_least=1
    )
    max_rollbacks: int = flag(5, "Give up after this many rollbacks at one place in the data.", at_least=1)
    stall_timeout_seconds: float | None = flag(
        None,
        "Print all ranks' stacks and exit once a rank has stood still this long; 0 for never. "
        "If unset, 80% of --distributed-timeout-minutes, and never in a single process.",
        at_least=0,
    )
    check_weight_hash_across_dp_replicas_interval: int | None = flag(
        None, "Steps between checks that data-parallel replicas hold the same weights.", at_least=1
    )
