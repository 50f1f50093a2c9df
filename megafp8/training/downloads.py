"""Fetch a model or a tokenizer from the Hugging Face Hub for a whole job, within the Hub's quota of requests.

Rank 0 alone resolves a name, so all ranks get one version of the files, whatever happens upstream meanwhile.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from megafp8.config import Config
from megafp8.formats.detect import fetch_whole
from megafp8.parallel.control import Control
from megafp8.tokenizer import huggingface
from megafp8.tokenizer.tokenizers import fetch_from_hub

T = TypeVar("T")
_BEAT_SECONDS = 5


def fetch_checkpoint(name: str, control: Control) -> Path:
    """This node's folder of the Hub's model `name`. All ranks call this together, and all raise if one fails.

    Rank 0 downloads first, so where the nodes share a cache, no other rank sends a request. Otherwise one on each does.
    """
    snapshot = control.from_first(_patiently(lambda: fetch_whole(name), control, here=control.rank == 0))
    assert snapshot
    files = list(snapshot.files)
    nodes = control.gather(socket.gethostname())
    first_of_node = nodes.index(nodes[control.rank]) == control.rank
    _patiently(lambda: snapshot.require(files), control, here=first_of_node)
    folder = _patiently(lambda: snapshot.require(files), control, here=True)  # From the cache.
    assert folder
    return folder


@contextlib.contextmanager
def fetched_tokenizer(config: Config, control: Control) -> Iterator[None]:
    """In the block, building the flags' tokenizer asks the Hub nothing. All ranks enter it together.

    A tokenizer is small, so rank 0 sends the files themselves.
    """
    files_by_name = _patiently(lambda: fetch_from_hub(config.tokenizer), control, here=control.rank == 0)
    with huggingface.provided(control.from_first(files_by_name or {})):
        yield


def _patiently(work: Callable[[], T], control: Control, here: bool) -> T | None:
    """Do `work` on the ranks where `here` is true, while the others wait.

    A download can outlast the timeout of a collective. So it runs on a thread, and the ranks meet every few seconds.
    """
    if control.size == 1:
        return work()
    with ThreadPoolExecutor(max_workers=1) as pool:
        tasks = [pool.submit(work)] if here else []
        while control.any(bool(wait(tasks, timeout=_BEAT_SECONDS).not_done)):
            pass
    with control.agreed():
        result = tasks[0].result() if here else None
    return result
