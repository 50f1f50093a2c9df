"""The flag that names a user's extension."""

from dataclasses import dataclass

from megafp8.config.flags import flag
from megafp8.extension.definition import NO_EXTENSION, Extension
from megafp8.extension.loading import load_extension


@dataclass(frozen=True)
class ExtensionConfig:
    """Your own code."""

    extension: str | None = flag(
        None,
        "MODULE:NAME of a megafp8.Extension. MODULE is a .py file, or a module here or on Python's path.",
        may_be_empty=True,  # Loading it refuses that, and shows the form.
    )

    def loaded(self) -> Extension:
        return NO_EXTENSION if self.extension is None else load_extension(self.extension)
