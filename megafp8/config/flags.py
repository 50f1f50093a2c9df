"""Define a flag once, as a dataclass field, and parse a command line into such dataclasses."""

import argparse
import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from megafp8.config.limits import MAX_NUMBER
from megafp8.config.paths import expanded_path
from megafp8.config.suggestions import unknown_words
from megafp8.console import remark
from megafp8.errors import UserError

T = TypeVar("T")
Number = Callable[[str], Any]  # Reads one from a word.
IDLE = "idle"  # The key, among the parsed values, of the flags that have no effect and the reasons.
SHOWN_WORDS = 4


def flag(
    default: Any,
    help: str,
    *,
    also: Sequence[str] = (),
    choices: Sequence[Any] | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: int | None = None,
    zero_is_off: bool = False,
    negatable: bool = False,
    path: bool = False,
    may_be_empty: bool = False,
    parse: Callable[[str], Any] | None = None,
) -> Any:
    """Declare a field `some_name` as the flag `--some-name`, with other spellings in `also`.

    The annotation picks the syntax: `bool` is a switch, a tuple takes several words, anything else one.
    A `negatable` switch also has a `--no-` form. Each word of a `path` goes through `expanded_path`.
    `at_most` is one of the project's limits, which holds too for a value that comes from a file.
    With `zero_is_off`, 0 or less gives None, or 0 if the field is always a number.
    An empty value, which is what an unset shell variable gives, is refused. `may_be_empty` is for a flag where
    that loses nothing, or where what needs the value asks for it. A list may then have no words, but no blank one.
    `parse` reads a word in a form of the flag's own, and raises `UserError` for any other.
    """
    metadata = dict(
        help=help,
        also=also,
        choices=choices,
        at_least=at_least,
        below=below,
        at_most=at_most,
        zero_is_off=zero_is_off,
        negatable=negatable,
        path=path,
        may_be_empty=may_be_empty,
        parse=parse,
    )
    return dataclasses.field(default=default, metadata=metadata)


def spelling(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def flag_fields(section: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(section) if "help" in field.metadata]


def field_names(section: type) -> list[str]:
    return [field.name for field in flag_fields(section)]


def changed_flags(settings: Any) -> dict[str, Any]:
    """Those of a section's values that are not at their defaults, by field name."""
    fields = flag_fields(type(settings))
    return {field.name: value for field in fields if (value := getattr(settings, field.name)) != field.default}


def title(section: type) -> str:
    return (section.__doc__ or "").splitlines()[0].rstrip(".")


def shown_default(field: dataclasses.Field[Any]) -> str:
    """Nothing for a default that is unset, off or 0."""
    return str(field.default or "").removesuffix(".0")


class _StoreLast(argparse.Action):
    """The last value counts, as with any flag. But a second list or path may be meant to add to the first.

    So the values that it replaces are noted, to be named to the user.
    """

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if self.dest in parser.repeatable:
            setattr(namespace, self.dest, [*getattr(namespace, self.dest, ()), *_words(values)])
            return
        kept = set(_words(values))
        lost = [str(word) for word in _words(getattr(namespace, self.dest, None) or []) if word not in kept]
        if lost:
            shown = " ".join(lost if len(lost) <= SHOWN_WORDS else [*lost[:SHOWN_WORDS], "..."])
            idle = getattr(namespace, IDLE)
            idle[f"{self.option_strings[0]} {shown}"] = "the flag is given again, and only the last counts"
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """An argument parser that takes no abbreviations and raises `UserError` instead of exiting."""

    def __init__(self, prog: str, description: str) -> None:
        layout = functools.partial(argparse.HelpFormatter, max_help_position=42)
        super().__init__(prog, "%(prog)s FLAGS", description, formatter_class=layout, allow_abbrev=False)
        self.color = False  # Python 3.14 colours the help, and standard output would show the codes escaped.
        self.sections: list[type] = []
        self.paths: list[argparse.Action] = []  # The arguments of `add_path`.
        self._names: dict[str, str] = {}  # What a message calls each of our arguments, by its key in the values.
        self._may_be_empty: set[str] = set()
        self.repeatable: Sequence[str] = ()  # The paths and lists, by their keys, that each use of the flag adds to.

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_section(self, section: type) -> None:
        """Add a dataclass's flags as one group. Only the flags given appear in the parsed namespace."""
        self.sections.append(section)
        group = self.add_argument_group(title(section))
        hints = typing.get_type_hints(section)
        for field in flag_fields(section):
            names = [spelling(field.name), *field.metadata["also"]]
            group.add_argument(*names, dest=field.name, default=argparse.SUPPRESS, **_syntax(field, hints[field.name]))
            self._names[field.name] = names[0]
            if field.metadata["may_be_empty"]:
                self._may_be_empty.add(field.name)

    def add_path(self, *names: str, **options: Any) -> None:
        """Add a path that belongs to no section, such as a positional one. The options are `add_argument`'s."""
        action = self.add_argument(*names, action=_StoreLast, type=_path, **options)
        self.paths.append(action)
        self._names[action.dest] = names[0] if action.option_strings else str(action.metavar or names[0].upper())

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """Parse `argv`, and suggest the nearest flag for each unknown one."""
        values, problems = self.read_known(argv)
        if problems:
            raise UserError("\n".join(problems))
        for name, reason in values.pop(IDLE).items():
            remark(f"No effect here: {name} ({reason}).")
        return values

    def read_known(self, argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """The values of the known flags, with `IDLE`, and a line on each flag that is unknown or wrongly empty."""
        namespace, unknown = self.parse_known_args(argv, argparse.Namespace(**{IDLE: {}}))
        values = vars(namespace)
        problems = unknown_words(unknown, self.suggestible(), self.refused()) if unknown else []
        # Only now, since a later flag may have replaced an empty value.
        for dest, name in self._names.items():
            value = values.get(dest)
            has_blank_word = isinstance(value, list) and any(map(is_empty, value))
            if has_blank_word or (is_empty(value) and dest not in self._may_be_empty):
                problems.append(f"{name} has an empty value. Give it one; a shell variable may be unset.")
        return values, problems

    def suggestible(self) -> list[str]:
        return list(self._option_string_actions)

    def refused(self) -> list[str]:
        return []


def is_empty(value: object) -> bool:
    """Whether a parsed value is a blank word, or a list of no words."""
    return value == [] or (isinstance(value, str) and not value.strip())


def build(section: type[T], given: dict[str, Any]) -> T:
    """Make a section from the parsed values that belong to it."""
    values = {field.name: given[field.name] for field in flag_fields(section) if field.name in given}
    built = section(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})
    require_within_limits(built)
    return built


def require_within_limits(section: Any) -> None:
    """Call this before anything walks or allocates by a section's sizes."""
    for field in flag_fields(type(section)):
        value, limit = getattr(section, field.name), field.metadata["at_most"]
        if limit is not None and value is not None and value > limit:
            raise UserError(f"{spelling(field.name)} {value} is over the limit of {limit:,}. Give a smaller value.")


def _words(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _syntax(field: dataclasses.Field[Any], hint: Any) -> dict[str, Any]:
    if isinstance(hint, types.UnionType):
        hint = next(member for member in typing.get_args(hint) if member is not type(None))
    help = field.metadata["help"].replace("%", "%%")
    if hint is bool:
        return dict(action=argparse.BooleanOptionalAction if field.metadata["negatable"] else "store_true", help=help)
    if field.default:
        help += f" Default: {shown_default(field)}."
    several = typing.get_origin(hint) is tuple
    kind = typing.get_args(hint)[0] if several else hint
    choices = field.metadata["choices"]
    syntax = dict(nargs="*" if several else None, choices=choices, help=help)
    if several or field.metadata["path"]:
        syntax["action"] = _StoreLast
    if field.metadata["path"]:
        return dict(syntax, type=_listed_path if several else _path, metavar="PATH")
    if field.metadata["parse"]:
        return dict(syntax, type=functools.partial(_parsed, field.metadata["parse"]), metavar="COUNT")
    if kind is str:
        return dict(syntax, type=_word(choices), metavar=None if choices else "TEXT")
    convert = _number(kind, field.metadata["at_least"], field.metadata["below"])
    if field.metadata["zero_is_off"]:
        convert = _or_off(convert, kind, off=None if field.default is None else 0)
    return dict(syntax, type=convert, metavar="N" if kind is int else "X")


def _parsed(parse: Callable[[str], T], word: str) -> T:
    try:
        return parse(word)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _path(word: str) -> str:
    return _parsed(expanded_path, word)


def _listed_path(word: str) -> str:
    """`$(cat list.txt)` leaves the carriage returns of a file from Windows on its words."""
    return _path(word.removesuffix("\r"))


def _word(choices: Sequence[str] | None) -> Callable[[str], str]:
    def convert(word: str) -> str:
        if choices and word not in choices:
            raise argparse.ArgumentTypeError(f"{word} is not built into megafp8, which has {', '.join(choices)}")
        return word

    return convert


def _or_off(convert: Number, kind: type, off: int | None) -> Number:
    any_number = _number(kind, at_least=None, below=None)
    return lambda word: off if any_number(word) <= 0 else convert(word)


def _number(kind: type, at_least: float | None, below: float | None) -> Number:
    def convert(word: str) -> float:
        try:
            value: float = kind(word)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{word!r} is not a {'whole ' * (kind is int)}number") from None
        if kind is float and not math.isfinite(value):
            raise argparse.ArgumentTypeError(f"{word} is not a finite number")
        if abs(value) > MAX_NUMBER:
            raise argparse.ArgumentTypeError(f"{word} is over the limit of {MAX_NUMBER:g} for any number")
        if at_least is not None and value < at_least:
            raise argparse.ArgumentTypeError(f"must be at least {at_least}, not {word}")
        if below is not None and value >= below:
            raise argparse.ArgumentTypeError(f"must be below {below}, not {word}")
        return value

    return convert
