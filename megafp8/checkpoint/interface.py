"""The one interface through which every checkpoint format is read."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from megafp8.checkpoint.history import History
from megafp8.checkpoint.lazy import row_chunks
from megafp8.config import ModelConfig, TokenizerConfig
from megafp8.errors import UserError
from megafp8.extension.definition import NO_EXTENSION
from megafp8.kernels.definitions.state import Moment
from megafp8.model.outline import outline
from megafp8.optim.slots import weights_by_slot
from megafp8.parallel import Box, Group
from megafp8.tokenizer.tokenizers import Tokenizer

MASTER = "master"  # `master/NAME`, in a format that keeps the FP32 value beside a rounded weight.


class MismatchedState(UserError):
    """A read found that the optimizer's state is not that of the stored weights. Those are still good."""


class PartStates(TypedDict, total=False):
    """The state of a run's parts, as JSON values. Another program's checkpoint has few of them, or none."""

    data: dict[str, Any]
    schedule: dict[str, Any]
    loss_scale: dict[str, Any] | None
    spikes: dict[str, Any]
    rollbacks: list[dict[str, Any]]
    owes_evaluation: bool
    wandb_id: str | None
    callbacks: dict[str, Any]
    fp8_audit: dict[str, float]


@dataclass
class Progress:
    """How far a run has come. The names of its fields are part of the checkpoint format."""

    iteration: int = 0
    consumed_samples: int = 0  # The place in the training stream.
    consumed_valid: int = 0
    consumed_tokens: int = 0  # Of those training samples. 0 also where a format does not record it.
    trained_samples: int = 0  # Of the steps that were applied. The rate schedule follows these.
    adam_steps: int = 0  # Updates since the optimizer's state was new.
    extras: PartStates = field(default_factory=lambda: PartStates())

    @property
    def consumed(self) -> dict[str, int]:
        """The place in each stream that goes on from one launch to the next."""
        return {"train": self.consumed_samples, "valid": self.consumed_valid}


@dataclass(frozen=True)
class ExtensionRecord:
    """What a checkpoint keeps of an extension: no code, but enough to tell if another fits. The fields are format."""

    name: str
    doors: list[str]
    blocks: list[list[str]] | None  # Each block's layers, in words. None if all are standard.
    shapes: dict[str, list[int]] | None  # Of all the weights, if there are `blocks`.
    rules: dict[str, str]  # By parameter, for those that `--optimizer` does not update.

    @property
    def title(self) -> str:
        return f"{self.name} ({', '.join(self.doors) or 'empty'})"


@dataclass(frozen=True)
class Dropouts:
    """Those that a model was trained with, which `--use-checkpoint-args` takes."""

    hidden_dropout: float
    attention_dropout: float


class Checkpoint(ABC):
    """Stored weights under megafp8's logical names, whatever wrote them."""

    path: Path
    format: str  # For people: "megafp8", "Hugging Face" and so on.
    model: ModelConfig
    dropouts: Dropouts | None = None  # None if it does not record them.
    progress: Progress | None = None  # None if it holds only weights.
    history: History | None = None  # None for another program's.
    flags: dict[str, Any] | None = None  # All that its run had, resolved, by field name. None if it does not say.
    tokenizer_checksums: dict[str, int] | None = None  # Of the tokenizer's files, by name. None if it does not say.
    extension: ExtensionRecord | None = None  # Of the run that saved it.
    has_state: bool = False  # The optimizer's: for each slot of a weight's rule, the logical tensor `SLOT/NAME`.
    has_masters: bool = False
    uses_muon: bool = False  # Its run did.
    why_no_state: str = "the checkpoint was saved without it"  # Of the optimizer state, unless `has_state`.
    notes: tuple[str, ...] = ()  # What its reader had to assume.

    @abstractmethod
    def read(self, name: str, box: Box) -> Tensor:
        """This box of this logical tensor, on the CPU, in any float type. The caller only reads the result."""

    @abstractmethod
    def dtype(self, name: str) -> torch.dtype:
        """The type in which a logical tensor is stored."""

    @abstractmethod
    def verify(self) -> bool:
        """Read every tensor. Returns whether there were checksums to hold them all to."""

    @abstractmethod
    def tokenizer(self) -> tuple[TokenizerConfig, Tokenizer] | None:
        """The tokenizer that came with the weights."""

    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Of its weights, by name."""
        if self.extension and self.extension.shapes:
            return {name: tuple(shape) for name, shape in self.extension.shapes.items()}
        return outline(self.model, NO_EXTENSION).shapes

    def boxes(self, name: str) -> list[Box]:
        """Cover a weight with boxes of about a chunk, each of which is cheap to read."""
        return row_chunks(self.shapes()[name])

    def release(self) -> None:  # noqa: B027 (most formats keep none)
        """Free the values that were kept for later reads."""

    def state_names(self) -> dict[str, list[str]]:
        """The logical tensors of the optimizer's state, by slot."""
        by_slot = weights_by_slot(self.shapes(), self.uses_muon) if self.has_state else {}
        return {slot: [f"{slot}/{name}" for name in names] for slot, names in by_slot.items()}

    def copy_codes(self, name: str, place: Mapping[str, Group], offset: int, out: Moment) -> bool:
        """Copy an FP8 moment as it is, if it was stored so at this `Grid.place`, in groups of the same sizes.

        `name` is the moment of a local parameter, and `out` starts at `offset` in it.
        """
        return False

    def amax_history(self, site: str) -> Tensor | None:
        """What delayed scaling remembered of a tensor, newest first."""
        return None
