"""Run a function on several gloo ranks, started from a forkserver that has torch loaded already."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.rank_server"])


def run_ranks(count, function, *args, timeout=240):
    """Each rank's `function(*args)`, in rank order. If one raises, so does this, with the rank's traceback.

    `function` must be defined at the top of a module.
    """
    with tempfile.TemporaryDirectory() as folder:
        processes = start_ranks(count, folder, function, *args)
        running, deadline = {process.sentinel: process for process in processes}, time.monotonic() + timeout
        try:
            while running and not any(process.exitcode for process in processes):
                ended = wait(list(running), deadline - time.monotonic())
                assert ended, f"the ranks were still running after {timeout} s"
                for sentinel in ended:
                    running.pop(sentinel).join()
        finally:
            for process in processes:
                process.kill()
                process.join()
        if failures := sorted(Path(folder).glob("error*"), key=os.path.getmtime):
            error, trace = pickle.loads(failures[0].read_bytes())
            raise error from RuntimeError(f"on rank {failures[0].name[5:]}:\n{trace}")
        assert not any(process.exitcode for process in processes), [process.exitcode for process in processes]
        return [torch.load(Path(folder, f"result{rank}"), weights_only=False) for rank in range(count)]


def start_ranks(count, folder, function, *args):
    """The running processes, for tests that signal them. `folder` is a fresh one, for the rendezvous and results."""
    with contextlib.chdir(Path(__file__).parents[1]):  # Only from here does the server find the module to preload.
        forkserver.ensure_running()
    processes = [
        CONTEXT.Process(target=_rank, args=(rank, count, str(folder), os.getcwd(), function, args))
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    return processes


def _rank(rank, count, folder, cwd, function, args):
    os.chdir(cwd)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo", f"file://{folder}/store", timeout=timedelta(seconds=120), rank=rank, world_size=count
        )
        torch.save(function(*args), Path(folder, f"result{rank}"))
        dist.barrier()
    except BaseException as error:
        portable = error if isinstance(error, Exception) else AssertionError(repr(error))
        Path(folder, f"writing{rank}").write_bytes(pickle.dumps((portable, traceback.format_exc())))
        Path(folder, f"writing{rank}").rename(Path(folder, f"error{rank}"))
        os._exit(1)
    os._exit(0)
