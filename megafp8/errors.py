"""The exceptions that reach the user as one plain message."""

from megafp8.printable import short_message


def needs_extra(what: str, package: str, extra: str) -> str:
    """The message for an optional feature whose package is not installed."""
    return f"{what} needs {package}, which is in megafp8's {extra} extra: pip install 'megafp8[{extra}]'"


class _Message(Exception):
    """It may quote a file, so wherever it is shown, it is escaped and short."""

    def __str__(self) -> str:
        return short_message(super().__str__())


class UserError(_Message, ValueError):
    """Bad flags or files. The message names the cause and the fix, and is shown without a traceback."""


class OwnError(UserError):
    """One that the ranks have not agreed on. This rank may be alone in meeting it, so it speaks for itself."""


class DamagedCheckpoint(UserError):
    """A checkpoint's file is missing, cut short or altered. An older checkpoint may still be whole."""


class RunFailed(_Message, RuntimeError):
    """The work cannot go on, through no mistake in the flags. Shown without a traceback, with exit status 1."""
