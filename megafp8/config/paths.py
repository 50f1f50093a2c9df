"""What a word that names a file or a folder means. Every path flag of every command goes through here."""

import glob
import os
import re

from megafp8.errors import UserError


def expanded_path(word: str) -> str:
    """`word` with its leading `~` or `~USER` replaced, which a shell leaves alone in quotes and after `=`.

    A word that the system would take for a new local name, though the user meant something else, is refused. If a file
    of that very name exists, it is what the user meant.
    """
    path = os.path.expanduser(word)
    if "\0" in path:
        raise UserError(f"{word!r} holds a NUL character, which no path can")
    top = path.partition("/")[0]
    if top.startswith("~"):
        if not glob.glob(f"{glob.escape(top)}*"):  # With a star, since a dataset is named by a prefix.
            raise UserError(f"there is no user {top[1:]} whose home {top} could mean. For a local name, write ./{word}")
        return os.path.abspath(path)  # So that nothing tries to expand it again.
    if re.match(r"[A-Za-z][\w+.-]+://", path) and not os.path.exists(top):
        raise UserError(f"{word} is a URL, and megafp8 takes only paths. Mount the store, or copy the files")
    if path.endswith("\r") and not os.path.exists(path):
        raise UserError(f"{word!r} ends in a carriage return. Save the script that gives it with Unix line ends")
    return path
