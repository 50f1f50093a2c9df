"""Find the checkpoint that a path means, and recognise its format from its files."""

from collections.abc import Callable, Collection
from pathlib import Path

from megafp8.checkpoint import folder, manifest
from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.native import NativeCheckpoint
from megafp8.config import TokenizerConfig
from megafp8.config.flags import flag_fields
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.huggingface import reader as huggingface
from megafp8.formats.megatron.dist import open_torch_dist
from megafp8.formats.megatron.legacy import open_legacy
from megafp8.formats.meta import MetaCheckpoint
from megafp8.hub import is_hub_name
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer

# Any one of these files marks a format, so that its reader can name whichever other is missing.
_FORMATS: list[tuple[tuple[str, ...], Callable[[Path], Checkpoint]]] = [
    (("rank_00000.safetensors",), NativeCheckpoint),
    ((*huggingface.WEIGHTS, "model-*.safetensors", "pytorch_model-*.bin"), huggingface.HuggingFaceCheckpoint),
    (("consolidated.*.pth",), MetaCheckpoint),
    (("*.distcp", "common.pt"), open_torch_dist),
    (("mp_rank_[0-9][0-9]/", "mp_rank_[0-9][0-9]_[0-9][0-9][0-9]*/"), open_legacy),
    ((manifest.NAME, "rank_*.safetensors"), NativeCheckpoint),
]


def locate(name: str, step: int | None = None, hub: bool = True) -> list[Path]:
    """The checkpoint at `name`, then any older ones to fall back on. Empty if there is none.

    With `hub`, a name that is no local path may be a model on the Hugging Face Hub, which is then downloaded.
    """
    path = Path(name).expanduser()
    try:
        if path.is_file():
            raise UserError(f"{name} is a file. Give the folder of the checkpoint.")
        if found := folder.candidates(path, step):
            return found
        on_hub = hub and is_hub_name(name)
        recognised = _reader(path) is not None
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    if step is not None and (on_hub or recognised) and path != folder.step_folder(path.parent, step):
        raise UserError(f"--ckpt-step {step} chooses among a folder's steps, but {name} is one checkpoint. Drop it.")
    if on_hub:
        return [huggingface.download(name)]
    return [path] if recognised else []


def open_folder(path: Path) -> Checkpoint:
    """Open one of the paths that `locate` gave."""
    if reader := _reader(path):
        return reader(path)
    if path.exists():
        raise DamagedCheckpoint(f"{path} holds no files of a checkpoint.")
    raise DamagedCheckpoint(f"{path} is missing.")


def open_checkpoint(name: str, step: int | None = None) -> Checkpoint:
    """The checkpoint at `name`, with no falling back."""
    if not (found := locate(name, step)):
        raise no_checkpoint(name)
    return open_folder(found[0])


def chosen_tokenizer(
    flags: TokenizerConfig, given: Collection[str], checkpoint: Checkpoint | None
) -> tuple[TokenizerConfig, Tokenizer] | None:
    """The one that the flags name, if any of them is among those `given`. Otherwise the checkpoint's, if it has one."""
    if any(field.name in given for field in flag_fields(TokenizerConfig) if field.name != "padded_vocab_size"):
        return flags, build_tokenizer(flags)
    return checkpoint.tokenizer() if checkpoint else None


def no_checkpoint(name: str, flag: str = "") -> UserError:
    if Path(name).expanduser().exists():
        state = "holds no checkpoint of megafp8, Megatron-LM, Hugging Face or Meta. Check the path"
    else:
        state = "does not exist. Check the path; a model on the Hugging Face Hub is named as OWNER/NAME"
    return UserError(f"{flag} {name} {state}.".strip())


def no_tokenizer(checkpoint: Checkpoint) -> UserError:
    return UserError(f"{checkpoint.path} has no tokenizer. Name one with --tokenizer-type and --tokenizer-model.")


def _reader(path: Path) -> Callable[[Path], Checkpoint] | None:
    for marks, reader in _FORMATS:
        for mark in marks:
            if any(path.glob(mark)):
                return reader
    return None
