"""Say whose code failed, where, and what to do about it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from megafp8.errors import UserError

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), contextmanager.__code__.co_filename)


@contextmanager
def blamed(what: str, device: torch.device, trial: bool = False, advice: str = "") -> Iterator[None]:
    """At start-up, in a `trial` or on `meta`, a failure of `what` becomes a message. Later it keeps its traceback."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not (trial or device.type == "meta"):
            error.add_note(f"In {what}.")
            raise
        frames = [each for each in traceback.extract_tb(error.__traceback__) if _is_users(each.filename)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        message = f"{what[0].upper()}{what[1:]} failed{where} ({cause}). {_advice(error, device) or advice}"
        raise UserError(message.strip()) from error


def _is_users(filename: str) -> bool:
    return not any(Path(filename).is_relative_to(place) for place in _NOT_THE_USERS)


def _advice(error: Exception, device: torch.device) -> str:
    text = str(error).lower()
    if "in-place" in text:
        return "It may not change its input or its weights in place."
    if device.type != "meta" or not any(word in text for word in ("meta", "data-dependent", "data dependent")):
        return ""
    if "cpu" in text and "copy" not in text and "numpy" not in text:
        return "It keeps a tensor that does not follow it to the device. Use register_buffer for that."
    return (
        "It reads a tensor's values on the host, as .item(), .cpu(), `if tensor:` and boolean indexing do. That would "
        "stall a GPU at every call, and the planner runs it without values. Use torch.where and masks instead."
    )
