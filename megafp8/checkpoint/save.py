"""Save atomically: every rank writes and syncs its file, then rank 0 publishes them all with one rename."""

import dataclasses
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from megafp8.checkpoint import manifest
from megafp8.checkpoint.contents import OwnedBox, owned_boxes
from megafp8.checkpoint.extensions import record_of
from megafp8.checkpoint.folder import ABANDONED, TRACKER, renamed, step_folder
from megafp8.checkpoint.history import History
from megafp8.checkpoint.interface import Progress
from megafp8.checkpoint.reading import crc32
from megafp8.checkpoint.staging import Staging
from megafp8.checkpoint.tensor_file import DTYPE_NAMES, write_tensors
from megafp8.config import Config
from megafp8.console import warn_alone
from megafp8.errors import UserError
from megafp8.files import SCRATCH, sync_folder, write_synced
from megafp8.model import GPT
from megafp8.optim import Optimizer
from megafp8.parallel import Grid


class _Written(NamedTuple):
    file: str
    size: int
    tensors: dict[str, dict[str, Any]]


class _Save(NamedTuple):
    history: History
    scratch: Path
    settings: dict[str, Any]
    written: Future[_Written]


class Saver:
    """All ranks call each method together. A failed save raises on all of them, and leaves the folder as it was."""

    def __init__(
        self, root: Path, config: Config, grid: Grid, tokenizer_files: dict[str, bytes], flags: dict[str, Any]
    ) -> None:
        self.root, self._config, self._grid, self._flags = root, config, grid, flags
        self._tokenizer_files = tokenizer_files
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._staging: Staging | None = None
        self._pending: _Save | None = None

    @property
    def writing(self) -> bool:
        """Whether this rank would keep `finish` waiting."""
        return self._pending is not None and not self._pending.written.done()

    def begin(self, model: GPT, optimizer: Optimizer, progress: Progress, history: History, background: bool) -> None:
        """Write this rank's state. In the `background`, that is a copy on the host, and training may go on."""
        assert self._pending is None
        config, grid = self._config, self._grid
        scratch = self.root / f"{SCRATCH}{progress.iteration}-{grid.control.from_first(os.urandom(4).hex())}"
        with_state = not config.checkpoint.no_save_optim
        record = record_of(config)
        settings: dict[str, Any] = {
            "history": dataclasses.asdict(history),
            "flags": self._flags,
            "model": dataclasses.asdict(config.model),
            "tokenizer": dataclasses.asdict(config.tokenizer),
            "progress": dataclasses.asdict(progress),
            "layout": {axis: getattr(grid, axis).size for axis in manifest.axes(config.model)},
            "has_moments": with_state,
            "extension": dataclasses.asdict(record) if record else None,
        }
        parts = list(owned_boxes(model, optimizer, grid, with_state, values=False))
        tensors: Iterable[Tensor] = (
            part.tensor for part in owned_boxes(model, optimizer, grid, with_state, values=True)
        )
        path = scratch / _rank_file(grid.world.rank)
        if background:
            self._staging = self._staging or Staging(optimizer.device)
            written = self._writer.submit(_write, path, parts, self._staging.copies(tensors))
        else:  # On this thread, whose device and stream the copies need.
            written = Future()
            try:
                written.set_result(_write(path, parts, tensors))
            except OSError as error:
                written.set_exception(error)
        self._pending = _Save(history, scratch, settings, written)

    def finish(self) -> int:
        """Publish the pending save, and return its iteration."""
        assert self._pending is not None
        save, self._pending, control = self._pending, None, self._grid.control
        with self._guarded(save):
            written = save.written.result()
        everyone = control.gather_on_first(written)
        with self._guarded(save):
            if control.rank == 0:
                self._publish(save, everyone)
        return save.history.step

    @contextmanager
    def _guarded(self, save: _Save) -> Iterator[None]:
        try:
            with self._grid.control.agreed():
                try:
                    yield
                except OSError as error:
                    raise UserError(
                        f"Cannot save step {save.history.step} in {self.root}: {error.strerror or error}. Earlier "
                        "checkpoints are intact. Free some space or mend the folder, then launch again."
                    ) from error
        except UserError:
            shutil.rmtree(save.scratch, ignore_errors=True)
            raise

    def _publish(self, save: _Save, everyone: list[_Written]) -> None:
        _seal(save.scratch, save.settings, everyone, self._tokenizer_files)
        tracker = save.scratch.with_name(f"{save.scratch.name}.txt")
        write_synced(tracker, str(save.history.step).encode())
        final = step_folder(self.root, save.history.step)
        if os.path.lexists(final):  # Another program's, or one that was put here while the run went on.
            warn_alone(f"{final} was in the way, and is now {renamed(final, ABANDONED)}.")
        save.scratch.rename(final)
        tracker.replace(self.root / TRACKER)
        sync_folder(self.root)


def save_alone(
    folder: Path,
    parts: list[OwnedBox],
    tensors: Iterable[Tensor],
    settings: dict[str, Any],
    tokenizer_files: dict[str, bytes],
) -> None:
    """Write a whole checkpoint from one process. To publish the folder is left to the caller."""
    _seal(folder, settings, [_write(folder / _rank_file(0), parts, tensors)], tokenizer_files)


def _rank_file(rank: int) -> str:
    return f"rank_{rank:05d}.safetensors"


def _seal(folder: Path, settings: dict[str, Any], everyone: list[_Written], tokenizer_files: dict[str, bytes]) -> None:
    """Make a checkpoint of a folder that holds every rank's file: add the tokenizer and the manifest, and sync it."""
    tensors: dict[str, dict[str, Any]] = {}
    for written in everyone:
        for name, tensor in written.tensors.items():
            tensors.setdefault(name, {**tensor, "boxes": []})["boxes"] += tensor["boxes"]
    for name, tensor in tensors.items():
        stored = sum(math.prod(manifest.Stored(*box).size) for box in tensor["boxes"])
        assert stored == math.prod(tensor["shape"]), f"the ranks' boxes do not cover {name}"
    extras = {f"{manifest.TOKENIZER}/{name}": data for name, data in tokenizer_files.items()}
    (folder / manifest.TOKENIZER).mkdir()
    for name, data in extras.items():
        write_synced(folder / name, data)
    files = {written.file: written.size for written in everyone}
    files |= {name: len(data) for name, data in extras.items()}
    checksums = {name: crc32(data) for name, data in extras.items()}
    content = {**settings, "files": files, "tokenizer_crc32": checksums, "tensors": tensors}
    write_synced(folder / manifest.NAME, manifest.encode(content))
    write_synced(folder / manifest.HISTORY, manifest.encode_history(History(**settings["history"])))
    sync_folder(folder / manifest.TOKENIZER)
    sync_folder(folder)


def _write(path: Path, parts: list[OwnedBox], tensors: Iterable[Tensor]) -> _Written:
    """One rank's file. `parts` give only the places and types, and `tensors` their values in the same order."""
    path.parent.mkdir(exist_ok=True)
    layout = [(f"{part.name}@{','.join(map(str, part.box.start))}", part.tensor.dtype, part.box.size) for part in parts]
    described: dict[str, dict[str, Any]] = {}
    for part, (offset, checksum) in zip(parts, write_tensors(path, layout, tensors), strict=True):
        tensor = described.setdefault(part.name, dict(shape=part.shape, dtype=DTYPE_NAMES[part.tensor.dtype], boxes=[]))
        tensor["boxes"].append(manifest.Stored(path.name, offset, list(part.box.start), list(part.box.size), checksum))
        if part.pieces is not None:
            tensor["pieces"] = part.pieces
    return _Written(path.name, path.stat().st_size, described)
