"""`megafp8 train`: check the flags, start this node's ranks, and end with one message and their status."""

import os
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from megafp8.cli import pretrain, rank
from megafp8.cli.failures import Failure, report_failure
from megafp8.config import Config
from megafp8.config.checks import check_before_launch
from megafp8.config.limits import MAX_LOCAL_RANKS
from megafp8.errors import UserError
from megafp8.printable import escaped
from megafp8.stdio import write_log
from megafp8.training.guards.signals import ALWAYS, Signals

if TYPE_CHECKING:
    from megafp8.cli.ranks import Exit

SAME_FAILURE_SECONDS = 5  # A rank that dies later than this after the first was killed by the agent.


def main(argv: Sequence[str]) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("WORLD_SIZE", "1") != "1":
        pretrain.main(argv, parse=_config_of_a_rank)
        return
    with Signals() as signals:
        config, asked = _parsed(argv)
        signals.listen(config.control.exit_signal)
        # After the flags, so that a mistake in them does not wait for torch.
        import torch

        from megafp8.parallel.mpi import take_mpi_ranks, warn_if_alone_under_mpirun
        from megafp8.planner.named_model import model_values, with_model_read

        if config.parallel.use_mpi and take_mpi_ranks():
            _require_started(asked)
            _run_here(config, signals)
            return
        if config.unread_model:
            config = with_model_read(config, model_values(config.unread_model.name))
        gpus = 0 if config.compute.device == "cpu" else torch.cuda.device_count()
        count = _rank_count(config, asked, gpus)
        check_before_launch(config.replace(world_size=count, device="cuda" if gpus else "cpu"))
        if count == 1 or signals.received:  # A job that was told to stop says so, and needs no ranks for that.
            _run_here(config, signals)
        else:
            warn_if_alone_under_mpirun()
            _prepare_environment(threads=1 if gpus else max(1, torch.get_num_threads() // count))
            _launch(config, count, signals)


def _run_here(config: Config, signals: Signals) -> None:
    from megafp8.training.job import run_job

    run_job(config, signals)


def _parsed(argv: Sequence[str]) -> tuple[Config, int | None]:
    values = Config.parser("megafp8 train", "Train a GPT or Llama model, on ranks that this command starts.").read(argv)
    count = values.pop("nproc", None)
    return Config.from_values(values), count


def _config_of_a_rank(argv: Sequence[str]) -> Config:
    """Another launcher has started the ranks, and this process is one of them."""
    config, asked = _parsed(argv)
    _require_started(asked)
    return config


def _require_started(asked: int | None) -> None:
    started = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1")
    if asked and str(asked) != started:
        raise UserError(
            f"--nproc is {asked}, but this process is already one of {started} ranks that a launcher such as torchrun "
            "started. Drop --nproc, or run `megafp8 train` without that launcher and its WORLD_SIZE."
        )


def _rank_count(config: Config, asked: int | None, gpus: int) -> int:
    parallel = config.parallel
    if config.compute.device == "cuda" and not gpus:
        raise UserError("--device cuda was asked for, but torch sees no GPU. Try --device cpu.")
    count = asked or gpus or parallel.copy_ranks * parallel.pp
    if count > MAX_LOCAL_RANKS:
        raise UserError(
            f"The layout takes {count:,} ranks, over the limit of {MAX_LOCAL_RANKS} on one node. Shrink it."
        )
    if 0 < gpus < count and parallel.distributed_backend != "gloo":
        raise UserError(
            f"--nproc {count} is more than the {gpus} GPUs here, and NCCL needs a GPU for each rank. "
            f"Use --nproc {gpus}, or --distributed-backend gloo to share them."
        )
    return count


def _prepare_environment(threads: int) -> None:
    """The ranks import what this process would, and talk over loopback. A variable that the user has set stays."""
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def _launch(config: Config, count: int, signals: Signals) -> None:
    from megafp8.cli.ranks import Relay, run_ranks

    relay = Relay([*ALWAYS, config.control.exit_signal])
    with relay.installed(), tempfile.TemporaryDirectory(prefix="megafp8-") as name:
        if signals.received:
            relay.keep(signal.Signals[signals.received])
        folder = Path(name)
        rank.write_orders(config, folder)
        if exits := run_ranks(count, ["-P", "-u", "-m", rank.__name__, name], folder, relay):
            end_after(exits, rank.failures_left(folder))


def end_after(exits: "list[Exit]", left: dict[int, Failure]) -> NoReturn:
    """Once a rank has failed the others do too. Name only the cause, and exit with its status."""
    if any(each.status == 128 + signal.SIGINT for each in exits):
        raise KeyboardInterrupt
    causes = {number: failure for number, failure in left.items() if not failure.consequence}
    silent = sorted((each for each in exits if each.rank not in left), key=lambda each: (each.time, each.status))
    is_mistake = any(failure.status == 2 for failure in causes.values())
    died_first = bool(silent) and silent[0].time - min(each.time for each in exits) < SAME_FAILURE_SECONDS
    if silent and (not causes or (died_first and not is_mistake)):
        failure = _death(silent[0])
    else:
        number, failure = next(iter((causes or left).items()))
        if not failure.status:
            write_log(sys.stderr, escaped(failure.message))
            failure = Failure(f"Rank {number} ended with the exception above.", status=1)
    report_failure(failure._replace(own=True))
    sys.exit(failure.status)


def _death(ended: "Exit") -> Failure:
    """Of a rank that left no message. For a signal, the status is the one that a shell would give."""
    if ended.status > 0:
        return Failure(f"Rank {ended.rank} exited with status {ended.status}. See its lines above.", ended.status)
    number = -ended.status
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    advice = "Set PYTHONFAULTHANDLER=1 to see where, if it crashed."
    if number == signal.SIGKILL:
        advice = "If nobody did that, the host ran out of memory: give the job more, or start fewer ranks."
    return Failure(f"Rank {ended.rank} was killed by {name}. {advice}", 128 + number)
