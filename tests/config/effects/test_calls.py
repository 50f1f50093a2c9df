"""The flags whose effect needs ranks, a GPU or another program. Where that is lacking, its calls are watched."""

import contextlib
import io
import os
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist

from megafp8.cli import doctor
from megafp8.inference.network import Network
from megafp8.parallel import launch
from megafp8.training.guards import stragglers
from megafp8.training.logs.reporter import Reporter, StepFacts
from tests import engines
from tests.ranks import run_ranks
from tests.runs import GPT, config, train, words

RUN = f"{GPT} --num-layers 1 --mock-data --kernels reference"
PROFILE = "--profile --profile-step-start 0 --profile-step-end 1 --profile-dir"


def logs_of(*runs):
    stragglers.TIMED_EVERY, stragglers.SAMPLES = 2, 1  # So that three steps are enough for a verdict.
    logs = []
    for flags in runs:
        with contextlib.redirect_stdout(io.StringIO()) as log:
            train(RUN, *flags)
        logs.append(log.getvalue())
    return logs


@pytest.mark.slow
def test_the_busiest_rank_is_logged_and_a_chosen_one_is_traced(tmp_path):
    _, (plain, asked) = run_ranks(2, logs_of, [], ["--log-straggler --profile-ranks 1", PROFILE, tmp_path])
    assert "busy time of a step: least rank" in asked and "busy time" not in plain
    assert os.listdir(tmp_path) == ["trace_step1_rank1.json"]


@pytest.mark.parametrize(("flag", "traces"), [("", 0), ("--use-pytorch-profiler", 1)])
def test_under_nsight_systems_a_trace_is_written_only_on_request(flag, traces, tmp_path, monkeypatch):
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    train(RUN, "--train-iters 1", flag, PROFILE, tmp_path)
    assert len(os.listdir(tmp_path)) == traces


@pytest.mark.parametrize(("flag", "figures"), [("", []), ("--log-memory-to-tensorboard", [1, 2, 3])])
def test_the_gpu_allocator_s_figures_are_drawn_on_request(flag, figures, monkeypatch):
    run = engines.build(RUN, flag)
    facts = StepFacts(engines.step(run), run.schedule.at(0), samples=4, loss_scale=1.0)
    with Reporter(run) as reporter:
        reporter.metrics = MagicMock()
        monkeypatch.setattr(run.engine, "runtime", SimpleNamespace(device=torch.device("cuda")))
        for size, name in enumerate(("memory_reserved", "memory_allocated", "max_memory_allocated"), start=1):
            monkeypatch.setattr(torch.cuda, name, lambda device, size=size: size)
        reporter.step(facts, seconds=1.0, applied=True)
    series = reporter.metrics.scalars.call_args.args[0]
    assert [series[tag] for tag in series if tag.startswith("mem-")] == figures


@pytest.mark.parametrize(
    ("flag", "backend", "minutes"),
    [("", "nccl", 10), ("--distributed-backend gloo", "gloo", 10), ("--distributed-timeout-minutes 3", "nccl", 3)],
)
def test_ranks_on_gpus_connect_as_the_flags_say(flag, backend, minutes, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "2"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(MagicMock(), 1, 2)]))
    monkeypatch.setattr(dist, "PrefixStore", MagicMock())
    monkeypatch.setattr(dist, "init_process_group", start := MagicMock())
    with launch.connected(config(flag).parallel, torch.device("cuda")):
        assert (start.call_args.args[0], start.call_args.kwargs["timeout"]) == (backend, timedelta(minutes=minutes))


def test_the_doctor_checks_a_job_as_its_options_say(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(doctor, "RollCall", roll_call := MagicMock(**{"return_value.leave.return_value": 0}))
    monkeypatch.setattr(doctor, "examine_job", examine := MagicMock())
    doctor.main(words("--distributed-backend gloo --timeout-seconds 7 --message-megabytes 2"))
    assert roll_call.call_args.kwargs["seconds"] == 7 and examine.call_args.kwargs["size_bytes"] == 2_000_000
    assert examine.call_args.args[2].distributed_backend == "gloo"


@pytest.mark.parametrize(("flag", "passes"), [("--batch-size 4", [4]), ("--batch-size 2", [2, 2])])
def test_eval_takes_so_many_sequences_in_a_pass(outcome, flag, passes, monkeypatch):
    states, seen = Network.states, []
    monkeypatch.setattr(Network, "states", lambda self, tokens: seen.append(len(tokens)) or states(self, tokens))
    outcome("eval ../model --data-path ../b/ids --limit 1 --seq-length 13", flag)
    assert seen == passes
