"""A job of two nodes, each in a network namespace of its own, joined by a virtual cable."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.reference import assert_tensors_close
from tests.runs import GPT, ROOT, layout, rows, stored_state, train, words


def ip(command):
    return subprocess.run(["ip", *command.split()], capture_output=True, text=True, check=True)


@pytest.fixture
def nodes():
    names = [f"megafp8-{os.getpid()}-{node}" for node in range(2)]
    if not shutil.which("ip"):
        pytest.skip("needs the ip command, from iproute2")
    try:
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make network namespaces: {error.stderr.strip()}")
        for node, name in enumerate(names):
            for command in (f"address add 10.0.0.{node + 1}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-netns {name} {command}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def launch(nodes, *flags):
    launcher = "-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr 10.0.0.1 --node-rank"
    commands = [
        words("ip netns exec", name, Path(sys.executable), launcher, node, ROOT / "pretrain_gpt.py", *flags)
        for node, name in enumerate(nodes)
    ]
    jobs = [subprocess.Popen(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "cable"}) for command in commands]
    try:
        assert [job.wait(timeout=400) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.terminate()
            job.wait()


@pytest.mark.slow
def test_two_nodes_train_save_and_resume_at_another_layout(nodes, corpus, tmp_path):
    flags, saved = (GPT, corpus, "--train-iters 6 --hidden-dropout 0.1 --adam-eps 1e-4"), tmp_path / "nodes"
    files = "--save", saved, "--load", saved, "--metrics-file", tmp_path / "metrics", "--exit-interval 3"
    launch(nodes, *flags, *files, layout(tp=2, sp=True, sharded=True))
    launch(nodes, *flags, *files, layout(tp=2, pp=2))
    assert [row["iteration"] for row in rows(tmp_path / "metrics")] == [1, 2, 3, 4, 5, 6]
    train(*flags, "--save", tmp_path / "alone")
    assert_tensors_close(stored_state(saved, moments=False), stored_state(tmp_path / "alone", moments=False))
