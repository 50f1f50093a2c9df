"""What a start and a resume ask of storage, the Hub, the store and the network, as a job goes from 2 ranks to 8.

Each job is on two nodes. It starts from a model on the Hub with a cold cache of indices, saves, and is launched again.
The ranks join as they do under torchrun, through a store that is served outside them.
"""

import fcntl
import gc
import json
import os
import pickle
import sys
import traceback
import zlib
from collections import Counter
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait

import pytest
import tokenizers
import torch
import torch.distributed as dist

import megafp8.cli
import megafp8.hub
from tests.checkpoint.models import RUN
from tests.hub import NAME, MockHub
from tests.ranks import CONTEXT
from tests.runs import LLAMA, rows, train, words
from tests.stores import CountingStore

pytestmark = pytest.mark.slow

SIZES = 2, 4, 8
LAUNCHES = "start", "resume"
COUNTS = "stat calls", "checksummed bytes", "index names", "Hub requests", "store operations", "sockets"
FLAGS = f"""{RUN} --micro-batch-size 1 --global-batch-size 8 --exit-interval 1 --pretrained-checkpoint {NAME}
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model {NAME}"""


class Meter:
    """Counts for one rank, by wrapping the lowest calls that Python makes. The process ends with it, so none is undone.

    Whichever rank is first builds an index, while the others look for it as often as the machine's load decides. So
    the folder of indices is counted apart: the names that a rank looks at, and its checksums in and out of the lock.
    """

    def __init__(self, root):
        self._root = str(root)
        self._index_locks = set()
        self.begin()
        self._wrap(os, "stat", self._look)
        self._wrap(os, "lstat", self._look)
        self._wrap(os, "mkdir", partial(self._look, makes=True))
        self._wrap(dist, "destroy_process_group", self._count_sockets)
        flock, rendezvous = fcntl.flock, dist.rendezvous

        def noted_flock(file, operation):
            flock(file, operation)
            self._note_lock(file if isinstance(file, int) else file.fileno(), operation)

        def counted_rendezvous(*args, **keywords):
            store, rank, size = next(rendezvous(*args, **keywords))
            self._store = CountingStore(store)
            yield self._store, rank, size

        fcntl.flock, dist.rendezvous = noted_flock, counted_rendezvous
        # A rank writes a share of a checkpoint that shrinks with the job, which would hide the growth of the rest.
        readers = [module for name, module in sys.modules.items() if name.startswith("megafp8.")]
        for module in zlib, *readers:
            if callable(getattr(module, "crc32", None)) and not module.__name__.endswith("tensor_file"):
                self._wrap(module, "crc32", self._checksum)

    def begin(self):
        self._events = []  # Readers' threads add to it too, which a counter would not bear.
        self._index_names = set()

    def counts(self):
        counts = Counter({"index names": len(self._index_names)})
        for name, amount in self._events:
            counts[name] += amount
        # The watchdog looks at one key every few seconds, so a polled key counts once.
        operations = self._store.operations
        counts["store operations"] = operations.total() - operations["check"] + len(self._store.polled)
        return counts

    def _wrap(self, owner, name, before):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args, **keywords: (before(*args), real(*args, **keywords))[1])

    def _look(self, path, *_, makes=False):
        """All ranks try to make a save's folder, and all but the first then look at it. So the try counts instead."""
        callers = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        after_a_try = not makes and any(frame.f_code.co_name == "mkdir" for frame in callers)
        if any(frame.f_globals["__name__"] == "megafp8.data.cache" for frame in callers):
            self._index_names.update([str(path)] if str(path).endswith(".index") else [])
        elif str(path).startswith(self._root) and not after_a_try:
            self._events.append(("stat calls", 1))

    def _note_lock(self, descriptor, operation):
        if operation & fcntl.LOCK_UN:
            self._index_locks.discard(descriptor)
        elif "/indices/" in os.readlink(f"/proc/self/fd/{descriptor}"):
            self._index_locks.add(descriptor)

    def _checksum(self, data, *_):
        name = "checksummed bytes"
        if sys._getframe(2).f_globals["__name__"] == "megafp8.data.cache":
            name = "index bytes under the lock" if self._index_locks else "index bytes"
        self._events.append((name, memoryview(data).nbytes))

    def _count_sockets(self):
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(FileNotFoundError):  # The listing's own.
                self._events.append(("sockets", os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:")))


def rank_main(rank, size, port, address, root, folder, corpus):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    megafp8.hub._PARALLEL_DOWNLOADS = 1  # Threads race to make the cache's folders, and so look at them more or less.
    files = "--save", folder / "run", "--load", folder / "run", "--data-cache-path", folder / "indices"
    meter, counts = Meter(root), {}
    for launch in LAUNCHES:
        address.use(caller=f"{size}-{launch}-{rank}", node=f"node-{size}-{2 * rank // size}")
        gc.collect()  # Or a socket of the last launch may linger.
        meter.begin()
        train(FLAGS, corpus, *files, "--metrics-file", folder / "metrics")
        counts[launch] = meter.counts()
    (folder / f"counts{rank}").write_bytes(pickle.dumps(counts))


def run_job(size, hub, root, folder, corpus):
    """By launch, each rank's counts."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    arguments = size, store.port, hub.address, root, folder, corpus
    ranks = [CONTEXT.Process(target=rank_main, args=(rank, *arguments)) for rank in range(size)]
    try:
        for process in ranks:
            process.start()
        running = {process.sentinel: process for process in ranks}
        while running:
            ended = wait(list(running), timeout=300)
            assert ended, "the ranks are still running"
            for process in map(running.pop, ended):
                process.join()
                assert process.exitcode == 0
    finally:
        for process in ranks:
            process.kill()
            process.join()
    assert [row["iteration"] for row in rows(folder / "metrics")] == [1, 2]
    by_rank = [pickle.loads((folder / f"counts{rank}").read_bytes()) for rank in range(size)]
    requests = Counter(request.caller for request in hub.requests)
    for rank, counts in enumerate(by_rank):
        for launch in LAUNCHES:
            counts[launch]["Hub requests"] = requests[f"{size}-{launch}-{rank}"]
    return {launch: [counts[launch] for counts in by_rank] for launch in LAUNCHES}


def publish(folder, scratch, corpus):
    train(LLAMA, corpus, "--train-iters 1 --save", scratch)
    megafp8.cli.main(words("convert", scratch, folder, "--to hf"))
    vocabulary = tokenizers.models.WordLevel({f"w{token}": token for token in range(67)}, unk_token="w2")
    tokenizers.Tokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "w66"}))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {size: tmp_path_factory.mktemp(f"ranks{size}") for size in SIZES}


@pytest.fixture(scope="module")
def jobs(corpus, folders, tmp_path_factory):
    """By the job's size and the launch, each rank's counts."""
    with MockHub(tmp_path_factory.mktemp("hub")) as hub:
        publish(hub.model, tmp_path_factory.mktemp("source"), corpus)
        return {size: run_job(size, hub, tmp_path_factory.getbasetemp(), folders[size], corpus) for size in SIZES}


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("name", COUNTS)
def test_no_rank_but_the_first_does_more_than_the_logarithm_of_the_ranks(name, launch, jobs):
    """A logarithm gains the same at each doubling. A count in proportion to the ranks gains twice as much each time."""
    two, four, eight = (max(counts[name] for counts in jobs[size][launch][1:]) for size in SIZES)
    print(f"{name} of a {launch} at 2, 4 and 8 ranks: {two}, {four}, {eight}")
    assert eight - four <= max(0, four - two)


def test_the_meter_sees_every_kind_of_work(jobs):
    """Or the test above would hold of zeros."""
    seen = sum((jobs[8][launch][4] for launch in LAUNCHES), Counter())
    assert set(seen) >= {*COUNTS, "index bytes"}


@pytest.mark.parametrize("size", SIZES)
def test_only_one_rank_a_node_asks_the_hub(size, jobs):
    start, resume = (
        {r for r, counts in enumerate(jobs[size][launch]) if counts["Hub requests"]} for launch in LAUNCHES
    )
    assert start == {0, size // 2} and resume <= start


@pytest.mark.parametrize("size", SIZES)
def test_the_ranks_do_not_check_an_index_one_after_another(size, jobs, folders):
    """Under the lock the whole job goes through each index once, to store it. Outside it each rank does."""
    stored = sum(path.stat().st_size for path in (folders[size] / "indices").glob("*.index"))
    everyone = [counts for launch in LAUNCHES for counts in jobs[size][launch]]
    assert 0 < sum(counts["index bytes under the lock"] for counts in everyone) <= stored
    assert max(counts["index bytes"] for counts in everyone) <= stored
