"""The SLURM examples, run against stand-ins for sbatch, scancel and srun."""

import os
import signal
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
    "srun": 'exec "$@"',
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
        slurm = dict(SLURM_JOB_NUM_NODES="1", SLURMD_NODENAME="127.0.0.1", SLURM_ARRAY_JOB_ID="1")
        own = dict(PATH=f"{tools}:{os.environ['PATH']}", QUEUE=str(self.queue), MASTER_PORT=str(free_port()))
        self.environment = {**os.environ, **slurm, **own, "MASTER_ADDR": "127.0.0.1"}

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


@pytest.mark.slow
def test_the_warning_makes_a_real_job_save_and_leaves_its_successor_queued(corpus, tmp_path):
    cluster = Cluster(tmp_path, f'exec "{Path(sys.executable)}" -m torch.distributed.run "$@"')
    metrics = cluster.save / "metrics"
    cluster.submit("chain", *words(TINY, corpus, "--train-iters 20000 --metrics-file", metrics))
    with cluster.start_next() as job:
        wait_until(lambda: metrics.exists() and metrics.stat().st_size, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(100) == 0
    ((step, reason),) = events(cluster.save, "save")
    assert reason == "signal SIGUSR1" and saved_steps(cluster.save) == [step]
    assert [path.name for path in cluster.queue.iterdir()] == ["2"]
