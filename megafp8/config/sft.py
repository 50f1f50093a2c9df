"""Fine-tuning on conversations."""

from dataclasses import dataclass

from megafp8.config.flags import flag


@dataclass(frozen=True)
class SftConfig:
    """Fine-tuning on conversations."""

    sft: bool = flag(False, "The data flags name files of conversations, and the loss is on the answers.")
    train_epochs: float | None = flag(None, "Length of the run in passes over the conversations.", at_least=0)
