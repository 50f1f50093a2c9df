"""`megafp8 doctor`, alone and on several loopback ranks, some of which fail."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import megafp8.cli
from megafp8.doctor import examination, health
from megafp8.doctor.roll_call import Absent, Answer, RollCall, _outcome
from megafp8.errors import UserError
from megafp8.kernels.backends import discovery
from megafp8.parallel import Group, Pending
from tests.kernels.attention.attention_stand_ins import hopper
from tests.ranks import CONTEXT
from tests.runs import ROOT, free_port, run_command, words
from tests.stores import CountingStore

FLAGS = "doctor --device cpu --message-megabytes 0.01"
COLLECTIVES = "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "all_to_all_uneven", "send"


def report(capsys):
    return re.sub(r"\n +", " ", capsys.readouterr().out)


def test_one_process_reports_versions_kernels_and_attention(capsys):
    megafp8.cli.main(words(FLAGS))
    out = report(capsys)
    assert f"torch {torch.__version__}" in out and "CPU" in out and "FAILED" not in out
    assert re.search("kernels +native, as defined: amax, .* adam", out)
    assert len(re.findall("^attention", out, re.MULTILINE)) == 3


def test_a_wrong_kernel_is_named_and_fails_the_command(capsys, monkeypatch):
    offers = [discovery.Offer("amax", "native", lambda x, largest: largest.fill_(1))]
    monkeypatch.setattr(discovery, "find", lambda device, norms: discovery.Backend(device, offers))
    with pytest.raises(SystemExit, match="1"):
        megafp8.cli.main(words(FLAGS))
    assert "FAILED: amax (native): 1 values differ" in report(capsys)


def test_on_a_gpu_each_library_is_listed_once_as_ready_or_with_its_reason(capsys):
    with hopper() as uninstall:
        uninstall("flash-attn 4")
        megafp8.cli.main(words(FLAGS))
    out = report(capsys)
    assert "documents: flash-attn 3, then flash-attn 2, then PyTorch flash\n" in out
    assert out.count("flash-attn 4 is not installed") == out.count("cuDNN cannot mask documents") == 1


@pytest.mark.slow
def test_under_torchrun_every_collective_is_tested_and_timed():
    launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 2"
    done = run_command(words(Path(sys.executable), launcher, "-m megafp8", FLAGS), cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("versions") == 1 and "2 ranks over gloo" in done.stdout
    assert all(re.search(f"{name} of 10.0 kB: .* ms, .*/s a rank", done.stdout) for name in COLLECTIVES)


def rank_main(rank, port, folder, fault):
    """One of three ranks, launched by environment variables alone. Rank 1 has the `fault`."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    for stream in 1, 2:
        os.dup2(log, stream)
    examination.examine = lambda device: [health.Finding("versions", "old" if rank == 1 else "new")]
    step, all_to_all = RollCall.step, Group.all_to_all
    stalls_in = {"is absent": "joining", "freezes": "testing all_gather"}.get(fault)

    def stalling_step(roll, name, work):
        if name == stalls_in:
            step(roll, "lining up", list)
            roll._seconds = 4  # Only here, so that a loaded machine fails no other step.
            if rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
        return step(roll, name, work)

    def refuse(device):
        raise UserError("The flags are wrong.")

    RollCall.step = stalling_step
    if rank == 1 and fault == "corrupts":
        Group.all_to_all = lambda group, x: Pending(all_to_all(group, x).wait().flip(0))
    if rank == 1 and fault == "is misconfigured":
        examination.examine = refuse
    megafp8.cli.main(words(FLAGS))


def job(folder, fault):
    """The exit status of ranks 0 and 2, and what each printed."""
    port = free_port()
    processes = [CONTEXT.Process(target=rank_main, args=(rank, port, folder, fault)) for rank in range(3)]
    try:
        for process in processes:
            process.start()
        for process in processes[::2]:
            process.join(120)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [process.exitcode for process in processes[::2]], [(folder / f"{rank}.log").read_text() for rank in (0, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (None, 0, r"new \(ranks 0, 2\)\nversions +old \(rank 1\)"),
        ("is absent", 1, "error: While joining: rank 1 did not answer.\n"),
        ("freezes", 1, "While testing all_gather: ranks 0, 2 still waited after 4 s; rank 1 did not answer.\n"),
        ("corrupts", 1, r"FAILED: all_to_all gave wrong values \(rank 1\)"),
        ("is misconfigured", 2, "rank 1 stopped: The flags are wrong.\n"),
    ],
)
def test_the_rank_at_fault_is_named_once(tmp_path, fault, status, message):
    statuses, (first, last) = job(tmp_path, fault)
    assert statuses == [status] * 2, first + last
    assert re.search(message, first), first
    assert "megafp8" not in last and "Traceback" not in first + last


def test_a_world_without_an_address_is_a_mistake(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(SystemExit, match="2"):
        megafp8.cli.main(words(FLAGS))
    assert "Launch with torchrun" in capsys.readouterr().err


def roll_calls(size, ranks, seconds, monkeypatch):
    """One step of these ranks, as threads on one store. For each, its results or its error, and its store."""
    shared = dist.HashStore()
    stores = [CountingStore(shared) for _ in ranks]
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "1")
    unused = iter(stores)
    monkeypatch.setattr(dist, "TCPStore", lambda *_, **__: next(unused))
    rolls = [RollCall(rank, size, seconds) for rank in ranks]
    with ThreadPoolExecutor(len(rolls)) as pool:
        steps = [pool.submit(roll.step, "joining", lambda roll=roll: roll.rank) for roll in rolls]
    return [step.exception() or step.result() for step in steps], stores


def test_a_rank_asks_the_store_for_no_more_in_a_large_job(monkeypatch):
    results, stores = roll_calls(64, range(64), 100, monkeypatch)
    assert results == [list(range(64))] + [[]] * 63
    assert all(store.operations.total() - store.operations["check"] <= 7 for store in stores)
    assert set().union(*(store.polled for store in stores)) == {"megafp8/doctor/0/joining/outcome"}


def test_without_rank_0_the_lowest_rank_that_is_there_speaks(monkeypatch):
    errors, _ = roll_calls(8, [2, 3, 4], 1, monkeypatch)
    assert all(isinstance(error, Absent) for error in errors)
    assert {str(error) for error in errors} == {"While joining: ranks 0-1, 5-7 did not answer."}
    assert [error.speaks for error in errors] == [True, False, False]


def test_the_errors_of_a_dead_rank_s_peers_do_not_hide_it():
    answers = {rank: Answer(trouble=f"met RuntimeError: port {rank} was closed") for rank in range(4095)}
    text = _outcome(answers, 4096).troubles
    assert text.startswith("rank 4095 did not answer; rank 0 met") and len(text) < 500
