"""The share of a step that goes to the guards, the stop requests and the log: all that is not the engine or the data.

python benchmarks/guards.py [FLAGS]    # FLAGS override those below; under torchrun, give a --save that is new
"""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import megafp8
from megafp8.engine import Engine
from megafp8.training.guards.stopping import Requests
from megafp8.training.trainer import Trainer

WARM_STEPS, STEPS = 130, 100  # The spike guard's window is full before the clock starts.
FLAGS = f"""--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --micro-batch-size 4 --lr 1e-3
    --bf16 --fp8-format hybrid --tokenizer-type NullTokenizer --vocab-size 2048 --mock-data --eval-iters 0
    --train-iters {WARM_STEPS + STEPS + 1} --log-interval 100 --spike-action rollback --stall-timeout-seconds 480"""
GOAL = 0.01
seconds: Counter[str] = Counter()


@contextlib.contextmanager
def timed(kind: str, owner: type, name: str) -> Iterator[None]:
    original = getattr(owner, name)

    def wrapper(*args: Any) -> Any:
        start = time.perf_counter()
        result = original(*args)
        seconds[kind] += time.perf_counter() - start
        return result

    with mock.patch.object(owner, name, wrapper):
        yield


def clocks() -> Counter[str]:
    threads = [thread.ident for thread in threading.enumerate() if thread.name == "watchdog" and thread.ident]
    watchdog = sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)
    return Counter({**seconds, "all": time.perf_counter(), "watchdog": watchdog})


def main() -> None:
    marks, step, count = [], Trainer.step, iter(range(sys.maxsize))

    def marked(*args: Any) -> Any:
        if next(count) in (WARM_STEPS, WARM_STEPS + STEPS):
            marks.append(clocks())
        return step(*args)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Trainer, "step", marked))
        for name in ("compute_gradients", "apply"):  # The first also reads the next batch and asks for the votes.
            stack.enter_context(timed("engine", Engine, name))
        for name in ("wants_stop", "wants_save"):
            stack.enter_context(timed("votes", Requests, name))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        flags = [*FLAGS.split(), "--save", folder, "--metrics-file", f"{folder}/metrics", *sys.argv[1:]]
        megafp8.train(megafp8.Config.from_args(flags))
    spent = marks[1] - marks[0]
    guards = spent["all"] - spent["engine"] + spent["votes"] + spent["watchdog"]
    share, rank = guards / spent["all"], os.environ.get("RANK", "0")
    print(f"rank {rank}: {1000 * guards / STEPS:.3f} ms of a {1000 * spent['all'] / STEPS:.1f} ms step: {share:.2%}")
    sys.exit(f"That is over the goal of {GOAL:.0%}." if share >= GOAL else 0)


if __name__ == "__main__":
    main()
