"""`megafp8 doctor`: check the installation, the kernels and, under torchrun, the network."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from megafp8.config import ParallelConfig
from megafp8.config.flags import Parser, build, flag
from megafp8.config.idle import idle_among, name_idle_flags
from megafp8.doctor.examination import examine_job
from megafp8.doctor.health import Finding, examine
from megafp8.doctor.roll_call import Absent, RollCall
from megafp8.errors import RunFailed
from megafp8.parallel.launch import pick_device


@dataclass(frozen=True)
class Options:
    """What to check."""

    device: str = flag("auto", "Where to check; auto takes a GPU if there is one.", choices=["auto", "cpu", "cuda"])
    distributed_backend: str | None = flag(
        None, "Collective library; NCCL on GPUs and gloo on the CPU if unset.", choices=["nccl", "gloo"]
    )
    timeout_seconds: float = flag(120.0, "How long a rank may take over one check.", at_least=0.1, below=1e6)
    message_megabytes: float = flag(64.0, "Size of the timed collectives.", at_least=0, below=4096)


def make_parser() -> Parser:
    parser = Parser("megafp8 doctor", "Check this installation. Under `torchrun -m megafp8 doctor`, the network too.")
    parser.add_section(Options)
    return parser


def main(argv: Sequence[str]) -> None:
    given = make_parser().read(argv)
    options = build(Options, given)
    size = int(os.environ.get("WORLD_SIZE", "1"))
    network = "distributed_backend timeout_seconds message_megabytes"
    name_idle_flags(idle_among(given, [(size == 1, "one process has no network to check", network)]))
    failures = _check_job(options, size) if size > 1 else _show(examine(pick_device(options.device)))
    if failures:
        raise RunFailed(f"{failures} of the checks failed. They are marked FAILED in the report.")


def _check_job(options: Options, size: int) -> int:
    # PyTorch's own time-outs come later than the roll call's, since they name no rank.
    minutes = 4 * options.timeout_seconds / 60 + 1
    config = ParallelConfig(
        distributed_backend=options.distributed_backend, distributed_timeout_minutes=minutes, world_size=size
    )
    roll = None
    try:
        roll = RollCall(rank=int(os.environ.get("RANK", "0")), size=size, seconds=options.timeout_seconds)
        findings = examine_job(roll, options.device, config, size_bytes=round(options.message_megabytes * 1e6))
        return roll.leave(speaks=roll.rank == 0, failures=_show(findings))
    except Absent as error:
        if error.speaks:
            print(f"megafp8: error: {error}", file=sys.stderr, flush=True)
        if roll:
            roll.leave(speaks=error.speaks)
        os._exit(error.status)


def _show(findings: Iterable[Finding]) -> int:
    """Print each distinct finding as it comes, and count the failures."""
    seen = set()
    for finding in findings:
        if finding not in seen:
            seen.add(finding)
            text = f"FAILED: {finding.text}" if finding.failed else finding.text
            print(textwrap.fill(f"{finding.topic:10} {text}", width=120, subsequent_indent=" " * 13), flush=True)
    return sum(finding.failed for finding in seen)
