"""What a run starts from, and what it saves."""

from dataclasses import dataclass

from megafp8.config.flags import flag


@dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints."""

    save: str | None = flag(None, "Folder to save checkpoints in.", path=True)
    save_interval: int | None = flag(
        None,
        "Steps between saves; only at the end if unset or 0.",
        also=["--persistent-save-interval"],
        zero_is_off=True,
    )
    keep_checkpoints: int | None = flag(None, "Remove all but the newest N checkpoints.", at_least=1)
    save_retain_interval: int | None = flag(
        None, "Keep the checkpoints at multiples of this step, and of the others only the newest.", at_least=1
    )
    async_save: bool = flag(False, "Write checkpoints in the background, from a copy in host memory.")
    no_save_optim: bool = flag(False, "Leave the optimizer's state out of checkpoints.")
    load: str | None = flag(None, "Checkpoint to resume from. Equal to --save, it may be empty at first.", path=True)
    pretrained_checkpoint: str | None = flag(None, "Weights to start from while --load holds nothing.", path=True)
    finetune: bool = flag(False, "Take only the weights from --load, and start at step 0.")
    no_load_optim: bool = flag(False, "Resume with fresh optimizer state.")
    ckpt_step: int | None = flag(None, "Load this step instead of the latest.", at_least=0)
    use_checkpoint_args: bool = flag(False, "Take the architecture from the checkpoint.")
    exit_on_missing_checkpoint: bool = flag(False, "Stop if --load holds nothing, even when it equals --save.")
    override_opt_param_scheduler: bool = flag(
        False,
        "On resume, use the command line's learning-rate schedule.",
        also=["--override-opt_param-scheduler", "--override-lr-scheduler"],
    )
    use_checkpoint_opt_param_scheduler: bool = flag(
        False,
        "On resume, use the checkpoint's learning-rate schedule.",
        also=["--use-checkpoint-opt_param-scheduler", "--use-checkpoint-lr-scheduler"],
    )
