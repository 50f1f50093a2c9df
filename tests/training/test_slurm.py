"""The SLURM examples, run against stand-ins for sbatch, scancel and srun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megafp8.checkpoint.folder import saved_steps
from tests.runs import ROOT, free_port, words
from tests.training.faults import TINY, events, started, wait_until

STAND_INS = {
    "sbatch": 'printf "%s\\n" "$@" >"$QUEUE/$((SLURM_JOB_ID + 1))"; echo "$((SLURM_JOB_ID + 1));cluster"',
    "scancel": 'if [[ $1 == --state=PENDING && $2 == "$SLURM_ARRAY_JOB_ID" ]]; then rm -f "$QUEUE"/*; '
    'else rm "$QUEUE/$1"; fi',
    "srun": 'echo $$ >"$QUEUE/../task"; exec "$@"',
    "hostname": "echo 127.0.0.1",
}
# In torchrun's place. Each job takes one step, and the third is the last.
ADVANCE = """save=${!#}; printf "%s\\n" "$@" >"$save/arguments"; tracker=$save/latest_checkpointed_iteration.txt
step=$(($(cat "$tracker" 2>/dev/null || echo 0) + 1)); echo $step >"$tracker"; ((step < 3)) || touch "$save/DONE" """


class Cluster:
    """Its queue is a folder with a file for each job: the arguments to sbatch, one a line."""

    def __init__(self, folder, torchrun):
        self.queue, self.save, tools = folder / "queue", folder / "my run", folder / "bin"
        self.queue.mkdir()
        tools.mkdir()
        for name, text in {**STAND_INS, "torchrun": torchrun}.items():
            (tools / name).write_text(f"#!/bin/bash\n{text}\n")
            (tools / name).chmod(0o755)
        slurm = dict(SLURM_JOB_NUM_NODES="1", SLURMD_NODENAME="a label, and no address", SLURM_ARRAY_JOB_ID="1")
        own = dict(PATH=f"{tools}:{os.environ['PATH']}", QUEUE=str(self.queue), MASTER_PORT=str(free_port()))
        self.environment = {**os.environ, **slurm, **own, "MASTER_ADDR": ""}

    def submit(self, kind, *flags):
        for job in range(1, 10 if kind == "array" else 2):
            (self.queue / str(job)).write_text("\n".join([f"examples/slurm/{kind}.sbatch", str(self.save), *flags]))

    def start_next(self):
        path = min(self.queue.iterdir())
        arguments = path.read_text().splitlines()
        path.unlink()
        if arguments[0] == "--parsable":
            assert arguments[1] == f"--dependency=afterany:{int(path.name) - 1}"
            arguments = arguments[2:]
        return started(["bash", *arguments], cwd=ROOT, env={**self.environment, "SLURM_JOB_ID": path.name})

    def drain(self):
        """Each job's exit status."""
        statuses = []
        while any(self.queue.iterdir()):
            assert len(statuses) < 9
            with self.start_next() as job:
                statuses.append(job.wait(100))
        return statuses


@pytest.mark.parametrize("kind", ["chain", "array"])
def test_jobs_follow_one_another_until_the_run_is_done(kind, tmp_path):
    cluster = Cluster(tmp_path, ADVANCE)
    cluster.submit(kind, "--step-batch-size-schedule", "0:16 2B:32")
    assert cluster.drain() == [0, 0, 0]
    arguments, save = (cluster.save / "arguments").read_text().splitlines(), str(cluster.save)
    assert arguments[-7:] == [
        "pretrain_gpt.py",
        "--step-batch-size-schedule",
        "0:16 2B:32",
        "--save",
        save,
        "--load",
        save,
    ]
    cluster.submit(kind)
    assert cluster.drain() == [0] and (cluster.save / "latest_checkpointed_iteration.txt").read_text() == "3\n"


@pytest.mark.parametrize("kind", ["chain", "array"])
def test_three_jobs_that_save_nothing_end_the_series(kind, tmp_path):
    cluster = Cluster(tmp_path, "exit 1")
    cluster.submit(kind)
    assert cluster.drain() == [1, 1, 1, 0] and "saved nothing" in (cluster.save / "STOP").read_text()


def test_torchrun_gets_addresses_and_all_the_open_files_it_may_have(tmp_path):
    cluster = Cluster(tmp_path, f"[[ $(ulimit -Sn) == $(ulimit -Hn) ]] || exit 1; {ADVANCE}")
    command = ["bash", "-c", 'ulimit -Sn 200; exec bash examples/slurm/array.sbatch "$0"', cluster.save]
    subprocess.run(command, cwd=ROOT, env={**cluster.environment, "SLURM_JOB_ID": "1"}, check=True)
    arguments = " ".join((cluster.save / "arguments").read_text().splitlines())
    assert "--rdzv-endpoint 127.0.0.1:" in arguments and "--local-addr 127.0.0.1 " in arguments


def family(pid):
    """The process and all that descend from it."""
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()
    return [pid, *(descendant for child in children for descendant in family(int(child)))]


@pytest.mark.parametrize("sent", [signal.SIGUSR1, signal.SIGTERM])
def test_the_batch_script_passes_on_either_signal_as_the_one_that_srun_survives(sent, tmp_path):
    worker = """import pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signals := [signal.SIGUSR1, signal.SIGTERM])
pathlib.Path(sys.argv[1], "listens").touch()
pathlib.Path(sys.argv[1], "DONE").write_text(signal.Signals(signal.sigwait(signals)).name)"""
    cluster = Cluster(tmp_path, f"""{sys.executable} -c '{worker}' "${{!#}}"; exit""")
    cluster.submit("chain")
    with cluster.start_next() as job:
        wait_until((cluster.save / "listens").exists, job)
        job.send_signal(sent)
        assert job.wait(100) == 0
    assert (cluster.save / "DONE").read_text() == "SIGUSR1" and not any(cluster.queue.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["warning", "preemption"])
def test_a_real_job_saves_before_its_task_ends_and_leaves_its_successor_queued(cause, corpus, tmp_path):
    """SLURM sends its warning to the batch script. On preemption it sends SIGTERM to every process of the step."""
    cluster = Cluster(tmp_path, f'exec "{Path(sys.executable)}" -m torch.distributed.run "$@"')
    cluster.environment["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "0"  # Any save outlasts torchrun's patience.
    metrics = cluster.save / "metrics"
    cluster.submit("chain", *words(TINY, corpus, "--train-iters 20000 --metrics-file", metrics))
    with cluster.start_next() as job:
        wait_until(lambda: metrics.exists() and metrics.stat().st_size, job)
        if cause == "warning":
            job.send_signal(signal.SIGUSR1)
        else:
            for pid in family(int((tmp_path / "task").read_text())):
                os.kill(pid, signal.SIGTERM)
        assert job.wait(100) == 0
    ((step, reason),) = events(cluster.save, "save")
    assert reason == ("signal SIGUSR1" if cause == "warning" else "signal SIGTERM")
    assert saved_steps(cluster.save) == [step] and [path.name for path in cluster.queue.iterdir()] == ["2"]
