"""Fetch a model's files from the Hugging Face Hub into the Hub client's cache.

A name is resolved to a commit once, so that all files are of one version. A file counts as absent only if the Hub has
said so, now or earlier. A request that it refuses is an error: a tokenizer that merely seems to lack its settings
would load, with other ids.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from megafp8.errors import UserError

_PARALLEL_DOWNLOADS = 8


class NotGiven(UserError):
    """Neither the Hub nor the cache gave a file. The message starts with the model's name."""


def is_hub_name(name: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: then it is a mistyped path, and must not become another's model."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


@dataclass
class Snapshot:
    """One commit of a model. Another process that is given it can `require` the same `files`."""

    model: str
    commit: str
    files: list[str] = field(default_factory=list)  # Those that were asked for and found.

    @classmethod
    def latest(cls, model: str, first_files: Sequence[str]) -> "Snapshot":
        """The head of `main`, or the cache's if the Hub does not answer. The model should have one of `first_files`."""
        from huggingface_hub import snapshot_download  # Slow to import, and only a name needs it.
        from huggingface_hub.utils import tqdm

        class NoBar(tqdm):
            def __init__(self, *arguments: object, **options: object) -> None:
                super().__init__(*arguments, **options | {"disable": True})

        with _explained(model, first_files[0]):
            try:
                folder = snapshot_download(model, allow_patterns=list(first_files), tqdm_class=NoBar)
            except OSError as error:
                if not hasattr(error, "snapshot_path"):
                    raise
                folder = error.snapshot_path  # The cache lacks one of the files, which `find` will judge.
        return cls(model, commit=Path(folder).name)

    def find(self, file: str) -> Path | None:
        """The file in the cache, or None if the model has none. What the cache knows costs no request."""
        from huggingface_hub import try_to_load_from_cache

        with _explained(self.model, file):
            cached = try_to_load_from_cache(self.model, file, revision=self.commit)
            path = self._download(file) if cached is None else cached
        if not isinstance(path, str):  # The cache has a mark of its own for a file that is known to be absent.
            return None
        if file not in self.files:
            self.files.append(file)
        return Path(path)

    def require(self, files: Sequence[str]) -> Path:
        """The commit's folder in the cache, with at least these files."""
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            paths = list(pool.map(self.find, files))
        for file, path in zip(files, paths, strict=True):
            if path is None:
                reason = "HF_HUB_OFFLINE is set, and the cache lacks it" if _offline() else "the model has no such file"
                raise _not_given(self.model, file, reason)
        assert paths[0]
        return paths[0].parents[files[0].count("/")]

    def _download(self, file: str) -> str | None:
        from huggingface_hub import HfApi, hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        if _offline():
            return None
        try:
            return hf_hub_download(self.model, file, revision=self.commit)
        except LocalEntryNotFoundError:
            # No clear answer. Mirrors give none for a file that does not exist, so the list of files decides.
            if file in HfApi().list_repo_files(self.model, revision=self.commit):
                raise
            return None
        except EntryNotFoundError:
            return None


def _offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


@contextlib.contextmanager
def _explained(model: str, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
        raise _not_given(model, file, _reason(error)) from None


def _reason(error: BaseException) -> str:
    """The client wraps what went wrong in an error that speaks only of its cache."""
    if _offline():
        return "HF_HUB_OFFLINE is set, and the cache lacks it"
    for each in filter(None, (error, error.__cause__)):
        if (response := getattr(each, "response", None)) is not None:
            return f"{type(each).__name__}, status {response.status_code}"
    return getattr(error, "strerror", None) or type(error.__cause__ or error).__name__


def _not_given(model: str, file: str, reason: str) -> NotGiven:
    return NotGiven(
        f"{model} does not exist here, and the Hugging Face Hub did not give its {file} ({reason}). "
        "Check the path or name, and the network; a gated model needs `hf auth login`. "
        "With HF_HUB_OFFLINE=1, only the cached files are used."
    )
