"""The launches of one combination, and what they leave behind.

A run has four steps, and saves after each. It skips the third, so a launch that resumes after the second saves what it
has loaded before it changes any of it.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks.combinations.crew import Choices, Crew, Launch
from benchmarks.combinations.draw import ONE_PROCESS, Combination, Execution
from megafp8.checkpoint.interface import Checkpoint
from megafp8.config import Config
from megafp8.formats.detect import open_checkpoint
from tests.runs import stored_state, words, write_corpus
from tests.sft import chats

FIRST, SECOND, SKIPPED, LAST = 1, 2, 3, 4
# Adam's epsilon is the size of a small gradient: at 1e-8, one that is only rounding noise would take a full step.
COMMON = f"""--hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 48 --init-method-std 0.1 --device cpu
    --hidden-dropout 0 --attention-dropout 0 --clip-grad 0 --lr 2e-3 --adam-eps 1e-4 --weight-decay 0.1 --split 8,1,1
    --train-iters {LAST + 1} --exit-interval {LAST} --iterations-to-skip {SKIPPED} --save-interval 1 --log-interval 1
    --eval-iters 1 --eval-interval {SECOND} --check-weight-hash-across-dp-replicas-interval {LAST}
    --make-vocab-size-divisible-by 16"""


class LeftOut(Exception):
    """With the reason that a check does not apply."""


class Data(NamedTuple):
    """The flags that name each kind."""

    text: list[str]
    conversations: list[str]

    @classmethod
    def written(cls, folder: Path) -> "Data":
        chats.save_tokenizer(folder / "tokenizer", chats.CHATML)
        conversations = chats.write(folder / "chats.jsonl", chats.conversations(300, most_words=2))
        return cls(
            words("--tokenizer-type NullTokenizer --vocab-size 67 --seq-length 16 --data-path", write_corpus(folder)),
            words("--tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder / "tokenizer")
            + words("--seq-length 40 --data-path", conversations, "--data-cache-path", folder / "cache"),
        )


_state = functools.lru_cache(maxsize=16)(stored_state)


class Run(NamedTuple):
    folder: Path
    metrics: list[dict[str, Any]]
    choices: Choices
    rounded: bool  # Whether it has any type below FP32.

    def checkpoint(self, step: int) -> Checkpoint:
        return open_checkpoint(str(self.folder), step)

    def state(self, step: int) -> dict[str, Tensor]:
        """The weights by name, and the optimizer's state as `SLOT/NAME`."""
        return dict(_state(self.folder, step))

    def rows(self, kind: str, step: int) -> list[dict[str, Any]]:
        return [row for row in self.metrics if (row["kind"], row["iteration"]) == (kind, step)]


class Runs:
    """Each is launched when it is first asked for."""

    def __init__(self, combination: Combination, crew: Crew, data: Data, folder: Path) -> None:
        self.combination = combination
        self.folder = folder
        self._crew = crew
        self._data = data.conversations if "SFT" in combination.chosen else data.text

    @functools.cached_property
    def whole(self) -> Run:
        """The combination as it was drawn, without a break."""
        return self._launch("whole", self.combination.first, measures_memory=True)

    @functools.cached_property
    def in_fp32(self) -> Run:
        """Its first two steps without its narrow types, whose noise could hide a small error."""
        if not self.combination.is_rounded:
            return self.whole
        return self._launch("in_fp32", self.combination.first, "--exit-interval", SECOND, rounded=False)

    @functools.cached_property
    def alone(self) -> Run:
        return self._launch("alone", ONE_PROCESS)

    @functools.cached_property
    def exact(self) -> Run:
        """In one process and in FP32 throughout."""
        return self._launch("exact", ONE_PROCESS, rounded=False) if self.combination.is_rounded else self.alone

    @functools.cached_property
    def resumed(self) -> Run:
        """From a checkpoint that `whole` saved on its way. It is then told to stop."""
        more = "--load", self.whole.folder, "--ckpt-step", FIRST, "--exit-interval", SECOND
        return self._launch("resumed", self.combination.first, *more)

    @functools.cached_property
    def moved(self) -> Run:
        """At the other layout, from where `resumed` stopped."""
        moved = self._launch("moved", self.combination.other, "--load", self.resumed.folder)
        return moved._replace(choices=self.whole.choices | moved.choices)

    def flags(self, execution: Execution, rounded: bool = True) -> list[str]:
        start = ("--pretrained-checkpoint", self._pretrained) if "pretrained" in self.combination.chosen else ()
        return words(COMMON, *self._data, self.combination.flags(execution, rounded), *start)

    @functools.cached_property
    def _pretrained(self) -> Path:
        flags = words(COMMON, *self._data, self.combination.flags(ONE_PROCESS, rounded=False))
        flags += words("--seed 7 --exit-interval 1 --lr 0.05 --save", folder := self.folder / "pretrained")
        self._crew.train(1, Launch(Config.from_args(flags), self.combination.features, measures_memory=False))
        return folder

    def _launch(
        self, name: str, execution: Execution, *more: object, rounded: bool = True, measures_memory: bool = False
    ) -> Run:
        flags = self.flags(execution, rounded) + words("--save", self.folder / name, *more)
        launch = Launch(Config.from_args(flags), self.combination.features, measures_memory)
        metrics, choices = self._crew.train(execution.layout.ranks, launch)
        return Run(self.folder / name, metrics, choices, rounded and self.combination.is_rounded)
