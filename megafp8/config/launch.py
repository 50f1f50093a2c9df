"""The flags that stand for other flags, or say how to start the ranks. A `Config` holds only what they come to."""

from dataclasses import dataclass

from megafp8.config import limits
from megafp8.config.flags import flag
from megafp8.config.presets import PRESETS


@dataclass(frozen=True)
class LaunchFlags:
    """Launching."""

    config: str | None = flag(
        None,
        "YAML or TOML file whose keys are flag names without the leading dashes. The command line wins.",
        path=True,
    )
    model: str | None = flag(
        None, f"The architecture of a Hugging Face name or folder, or of one of {', '.join(PRESETS)}.", path=True
    )
    unset: tuple[str, ...] = flag((), "Flags, named without the leading dashes, to drop from --config and --model.")
    nproc: int | None = flag(
        None,
        "Processes that `megafp8 train` starts; one for each GPU if unset, or on the CPU as many as the layout needs.",
        at_least=1,
        at_most=limits.MAX_LOCAL_RANKS,
    )
