"""Say whose code failed, where, and what to do about it."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from megafp8.errors import OwnError, UserError

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), contextmanager.__code__.co_filename)
# By what PyTorch's own message says.
_ADVICE = {
    r"in-place|cannot assign .* as parameter": "It may not change its input or its weights.",
    r"on meta tensors|out of meta tensor|meta device type tensor|data.(in)?dependent": (
        "It reads a tensor's values on the host, as .item(), .cpu(), `if tensor:` and boolean indexing do. That would "
        "stall a GPU at every call, and the planner runs it without values. Use torch.where and masks instead."
    ),
    r"device.*\bmeta\b|\bmeta\b.*device": (
        "It keeps or caches a tensor that does not follow it from one device to another. Use register_buffer for that."
    ),
}


@contextmanager
def blamed(what: str, device: torch.device, trial: bool = False, advice: str = "") -> Iterator[None]:
    """At start-up, in a `trial` or on `meta`, a failure of `what` becomes a message. Later it keeps its traceback."""
    at_start_up = trial or device.type == "meta"
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except UserError as error:
        if at_start_up:
            raise
        raise OwnError(str(error)) from error
    except Exception as error:
        if not at_start_up:
            error.add_note(f"In {what}.")
            raise
        frames = [each for each in traceback.extract_tb(error.__traceback__) if _is_users(each.filename)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        message = f"{what[0].upper()}{what[1:]} failed{where} ({cause}). {_advice(error) or advice}"
        raise UserError(message.strip()) from error


def _is_users(filename: str) -> bool:
    return not any(Path(filename).is_relative_to(place) for place in _NOT_THE_USERS)


def _advice(error: Exception) -> str:
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, str(error), re.IGNORECASE):
            return advice
    return ""
