"""Rank 0 asks, and all ranks answer, each a share. So only one of them loads a task's data and builds its requests."""

from dataclasses import dataclass
from typing import Any

from megafp8.inference.generation import Prompt, answers
from megafp8.inference.network import Network
from megafp8.inference.progress import progress
from megafp8.inference.scoring import Score, Window, scores
from megafp8.parallel.control import Control
from megafp8.tokenizer.tokenizers import Tokenizer

BATCH_PROMPTS = 16  # That are continued together, unless the user gives a batch size.
RUN = 4  # Consecutive requests that go to one rank. A question's choices are neighbours, and may share a pass.


@dataclass(frozen=True)
class Team:
    """Rank 0 calls `score` and `answer`, and in the end `dismiss`. The others call `serve`."""

    network: Network
    tokenizer: Tokenizer
    seq_length: int
    batch_size: int | None
    control: Control

    def score(self, windows: list[Window]) -> list[Score]:
        return self._share(self.control.from_first(windows)) if windows else []

    def answer(self, prompts: list[Prompt]) -> list[list[int]]:
        return self._share(self.control.from_first(prompts)) if prompts else []

    def dismiss(self) -> None:
        self.control.from_first(None)

    def serve(self) -> None:
        while requests := self.control.from_first(None):
            self._share(requests)

    def _share(self, requests: list[Any]) -> list[Any]:
        """On rank 0, every request's result, in order."""
        control = self.control
        numbers = [number for number in range(len(requests)) if number // RUN % control.size == control.rank]
        own = [requests[number] for number in numbers]
        results: list[Any]
        if isinstance(requests[0], Window):
            with progress(control, sum(window.scored for window in own), "tokens") as advance:
                results = scores(self.network, own, self.batch_size, advance)
        else:
            with progress(control, len(own), "answers") as advance:
                batch_size = self.batch_size or BATCH_PROMPTS
                results = answers(self.network, self.tokenizer, own, self.seq_length, batch_size, advance)
        shares = control.gather_on_first(dict(zip(numbers, results, strict=True)))
        by_number = {number: result for share in shares for number, result in share.items()}
        return [by_number[number] for number in sorted(by_number)]
