"""Which layers a setting holds for: every Nth, or a list of 0 and 1 such as `([0]*3+[1])*9`.

Megatron hands such a list to `eval`. Here Python only parses it, and the tree may hold lists, `+` and `*` alone.
"""

import ast
import functools
import itertools
import re
from collections.abc import Sequence

from megafp8.config.limits import MAX_LAYERS
from megafp8.errors import UserError
from megafp8.printable import short_lines

Marks = tuple[bool, ...]  # One for each layer, True where the list has 1.


@functools.lru_cache(maxsize=64)
def marks_of(flag: str, text: str, layers: int, nth: bool) -> Marks:
    """A number N gives every Nth layer, counted from 1, the mark `nth`, and the rest the other. 0 is never."""
    given = f"{flag} {short_lines(text, longest=100)}"
    try:
        if not re.fullmatch(r"[\d\s,\[\]()+*]+", text):
            raise ValueError
        value = _value(ast.parse(text.strip(), mode="eval").body)
    except OverflowError:
        raise UserError(f"{given} lists more than {MAX_LAYERS:,} layers. Give one entry for each.") from None
    except (ValueError, SyntaxError, RecursionError, MemoryError):  # The parser meets deep nesting with the last two.
        raise UserError(
            f"{given} is neither a number nor a list of 0 and 1. Write it as in 4, or as in '([0]*3+[1])*2'."
        ) from None
    if isinstance(value, int):
        return _every(value, layers, nth)
    if len(value) != layers:
        raise UserError(f"{given} lists {len(value)} layers, but the model has {layers}. Give one entry for each.")
    return value


def expert_marks(text: str, layers: int) -> Marks:
    """`--moe-layer-freq` counts from 0: a number N marks the first layer, and every Nth after it."""
    marks = marks_of("--moe-layer-freq", text, layers, nth=True)
    if "[" in text:
        return marks
    return (int(text.strip("() \t\n")) > 0, *marks[:-1])[:layers]


def expert_pattern(marks: Sequence[bool]) -> str:
    """The reverse of `expert_marks`. It is 1 or a list, since Megatron names its tensors by which of the two it is."""
    return "1" if all(marks) else _as_list(tuple(marks))


def pattern_of(marks: Sequence[bool], nth: bool) -> str | None:
    """The reverse of `marks_of`, in a form that Megatron takes too. None if no layer has the mark `nth`."""
    marks, layers = tuple(marks), len(marks)
    if nth not in marks:
        return None
    period = _period(marks)
    return str(period) if marks == _every(period, layers, nth) else _as_list(marks)


def _period(marks: Marks) -> int:
    layers = len(marks)
    return next(n for n in range(1, layers + 1) if layers % n == 0 and marks == marks[:n] * (layers // n))


def _as_list(marks: Marks) -> str:
    period, layers = _period(marks), len(marks)
    runs = ((int(mark), len(list(run))) for mark, run in itertools.groupby(marks[:period]))
    unit = "+".join(f"[{mark}]*{length}" if length > 1 else f"[{mark}]" for mark, length in runs)
    return unit if period == layers else f"({unit})*{layers // period}"


def _every(period: int, layers: int, nth: bool) -> Marks:
    return tuple(nth if period and layer % period == 0 else not nth for layer in range(1, layers + 1))


def _value(node: ast.expr) -> int | Marks:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.List(elts=entries):
            numbers = [_value(entry) for entry in entries]
            if set(numbers) <= {0, 1}:
                return tuple(map(bool, numbers))
        case ast.BinOp(left=left, op=operator, right=right):
            match _value(left), operator, _value(right):
                case tuple(first), ast.Add(), tuple(second):
                    _require_few(len(first) + len(second))
                    return first + second
                case (tuple(marks), ast.Mult(), int(count)) | (int(count), ast.Mult(), tuple(marks)):
                    _require_few(len(marks) * count)
                    return marks * count
    raise ValueError


def _require_few(layers: int) -> None:
    if layers > MAX_LAYERS:
        raise OverflowError
