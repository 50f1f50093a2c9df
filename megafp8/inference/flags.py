"""The flags of `eval` and `audit`, and those that `generate` shares. Reading them needs no torch."""

from dataclasses import asdict, dataclass
from typing import Any

from megafp8.config import limits
from megafp8.config.flags import flag

DEFAULT_SEQ_LENGTH = 4096  # For a loss, where a checkpoint does not say what it was trained with.
RECIPES = "tensorwise", "delayed", "blockwise"


@dataclass(frozen=True)
class LoadingConfig:
    """The model."""

    ckpt_step: int | None = flag(None, "Take this step instead of the latest.", at_least=0)
    device: str = flag("auto", "Where to run.", choices=["auto", "cpu", "cuda"])
    dtype: str | None = flag(
        None, "What to compute in; bf16 on a GPU and fp32 on a CPU if unset.", choices=["bf16", "fp16", "fp32"]
    )

    def dtype_on(self, device_type: str) -> str:
        return self.dtype or ("bf16" if device_type == "cuda" else "fp32")


@dataclass(frozen=True)
class ScoringConfig:
    """Scoring."""

    data_path: str | None = flag(None, "Score the token files PREFIX.bin and PREFIX.idx.", path=True)
    seq_length: int | None = flag(
        None,
        f"Tokens that the model sees at once. If unset: for a loss, those of its training, or else its positions up "
        f"to {DEFAULT_SEQ_LENGTH:,}; for tasks, its positions.",
        at_least=1,
        at_most=limits.MAX_TOKENS,
    )
    batch_size: int | None = flag(None, "Sequences in a pass; chosen by their length if unset.", at_least=1)
    limit: int | None = flag(None, "Take only the first N documents, of the input or of each task.", at_least=1)
    json: bool = flag(False, "Print the results as one JSON object.")


@dataclass(frozen=True)
class TaskConfig:
    """Tasks of lm-eval."""

    tasks: tuple[str, ...] = flag((), "Names, patterns or YAML files of tasks. Needs the eval extra.")
    include_path: tuple[str, ...] = flag((), "Folders with the YAML files of your own tasks.", path=True)
    num_fewshot: int | None = flag(None, "Examples before each question; the task's own number if unset.", at_least=0)
    seed: int = flag(1234, "Seeds the choice of examples, and tasks that sample.", at_least=0, below=2**32)
    log_samples: bool = flag(False, "Add each document's requests and answers to --json.")
    confirm_run_unsafe_code: bool = flag(False, "Allow tasks that run the code which the model writes.")


@dataclass(frozen=True)
class AuditConfig:
    """The audit."""

    data_path: str | None = flag(None, "Take the token files PREFIX.bin and PREFIX.idx.", path=True)
    seq_length: int | None = flag(
        None,
        f"Tokens in a sample. If unset, those of its training or else its positions, up to {DEFAULT_SEQ_LENGTH:,}.",
        at_least=1,
        at_most=limits.MAX_TOKENS,
    )
    micro_batch_size: int = flag(1, "Samples in a microbatch.", at_least=1, at_most=limits.MAX_BATCH)
    microbatches: int = flag(4, "How many to take, from the start of the input.", at_least=1, at_most=limits.MAX_BATCH)
    ckpt_step: int | None = flag(None, "Take this step instead of the latest.", at_least=0)
    device: str = flag("auto", "Where to run.", choices=["auto", "cpu", "cuda"])
    json: bool = flag(False, "Print the results as one JSON object, with every layer's figures.")


@dataclass(frozen=True)
class Casting:
    """The FP8 to audit. What is unset is as in the checkpoint's run, if that had FP8."""

    fp8_format: str = flag("hybrid", "As in training.", choices=["e4m3", "hybrid"])
    fp8_recipe: str = flag("tensorwise", "The others are tried too.", choices=RECIPES)
    bf16_layers: tuple[str, ...] = flag((), "Linear layers that are already kept out of FP8.", may_be_empty=True)
    fp8_activations: bool | None = flag(None, "Whether activations are saved in FP8, as is usual.", negatable=True)
    fp8_wgrad: bool = flag(True, "Whether the weight-gradient GEMM is in FP8, as is usual.", negatable=True)
    fp8_margin: int = flag(0, "Delayed scaling leaves 2^N of headroom.", at_least=0, below=32)

    def training_fields(self) -> dict[str, Any]:
        """As a run's `Config` has them."""
        fields = asdict(self)
        fields["no_fp8_wgrad"] = not fields.pop("fp8_wgrad")
        return fields

    def words(self) -> list[str]:
        """As a run's command line has them."""
        words = ["--fp8-format", self.fp8_format, "--fp8-recipe", self.fp8_recipe]
        if self.fp8_margin and self.fp8_recipe == "delayed":
            words += ["--fp8-margin", str(self.fp8_margin)]
        if not self.fp8_wgrad:
            words.append("--no-fp8-wgrad")
        if self.fp8_activations is False:
            words.append("--no-fp8-activations")
        if self.bf16_layers:
            words += ["--bf16-layers", *self.bf16_layers]
        return words
