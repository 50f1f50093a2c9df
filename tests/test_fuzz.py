"""The first cases of each fuzzing target find nothing, and the fuzzer sees each kind of finding."""

import itertools
import os
import signal
import time
from pathlib import Path

import pytest

from benchmarks import fuzz
from megafp8.errors import UserError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_mutated_files_are_read_or_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = itertools.islice(fuzz.cases(fuzz.TARGETS[name], seed=0), 15)
    assert [(data, outcome.cause) for _, data, outcome in cases if outcome.kind == "finding"] == []


def refuse_at_length():
    class Unshortened(UserError):
        __str__ = Exception.__str__

    raise Unshortened("x" * 20_000)


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: {}["key"], "KeyError"),
        (lambda: bytearray(2 * fuzz.CASE_BYTES), "MemoryError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (refuse_at_length, "a long message"),
        (lambda: "other", "another result"),
    ],
)
def test_findings_are_seen(read, cause):
    outcome = fuzz.tried(fuzz.Target(lambda: [Path()], read, exact=True), "clean")
    assert outcome.kind == "finding" and outcome.cause.startswith(cause)


def test_a_spin_and_a_wait_are_findings(monkeypatch):
    monkeypatch.setattr(fuzz, "CPU_SECONDS", 1)
    assert fuzz.tried(fuzz.Target(list, lambda: sum(itertools.count())), None).cause == "SIGXCPU"
    monkeypatch.setattr(fuzz, "WALL_SECONDS", 0.05)
    assert fuzz.tried(fuzz.Target(list, lambda: time.sleep(60)), None).cause == "no answer in 0.05 s"
