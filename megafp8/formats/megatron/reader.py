"""A Megatron-LM checkpoint, once the reader of its file format has given its tensors as whole ones."""

from pathlib import Path
from typing import Any

from megafp8.checkpoint.interface import MASTER
from megafp8.config import TokenizerConfig
from megafp8.errors import UserError
from megafp8.formats.foreign import ForeignCheckpoint, Stock, largest_difference
from megafp8.formats.megatron import args as megatron_args
from megafp8.formats.megatron.buckets import Buckets
from megafp8.formats.megatron.known_args import notes_on_unknown
from megafp8.formats.megatron.names import EMBEDDING, OUTPUT, WEIGHTS, State, logical_tensors, without_copies
from megafp8.formats.megatron.progress import saved_progress
from megafp8.formats.megatron.state import StateReader
from megafp8.formats.megatron.tokenizer import saved_tokenizer
from megafp8.formats.settings import Settings
from megafp8.tokenizer.tokenizers import Tokenizer

CHECKPOINT_VERSION = 3.0  # Megatron's latest. Its earlier changes of version reordered the rows of Q, K and V.


class MegatronCheckpoint(ForeignCheckpoint):
    def __init__(
        self,
        path: Path,
        format: str,
        args: Settings,
        common: dict[str, Any],
        state: State,
        buckets: Buckets | None = None,
        before_core: bool = False,
    ) -> None:
        """`common` is all that is not a model's tensor."""
        if (version := common.get("checkpoint_version", 0)) >= CHECKPOINT_VERSION + 1:
            raise UserError(
                f"{path} has checkpoint_version {version}, and this megafp8 reads up to {CHECKPOINT_VERSION}. "
                "Upgrade it."
            )
        self.path = path
        self.format = format
        self.args = args
        # The padding rows were trained and took part in the softmax, so they are vocabulary.
        rows = Stock(path, state.get(WEIGHTS, {})).take(EMBEDDING).shape[0]
        self.model = megatron_args.architecture(args, rows, before_core)
        self.dropouts = megatron_args.dropouts(args)
        state = {kind: without_copies(self.model, tensors) for kind, tensors in state.items()}
        weights = logical_tensors(path, self.model, state[WEIGHTS])
        self.tensors = dict(weights)  # The optimizer's state joins them.
        self.notes = notes_on_unknown(args)
        if version > CHECKPOINT_VERSION:
            self.notes += (f"its checkpoint_version is {version}, and it is read as {CHECKPOINT_VERSION}",)
        # The copies of a tied embedding on the first and last stages can drift apart, so this is no reason to refuse.
        copy = state[WEIGHTS].get(OUTPUT) if self.model.tied else None
        if copy and (difference := largest_difference(copy, self.tensors["embedding.weight"])):
            self.notes += (f"{OUTPUT} is not used, though up to {difference:.3g} from the tied embedding",)
        self.uses_muon = args.values.get("optimizer") in ("muon", "dist_muon")
        notes: list[str] = []
        self.progress = saved_progress(path, args, common, notes)
        self.notes += tuple(notes)
        if self.progress and common.get("optimizer"):
            reader = StateReader(path, args, self.model, state, weights)
            self._add_state(reader, common["optimizer"], buckets)

    def tokenizer(self) -> tuple[TokenizerConfig, Tokenizer] | None:
        return saved_tokenizer(self.args, self.path)

    def _add_state(self, reader: StateReader, optimizer: Any, buckets: Buckets | None) -> None:
        if isinstance(optimizer, dict):  # A chain has them by number, as when the experts have one of their own.
            optimizer = optimizer.get(0, optimizer)
        sharding = optimizer.get("param_state_sharding_type") if isinstance(optimizer, dict) else None
        is_distributed = bool(sharding or buckets) or self.args.switch("use_distributed_optimizer")
        state = {}
        if self.args.values.get("muon_scalar_optimizer" if self.uses_muon else "optimizer", "adam") == "adam":
            if not buckets:
                state = reader.named(is_distributed, self.uses_muon)
            elif not self.uses_muon:
                state = reader.from_buckets(buckets)
        self.tensors |= state
        self.has_state = bool(state)
        self.has_masters = f"{MASTER}/embedding.weight" in state
        if self.uses_muon:
            self.why_no_state = "Muon's is read only from torch_dist, beside Adam's moments in the weights' shapes"
        elif is_distributed and sharding not in ("dp_reshardable", "fully_reshardable"):
            self.why_no_state = (
                "of the distributed optimizer's forms, only dp_reshardable and fully_reshardable are read"
            )
        else:
            self.why_no_state = "it is not plain Adam's, with unscaled moments and whole masters"
