"""What --sft needs of the other flags, and which of them it leaves without work."""

from collections.abc import Iterator

from megafp8.config.config import Config


def sft_problems(config: Config) -> Iterator[str]:
    if config.sft.train_epochs is not None and not config.sft.sft:
        yield "--train-epochs needs --sft. For token files, give --train-tokens, --train-samples or --train-iters."


def sft_cases(config: Config) -> Iterator[tuple[object, str, str]]:
    """As `idle.cases`."""
    yield config.eval.skip_train, "with --skip-train", "train_epochs"
