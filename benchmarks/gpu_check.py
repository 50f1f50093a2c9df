"""Build, test and time everything that needs a GPU, and end with one table. It needs no network and no installation.

python -m benchmarks.gpu_check [--list] [--only WORD ...] [--minutes 25] [--logs FOLDER]

Each stage is a process of its own, so a crash, a hang or a poisoned CUDA context costs only that stage.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
ATTENTION_TESTS, STEP_TESTS = "tests/kernels/attention/test_attention_backends.py", "tests/test_on_gpu.py"
KERNEL_TESTS = "tests/kernels/test_kernels.py::test_a_kernel_matches_its_definition"
HAS_CUDA = "from megafp8.kernels import _native; assert _native.cuda, 'the CUDA kernels were not built'"
DESCRIBE = """import sys, torch
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {sys.version.split()[0]}")
print(*torch.cuda.get_device_capability(), sep=".")"""
ONE_KERNEL = "import torch; torch.ones(1, device='cuda').item()"
MINUTES = 25  # For all the stages together.
GRACE_SECONDS = 5  # For a stage that is interrupted to say what it was doing. pytest prints its failures only then.
HEADLINE_STEPS = [("7B", "FP8"), ("7B", "BF16")]
OTHER_STEPS = [("1.5B", "FP8"), ("1.5B", "BF16"), ("1.5B", "transformers"), ("MoE", "FP8"), ("MoE", "BF16")]
OTHER_STEPS += [("7B", "recomputed"), ("7B", "offloaded"), ("1.5B", "Muon")]
RATE_GOALS = {"7B FP8": 23_000, "1.5B FP8": 80_000}  # On an H100 SXM.
RATIOS = [("7B FP8", "7B BF16", " (goal: 1.47)"), *((f"1.5B {p}", "1.5B transformers", "") for p in ("FP8", "BF16"))]
RATIOS += [("MoE FP8", "MoE BF16", ""), ("1.5B Muon", "1.5B FP8", "")]
RATIOS.append(("7B offloaded", "7B recomputed", " (goal: 0.85)"))
INTERRUPTED = threading.Event()  # The stages have sessions of their own, so Ctrl-C does not reach them.


class Stage(NamedTuple):
    name: str
    commands: Sequence[Sequence[str]]  # Run in turn, until one fails.
    seconds: float
    environment: tuple[tuple[str, str], ...] = ()
    probe: Sequence[str] = ()  # A command that runs none of our code. If it fails, the stage is skipped.


class Row(NamedTuple):
    name: str
    status: str  # "ok", "skipped" or "FAILED". A figure under its goal has not failed.
    text: str


def build_stage(capability: str) -> Stage:
    """Unless the objects for all cards are there already, it compiles only for this `capability`."""
    commands = [[PYTHON, "setup.py", "build_ext", "--inplace"], [PYTHON, "-c", HAS_CUDA]]
    return Stage("build", commands, 240, (("MEGAFP8_QUICK_ARCH", f"{capability}+PTX"),))


def phases(device: str) -> list[list[Stage]]:
    """What follows the build, the most telling first: whether a step is right, whether FP8 is faster, and the rest.

    The stages of one phase run side by side, and those that are timed run alone.
    """
    timing = [PYTHON, "-m", "benchmarks.gpu_timing", "--device", device]

    def timed(steps: Sequence[tuple[str, str]]) -> list[list[Stage]]:
        return [[Stage(f"time: {m} {t}", [[*timing, "step", "--model", m, "--trainer", t]], 180)] for m, t in steps]

    doctor = Stage("doctor", [[PYTHON, "-m", "megafp8", "doctor", "--device", device]], 150)
    return [
        [doctor, *core_tests()],
        *timed(HEADLINE_STEPS),
        [Stage("time: kernels", [[*timing, "kernels"]], 120)],
        feature_tests(),
        [sanitized("memcheck"), sanitized("racecheck")],
        *timed(OTHER_STEPS),
    ]


def tests_stage(name: str, *selection: str) -> Stage:
    return Stage(f"tests: {name}", [[*PYTEST, *selection]], 180)


def core_tests() -> list[Stage]:
    return [
        tests_stage("kernels", "tests/kernels", "--ignore", ATTENTION_TESTS),
        tests_stage("attention", ATTENTION_TESTS, "tests/inference/test_cache.py"),
        tests_stage("one rank", STEP_TESTS, "-k", "not two_ranks and not offload"),
        tests_stage("two ranks", STEP_TESTS, "-k", "two_ranks"),
    ]


def feature_tests() -> list[Stage]:
    """A file named test_FEATURE_on_gpu.py is a stage of its own."""
    stages = [
        tests_stage("offload", STEP_TESTS, "-k", "offload and not two_ranks"),
        tests_stage("staging, embedding", "tests/checkpoint/test_staging.py", "tests/model/test_embedding.py"),
    ]
    for path in sorted(ROOT.glob("tests/**/test_*_on_gpu.py")):
        if not path.is_relative_to(ROOT / "tests/kernels"):
            feature = path.name.removeprefix("test_").removesuffix("_on_gpu.py")
            stages.append(tests_stage(feature, str(path.relative_to(ROOT))))
    return stages


def sanitized(tool: str) -> Stage:
    """Only our kernels are watched. Without the allocator's cache, a tensor ends where its allocation does."""
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = f"--tool {tool} --error-exitcode 1 --report-api-errors no --kernel-name kns=megafp8".split()
    command, probe = [sanitizer, *options, *PYTEST, KERNEL_TESTS], [sanitizer, *options, PYTHON, "-c", ONE_KERNEL]
    return Stage(tool, [command], 150, (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),), probe)


def run_stage(stage: Stage, deadline: float, logs: Path) -> list[Row]:
    started, log = time.monotonic(), logs / (re.sub(r"[^\w.]+", "-", stage.name) + ".log")
    if INTERRUPTED.is_set():
        return [Row(stage.name, "FAILED", "interrupted")]
    if started >= deadline:
        return [Row(stage.name, "FAILED", "no time was left; raise --minutes")]
    deadline = min(deadline, started + stage.seconds)
    if stage.probe and (trouble := _run_commands(stage._replace(commands=[stage.probe]), deadline, log)):
        said = re.findall(r"^=* *(\w.*)", log.read_text(errors="replace"), re.MULTILINE)
        status = "FAILED" if trouble in ("interrupted", "ran out of time") else "skipped"
        return [Row(stage.name, status, "; ".join(["its tool does not work here", trouble, *said[:1]]))]
    trouble = _run_commands(stage, deadline, log)
    output, seconds = log.read_text(errors="replace"), time.monotonic() - started
    print(f"{stage.name}: {trouble or 'done'} after {seconds:.0f} s", file=sys.stderr, flush=True)
    rows = [Row(name, "ok", text) for name, text in re.findall(r"^RESULT (.+): (\d.*)$", output, re.MULTILINE)]
    # What pytest counted, and how a stage says that it does not apply.
    counts = re.findall(r"^=* ?(\d+ (?:failed|passed|skipped|deselected|error).*) in [\d.]+s", output, re.MULTILINE)
    skipped = re.findall(r"^SKIPPED (\w.*)", output, re.MULTILINE)
    if trouble:
        last = counts or re.findall(r"^[\w.]*(?:Error|: error)\b.*", output, re.MULTILINE) or [""]
        facts = [trouble, last[-1][:100], *_troubled_tests(output), f"see {log.name}"]
        return [*rows, Row(stage.name, "FAILED", "; ".join(filter(None, facts)))]
    if skipped or (counts and "passed" not in counts[-1]):
        return [Row(stage.name, "skipped", (skipped or counts)[-1])]
    return rows or [Row(stage.name, "ok", ", ".join([*counts[-1:], f"{seconds:.0f} s"]))]


def _troubled_tests(output: str) -> list[str]:
    """From pytest's line for each test: the first that failed, and the one that never ended."""
    lines = re.findall(r"^\S+\.py::(.+?)(?: (PASSED|FAILED|ERROR|SKIPPED|XFAIL)\b.*| *)$", output, re.MULTILINE)
    failed = [f"{name} failed" for name, verdict in lines if verdict in ("FAILED", "ERROR")]
    return [*failed[:1], *(f"it was in {name}" for name, verdict in lines[-1:] if not verdict)]


def _run_commands(stage: Stage, deadline: float, log: Path) -> str:
    """Empty if all went well."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", **dict(stage.environment)}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with open(log, "w") as file:
        for command in stage.commands:
            try:
                process = subprocess.Popen(
                    command, stdout=file, stderr=file, cwd=ROOT, env=environment, start_new_session=True
                )
            except OSError as error:
                return f"cannot run {command[0]}: {error.strerror}"
            try:
                while process.poll() is None:
                    if INTERRUPTED.wait(0.05) or time.monotonic() > deadline:
                        return "interrupted" if INTERRUPTED.is_set() else "ran out of time"
                if process.returncode:
                    return f"exit status {process.returncode}"
            finally:
                _end(process)
    return ""


def _end(process: subprocess.Popen) -> None:
    """Interrupt it if it still runs, and then kill it with its children, which might otherwise hold the card."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def with_goals(rows: Sequence[Row]) -> list[Row]:
    found = ((row.name, re.match(r"([\d,]+) tokens/s", row.text)) for row in rows)
    rates = {name: int(match[1].replace(",", "")) for name, match in found if match}
    shares = [
        Row(f"{name} / goal", "ok", f"{rates[name] / goal:.0%} of the {goal:,} tokens/s meant for an H100")
        for name, goal in RATE_GOALS.items()
        if name in rates
    ]
    ratios = [
        Row(f"{a} / {b}", "ok", f"{rates[a] / rates[b]:.2f}{goal}") for a, b, goal in RATIOS if {a, b} <= {*rates}
    ]
    return [*rows, *shares, *ratios]


def table(title: str, rows: Sequence[Row]) -> str:
    width = max(len(row.name) for row in rows)
    lines = [f"{name:{width}}  {status:7}  {text}" for name, status, text in rows]
    return "\n".join([title, "-" * len(title), *lines])


def run_phases(chosen: Sequence[Sequence[Stage]], deadline: float, logs: Path, title: str) -> list[Row]:
    """The table is written after each phase, so it is there even if this process is killed. A failed build ends all."""
    rows: list[Row] = []
    for phase in chosen:
        with ThreadPoolExecutor(len(phase)) as pool:
            rows += [row for found in pool.map(lambda stage: run_stage(stage, deadline, logs), phase) for row in found]
        (logs / "table.txt").write_text(table(title, with_goals(rows)) + "\n")
        if any(row[:2] == ("build", "FAILED") for row in rows):
            break
    return rows


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--minutes", type=float, default=MINUTES, help="for all stages; above the default, each one's limit grows too"
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="after the build, only stages with one of these words"
    )
    parser.add_argument("--list", action="store_true", help="name the chosen stages in their order, and run nothing")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-check")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at tiny sizes")
    args = parser.parse_args()
    chosen = [[s for s in phase if any(word in s.name for word in args.only)] for phase in phases(args.device)]
    if not any(chosen) and args.only != ["build"]:
        names = ", ".join(stage.name for phase in phases(args.device) for stage in phase)
        parser.error(f"--only names none of: build, {names}")
    if args.list:
        for phase in filter(None, chosen):
            print(", ".join(stage.name for stage in phase))
        return
    title, capability = "A rehearsal on the CPU: its figures mean nothing", "9.0"
    if args.device == "cuda":
        probe = subprocess.run([PYTHON, "-c", DESCRIBE], capture_output=True, text=True)
        if probe.returncode:
            reason = probe.stderr.strip().rpartition("\n")[2]
            parser.error(f"{PYTHON} finds no GPU ({reason}). Use a Python with a CUDA build of torch, or --device cpu.")
        title, capability = probe.stdout.strip().splitlines()[-2:]
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: INTERRUPTED.set())
    args.logs.mkdir(parents=True, exist_ok=True)
    scaled = [
        [stage._replace(seconds=stage.seconds * max(1, args.minutes / MINUTES)) for stage in phase]
        for phase in filter(None, [[build_stage(capability)], *chosen])
    ]
    rows = run_phases(scaled, started + 60 * args.minutes - 2 * GRACE_SECONDS, args.logs, title)
    print(f"\n{table(title, with_goals(rows))}\n\nThe logs are in {args.logs}.")
    sys.exit(any(row.status == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
