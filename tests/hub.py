"""A stand-in for the Hugging Face Hub and its client's cache."""

import fnmatch
import os
import shutil

from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError


class MockHub:
    """Serves the folder `model` under the name owner/model."""

    def __init__(self, folder, monkeypatch):
        self.model, self.cache = folder / "model", folder / "cache"
        self.model.mkdir()
        self.cache.mkdir()
        self.online = True
        monkeypatch.setattr("huggingface_hub.snapshot_download", self._snapshot_download)

    def fetched(self):
        return set(os.listdir(self.cache))

    def _snapshot_download(self, name, *, allow_patterns, tqdm_class):
        if name != "owner/model":
            raise LocalEntryNotFoundError(name)
        wanted = {file for pattern in allow_patterns for file in fnmatch.filter(os.listdir(self.model), pattern)}
        for file in wanted - self.fetched():
            if not self.online:
                raise IncompleteSnapshotError(file, snapshot_path=str(self.cache))
            shutil.copy(self.model / file, self.cache)
        return str(self.cache)
