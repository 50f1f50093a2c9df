"""A stand-in for the Hugging Face Hub on the loopback, which the real client talks to."""

import hashlib
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

NAME = "owner/model"


class Request(NamedTuple):
    caller: str
    path: str


@dataclass(frozen=True)
class Address:
    """Where a process finds the Hub and its node's cache. It can be sent to a rank."""

    url: str
    caches: Path

    def use(self, monkeypatch=None, caller="test", node="node0"):
        """Point this process's client there. Its requests are recorded under `caller`, and its retries do not wait."""
        from huggingface_hub import constants
        from huggingface_hub.utils import _http

        monkeypatch = monkeypatch or pytest.MonkeyPatch()
        endpoint = f"{self.url}/{caller}"
        settings = dict(
            ENDPOINT=endpoint,
            HUGGINGFACE_CO_URL_TEMPLATE=endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(self.caches / node),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        )
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None}))
        monkeypatch.setattr("socket.gethostname", lambda: node)
        monkeypatch.setenv("no_proxy", "127.0.0.1")


class MockHub:
    """Serves the folder `model` under the name owner/model. Each state of the folder that it has seen is a commit.

    `refusals` maps the end of a path to the status that it gets instead, or to None for a connection that breaks.
    """

    def __init__(self, folder):
        self.model = folder / "model"
        self.model.mkdir()
        self.requests = []
        self.refusals = {}
        self.after_request = lambda request: None
        self._commits = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.address = Address(f"http://127.0.0.1:{self._server.server_port}", folder / "caches")

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def cached(self, pattern="*", node="node0"):
        return list((self.address.caches / node).glob(f"*/snapshots/*/{pattern}"))

    def fetched(self):
        return {path.name for path in self.cached()}

    def answer(self, path):
        """The status, the headers and the body."""
        parts = path.removeprefix("api/models/").split("/")
        if "/".join(parts[:2]) != NAME:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        action, revision = parts[2:4]
        commit = self._head() if revision == "main" else revision
        files = self._commits[commit]
        if action == "revision":
            listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        elif action == "tree":
            listing = [dict(type="file", path=name, size=len(data), oid=_sha(data)) for name, data in files.items()]
        elif (data := files.get("/".join(parts[4:]))) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        else:
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{_sha(data)}"'}, data
        return 200, {}, json.dumps(listing).encode()

    def _head(self):
        paths = sorted(path for path in self.model.rglob("*") if path.is_file())
        files = {str(path.relative_to(self.model)): path.read_bytes() for path in paths}
        commit = _sha(repr(files).encode())
        self._commits[commit] = files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        request = Request(*unquote(urlsplit(self.path).path).split("/", 2)[1:])
        hub.requests.append(request)
        refusals = [(status, {}, b"") for end, status in hub.refusals.items() if request.path.endswith(end)]
        status, headers, body = refusals[0] if refusals else hub.answer(request.path)
        hub.after_request(request)
        if status is None:
            return
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _sha(data):
    return hashlib.sha1(data).hexdigest()
