"""Find the checkpoint that a path means, and recognise its format from its files."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NewType

from megafp8.checkpoint import manifest
from megafp8.checkpoint.folder import step_folder
from megafp8.checkpoint.generation import with_generation_of
from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.listing import Listing
from megafp8.checkpoint.native import NativeCheckpoint
from megafp8.checkpoint.trained_ids import as_trained
from megafp8.config import Config, TokenizerConfig
from megafp8.config.flags import flag_fields
from megafp8.console import Ranks
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.huggingface import reader as huggingface
from megafp8.formats.megatron.dist import open_torch_dist
from megafp8.formats.megatron.legacy import open_legacy
from megafp8.formats.meta import MetaCheckpoint
from megafp8.hub import Snapshot, is_hub_name
from megafp8.tokenizer import carried
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer

HubName = NewType("HubName", str)  # OWNER/NAME.

_Reader = Callable[[Path, Ranks | None, Config | None], Checkpoint]  # It gets the arguments of `open_folder`.

# Any one of these files marks a format, so that its reader can name whichever other is missing.
_FORMATS: dict[tuple[str, ...], _Reader] = {
    ("rank_00000.safetensors",): lambda path, ranks, flags: NativeCheckpoint(path, ranks),
    huggingface.WEIGHT_FILES: lambda path, ranks, flags: huggingface.HuggingFaceCheckpoint(path),
    ("consolidated.*.pth",): lambda path, ranks, flags: MetaCheckpoint(path),
    ("*.distcp", "common.pt"): lambda path, ranks, flags: open_torch_dist(path, flags),
    ("mp_rank_[0-9][0-9]/", "mp_rank_[0-9][0-9]_[0-9][0-9][0-9]*/"): lambda path, ranks, flags: open_legacy(path),
    # Last, since another program's folder may hold files of these names too.
    (manifest.NAME, "rank_*.safetensors"): lambda path, ranks, flags: NativeCheckpoint(path, ranks),
}


@dataclass(frozen=True)
class Place:
    """What a flag's path held when it was looked at. Only `of` touches the disk."""

    name: str
    listing: Listing
    real: Path  # With every link followed.
    inside: Path  # The real folder in which it has its name, though it may be a link to elsewhere.
    exists: bool = True
    is_file: bool = False
    is_checkpoint: bool = False  # One, as opposed to a folder of steps.
    is_hub_name: bool = False

    @classmethod
    def of(cls, name: str, histories: bool = True) -> "Place":
        path = Path(name).expanduser()
        try:
            return cls(
                name,
                Listing.of(path, histories),
                real=Path(os.path.realpath(path)),
                inside=Path(os.path.realpath(path.absolute().parent)),
                exists=path.exists(),
                is_file=path.is_file(),
                is_checkpoint=_reader(path) is not None,
                is_hub_name=is_hub_name(name),
            )
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None

    def offered(self, step: int | None, hub: bool) -> list[Path | HubName]:
        """The checkpoint, then any older ones to fall back on. Empty if there is none.

        With `hub`, a name that is no local path may be a model on the Hugging Face Hub.
        """
        path, on_hub = self.listing.root, hub and self.is_hub_name
        if self.is_file:
            raise UserError(f"{self.name} is a file. Give the folder of the checkpoint.")
        if found := self.listing.offered(step):
            return [*found]
        if step is not None and (on_hub or self.is_checkpoint) and path != step_folder(path.parent, step):
            raise UserError(
                f"--ckpt-step {step} chooses among a folder's steps, but {self.name} is one checkpoint. Drop it."
            )
        if on_hub:
            return [HubName(self.name)]
        return [path] if self.is_checkpoint else []

    def no_checkpoint(self, flag: str = "") -> UserError:
        if self.exists:
            state = "holds no checkpoint of megafp8, Megatron-LM, Hugging Face or Meta. Check the path"
        else:
            state = "does not exist. Check the path; a model on the Hugging Face Hub is named as OWNER/NAME"
        return UserError(f"{flag} {self.name} {state}.".strip())


def locate(name: str, step: int | None = None, hub: bool = True) -> list[Path]:
    """What `Place.offered` gives, with a model on the Hub downloaded."""
    offered = Place.of(name, histories=False).offered(step, hub)
    return [each if isinstance(each, Path) else fetch_whole(each).require([huggingface.CONFIG]) for each in offered]


def fetch_whole(name: str) -> Snapshot:
    """A model on the Hub, with its chat templates and its generation settings."""
    snapshot = huggingface.fetch_model(name)
    carried.gather(snapshot.find, snapshot.require([huggingface.CONFIG]))
    return snapshot


def open_folder(path: Path, ranks: Ranks | None = None, flags: Config | None = None) -> Checkpoint:
    """Open one of the paths that `locate` gave. Where all `ranks` do, they must then agree on the outcome.

    A run's `flags` give the architecture to a checkpoint that records none.
    """
    if reader := _reader(path):
        return reader(path, ranks, flags)
    if path.exists():
        raise DamagedCheckpoint(f"{path} holds no files of a checkpoint.")
    raise DamagedCheckpoint(f"{path} is missing.")


def open_checkpoint(name: str, step: int | None = None) -> Checkpoint:
    """The checkpoint at `name`, with no falling back."""
    if not (found := locate(name, step)):
        raise Place.of(name, histories=False).no_checkpoint()
    return open_folder(found[0])


def chosen_tokenizer(
    flags: TokenizerConfig, given: Collection[str], checkpoint: Checkpoint | None
) -> tuple[TokenizerConfig, Tokenizer] | None:
    """The one that the flags name, if any of them is among those `given`. Otherwise the checkpoint's, if it has one."""
    if any(field.name in given for field in flag_fields(TokenizerConfig) if field.name != "padded_vocab_size"):
        return flags, as_trained(checkpoint, flags, with_generation_of(checkpoint, build_tokenizer(flags)))
    return checkpoint.tokenizer() if checkpoint else None


def no_tokenizer(checkpoint: Checkpoint) -> UserError:
    return UserError(f"{checkpoint.path} has no tokenizer. Name one with --tokenizer-type and --tokenizer-model.")


def _reader(path: Path) -> _Reader | None:
    for marks, reader in _FORMATS.items():
        for mark in marks:
            if any(path.glob(mark)):
                return reader
    return None
