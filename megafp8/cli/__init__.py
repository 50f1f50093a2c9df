"""The `megafp8` command. Each subcommand is a module here with a `main(argv)`: parse, call, print."""

import importlib
import os
import sys
import time
from collections.abc import Callable, Sequence
from types import ModuleType

from megafp8.cli.failures import explained, report_failure
from megafp8.errors import UserError
from megafp8.stdio import Log, Output, Results, Summary, guarded_streams
from megafp8.version import VERSION

COMMANDS = {
    "train": "train a model, on ranks that it starts itself",
    "pretrain": "train a model in this process, or under torchrun; the same as pretrain_gpt.py",
    "preprocess": "turn text into a token dataset",
    "merge": "join token datasets into one",
    "samples": "print the samples that a run reads",
    "train-tokenizer": "train a SentencePiece tokenizer",
    "plan": "say whether a run fits in memory, and find a layout that does",
    "inspect": "describe or verify a checkpoint or a dataset",
    "convert": "export a checkpoint to Hugging Face or Megatron",
    "average": "take the mean of checkpoints",
    "eval": "score a checkpoint on text, tokens or tasks",
    "audit": "measure what FP8 does to a checkpoint, and say which flags would help",
    "generate": "continue a prompt from a checkpoint",
    "report": "turn metrics files into one HTML page",
    "doctor": "check the installation, the kernels and the network",
}
# These make files, and so go on if what they print cannot be written. What the others print is their result.
_OUTPUTS: dict[str, Output] = {
    "train": Log,
    "pretrain": Log,
    "preprocess": Summary,
    "merge": Summary,
    "train-tokenizer": Summary,
    "convert": Summary,
    "average": Summary,
    "report": Summary,
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    run(_dispatch, words, _OUTPUTS.get(words[0], Results) if words else Results)


def run(command: Callable[[Sequence[str]], None], argv: Sequence[str] | None = None, output: Output = Log) -> None:
    """Call a command. A mistake of the user's becomes one message and exit status 2."""
    with guarded_streams(output):
        try:
            try:
                command(sys.argv[1:] if argv is None else argv)
            finally:
                sys.stdout.flush()  # A short output fails only here.
        except KeyboardInterrupt:
            sys.exit(130)
        except Exception as error:
            if (failure := explained(error, trains=output is Log)) is None:
                raise
            report_failure(failure)
            exit_after_error(failure.status)


def exit_after_error(status: int) -> None:
    """The process groups stay open after an error, and torch 2.11 aborts if Python shuts down around them."""
    dist = sys.modules.get("torch.distributed")
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    if is_launched and dist and dist.is_initialized():
        time.sleep(0.5)  # For the other ranks to finish the exchange in which all agreed on the error.
        os._exit(status)
    sys.exit(status)


def module_of(command: str) -> ModuleType:
    """It has a `main`, and a `make_parser` unless the command takes only the training flags."""
    return importlib.import_module(f"megafp8.cli.{command.replace('-', '_')}")


def _dispatch(argv: Sequence[str]) -> None:
    usage = "usage: megafp8 COMMAND [--help]\n\n" + "\n".join(f"  {name:16} {job}" for name, job in COMMANDS.items())
    if not argv or argv[0] in ("-h", "--help"):
        print(usage)
    elif argv[0] == "--version":
        print(VERSION)
    elif argv[0] in COMMANDS:
        module_of(argv[0]).main(argv[1:])
    else:
        raise UserError(f"There is no command {argv[0]!r}.\n{usage}")
