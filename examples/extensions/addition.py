"""A dataset of sums with the loss on their answers, and a callback that stops once they are learned.

    torchrun pretrain_gpt.py FLAGS --tokenizer-type NullTokenizer --vocab-size 13 \\
        --extension examples/extensions/addition.py:EXTENSION
"""

from typing import Any

import megafp8

SYMBOLS = "0123456789+=."  # A token's id is its place here.


class Sums:
    """Every `a+b=c.` with a and b below 100. One pair in seven is held out for validation."""

    def __init__(self, held_out: bool) -> None:
        self.pairs = [divmod(number, 100) for number in range(100**2) if (number % 7 == 0) == held_out]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> megafp8.Sample:
        a, b = self.pairs[index]
        question, answer = f"{a:02}+{b:02}=", f"{a + b:03}."
        tokens = [SYMBOLS.index(symbol) for symbol in question + answer]
        return megafp8.Sample(tokens, loss_mask=[False] * len(question) + [True] * len(answer))


def dataset(split: str) -> Sums | None:
    return None if split == "test" else Sums(held_out=split == "valid")


class StopWhenLearned(megafp8.Callback):
    def __init__(self, target: float = 0.02, patience: int = 2) -> None:
        """It stops after `patience` evaluations in a row with a loss below `target`."""
        self.target = target
        self.patience = patience
        self.streak = 0

    def after_evaluation(self, run: megafp8.RunView) -> None:
        self.streak = self.streak + 1 if run.metrics["lm_loss"] < self.target else 0
        run.log(streak=self.streak)
        if self.streak >= self.patience:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"streak": self.streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.streak = state["streak"]


EXTENSION = megafp8.Extension(dataset=dataset, callbacks=[StopWhenLearned()])
