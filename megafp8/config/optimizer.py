"""The optimizer, and the schedules of its rate and batch size."""

from dataclasses import dataclass

from megafp8.config import limits
from megafp8.config.flags import flag

STATE_TYPES = ["fp32", "bf16", "fp8"]


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer."""

    optimizer: str = flag(
        "adam",
        "AdamW, or Muon for the matrices; dist_muon is muon with --use-distributed-optimizer.",
        choices=["adam", "muon", "dist_muon"],
    )
    adam_beta1: float = flag(0.9, "Decay of Adam's first moment.", at_least=0, below=1)
    adam_beta2: float = flag(0.999, "Decay of Adam's second moment.", at_least=0, below=1)
    adam_eps: float = flag(1e-8, "Adam's epsilon, which is added to the root of the second moment.", at_least=1e-30)
    clip_grad: float = flag(1.0, "Clip the global gradient norm to this; 0 for no clipping.", at_least=0)
    freeze: tuple[str, ...] = flag((), "Regular expressions for the names of tensors that do not train.")
    apply_wd_to_qk_layernorm: bool = flag(False, "Apply weight decay to the Q and K norms too.")
    calculate_per_token_loss: bool = flag(False, "Average the loss over the step's tokens, not by microbatch.")
    z_loss_coeff: float | None = flag(
        None, "Add a z-loss: X times the mean square of the logits' logsumexp.", at_least=0
    )
    use_z_loss: bool = flag(False, "The same as --z-loss-coeff 1e-4, unless that flag is given.")
    use_precision_aware_optimizer: bool = flag(
        False, "Allow --main-grads-dtype, --exp-avg-dtype and --exp-avg-sq-dtype to be below FP32."
    )
    main_grads_dtype: str = flag("fp32", "Type of the layers' gradients.", choices=["fp32", "bf16"])
    exp_avg_dtype: str = flag("fp32", "Type of Adam's first moment, and of Muon's momentum.", choices=STATE_TYPES)
    exp_avg_sq_dtype: str = flag("fp32", "Type of Adam's second moment.", choices=STATE_TYPES)

    @property
    def z_loss(self) -> float:
        """Its coefficient, which is 0 without one."""
        if self.z_loss_coeff is not None:
            return self.z_loss_coeff
        return 1e-4 if self.use_z_loss else 0.0

    @property
    def uses_muon(self) -> bool:
        return self.optimizer == "muon"


@dataclass(frozen=True)
class BatchConfig:
    """Batch size and run length."""

    micro_batch_size: int = flag(
        0, "Samples in one forward pass on one rank. Required.", at_least=1, at_most=limits.MAX_BATCH
    )
    global_batch_size: int | None = flag(
        None,
        "Samples in a step; one microbatch on each data-parallel rank if unset.",
        at_least=1,
        at_most=limits.MAX_BATCH,
    )
    rampup_batch_size: tuple[int, ...] = flag(
        (),
        "START INCREMENT SAMPLES: ramp up to the global batch size over that many samples.",
        at_least=0,
        may_be_empty=True,
    )
    step_batch_size_schedule: tuple[str, ...] = flag(
        (),
        "The global batch size from given token counts on, as TOKENS:BATCH entries such as 0:16 2.4B:320.",
        may_be_empty=True,
    )
    decrease_batch_size_if_needed: bool = flag(False, "Round a batch down to whole microbatches on every rank.")
    train_iters: int | None = flag(None, "Length of the run in steps.", at_least=0, at_most=limits.MAX_STEPS)
    train_samples: int | None = flag(None, "Length of the run in samples.", at_least=0, at_most=limits.MAX_SAMPLES)


@dataclass(frozen=True)
class RateConfig:
    """Learning rate and weight decay.

    A checkpoint records this section, and a resumed run must agree with it or choose a side.
    """

    lr: float | None = flag(None, "Peak learning rate. Required.", at_least=0)
    min_lr: float = flag(0.0, "Learning rate at the end of the decay.", at_least=0)
    decoupled_lr: float | None = flag(
        None, "A separate peak learning rate for the word embedding and the output matrix.", at_least=0
    )
    decoupled_min_lr: float | None = flag(None, "The minimum of --decoupled-lr; --min-lr if unset.", at_least=0)
    lr_decay_style: str = flag(
        "linear",
        "Learning-rate schedule after the warm-up; WSD is warmup-stable-decay.",
        choices=["constant", "linear", "cosine", "inverse-square-root", "WSD"],
    )
    lr_decay_iters: int | None = flag(None, "Step at which the decay ends; the run's end if unset.", at_least=1)
    lr_decay_samples: int | None = flag(None, "As --lr-decay-iters, in samples.", at_least=1)
    lr_warmup_iters: int = flag(0, "Steps of linear warm-up.", at_least=0)
    lr_warmup_samples: int = flag(0, "As --lr-warmup-iters, in samples.", at_least=0)
    lr_warmup_fraction: float | None = flag(
        None, "The warm-up as a fraction of the decay's length.", at_least=0, below=1
    )
    lr_warmup_init: float = flag(0.0, "Learning rate at the start of the warm-up.", at_least=0)
    lr_wsd_decay_style: str = flag(
        "exponential", "Curve of WSD's decay phase.", choices=["exponential", "linear", "cosine", "minus_sqrt"]
    )
    lr_wsd_decay_iters: int | None = flag(None, "Steps in WSD's decay phase.", at_least=1)
    lr_wsd_decay_samples: int | None = flag(None, "As --lr-wsd-decay-iters, in samples.", at_least=1)
    weight_decay: float = flag(0.01, "Decoupled weight decay, for matrices and embeddings.", at_least=0)
    weight_decay_incr_style: str = flag(
        "constant", "Curve of a weight-decay ramp.", choices=["constant", "linear", "cosine"]
    )
    start_weight_decay: float | None = flag(None, "Weight decay at the start of its ramp.", at_least=0)
    end_weight_decay: float | None = flag(None, "Weight decay at the end of its ramp.", at_least=0)
