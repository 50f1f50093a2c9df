"""The parser of the training flags, which also reads them from the files that `--config` names.

Each key of a file becomes the words that it would be on a command line, and is parsed as those.
"""

import argparse
import contextlib
import glob
import itertools
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from megafp8.config.documents import Entry, Value, read_entries
from megafp8.config.dormant import may_be_dormant
from megafp8.config.flags import IDLE, build, flag_fields, is_empty, spelling
from megafp8.config.launch import LaunchFlags
from megafp8.config.layers import UNSET, Values, layered
from megafp8.config.megatron import ROPE, MegatronParser
from megafp8.config.suggestions import unknown_key
from megafp8.errors import UserError

# What `--help` opens with.
COMMON = """--config --model --nproc --pretrained-checkpoint --data-path --tokenizer-type --tokenizer-model --seq-length
    --micro-batch-size --global-batch-size --train-tokens --lr --lr-warmup-iters --lr-decay-style --bf16 --fp8-format
    --tensor-model-parallel-size --use-distributed-optimizer --save --save-interval"""
SHOWN_PROBLEMS = 10

_NOT_IN_FILES = {
    "--config": "one file cannot name another. Give --config for each of them, and the later one wins",
    "--unset": "that flag is for the command line. Here, give a key the value null or false",
    "--help": "that flag is for the command line",
}
_ON = ("true", "yes", "y", "on", "1")
_OFF = ("false", "no", "n", "off", "0")
# One word each, which a file may give as a list.
_WITH_COMMAS = ("--split", "--window-size", "--phase-transition-iterations")
_IN_BRACKETS = ("--no-rope-freq", "--window-attn-skip-freq", "--moe-layer-freq")

# Given a run's values and some more fields: the flags of those that would have no work in it, each with the reason.
WithoutWork = Callable[[Values, Collection[str]], dict[str, str]]


@dataclass(frozen=True)
class _Unfit:
    """In place of a value that its flag does not take."""

    problem: str


class TrainingParser(MegatronParser):
    """`read` gives the values of the files and the command line together."""

    def __init__(self, prog: str, description: str, sections: Collection[type], without_work: WithoutWork) -> None:
        super().__init__(prog, description, "train")
        self._without_work = without_work
        common = self.add_argument_group("What most runs need")
        self._run_fields = {field.name for section in sections for field in flag_fields(section)}
        for section in LaunchFlags, *sections:
            self.add_section(section)
        common._group_actions += [self._option_string_actions[name] for name in COMMON.split()]
        for name, metavar in ("--config", "FILE"), ("--model", "NAME"), ("--unset", "NAME"):
            self._option_string_actions[name].metavar = metavar
        self.repeatable = ("config", UNSET)

    def read(self, argv: Sequence[str]) -> Values:
        words, unfit = self._apart_from_unfit(argv)
        typed = super().read(words) | unfit
        if UNSET in typed:
            typed[UNSET] = self._unset_fields(typed[UNSET], has_use=bool(typed.keys() & {"config", "model"}))
        values: Values = {}
        for path in typed.pop("config", ()):
            values = layered(values, self._file_values(path))
        return self._without_unfit(layered(values, typed))

    def _apart_from_unfit(self, argv: Sequence[str]) -> tuple[list[str], Values]:
        """Take out each flag that may be dormant and is followed by words that it does not take."""
        kept: list[str] = []
        unfit: Values = {}
        starts = [at for at, word in enumerate(argv) if at == 0 or re.match(r"-[-a-z]", word)]
        for start, stop in itertools.pairwise([*starts, len(argv)]):
            name, words = argv[start].partition("=")[0], argv[start:stop]
            if field := self._dormant_field(name):
                try:
                    self._parsed(f"argument {name}", words)
                except UserError as error:
                    unfit[field] = _Unfit(str(error).removesuffix("."))
                    continue
                unfit.pop(field, None)  # The last one counts.
            kept += words
        return kept, unfit

    def _dormant_field(self, name: str) -> str | None:
        """The field of this flag, if it is one that may be dormant."""
        action = self._option_string_actions.get(name)
        if action and action.dest in self._run_fields and may_be_dormant(spelling(action.dest)):
            return action.dest
        return None

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        """Scripts give a flag that has no work any value, such as 0 or -1. Only all the flags together tell."""
        try:
            return super()._get_values(action, arg_strings)
        except argparse.ArgumentError as error:
            if action.dest not in self._run_fields:
                raise
            return _Unfit(str(error))

    def _without_unfit(self, values: Values) -> Values:
        unfit = {name: value.problem for name, value in values.items() if isinstance(value, _Unfit)}
        if not unfit:
            return values
        rest = {name: value for name, value in values.items() if name not in unfit}
        idle = self._without_work(rest, unfit)
        for name, problem in unfit.items():
            if spelling(name) not in idle:
                self.error(problem)
        return rest | {IDLE: (*rest[IDLE], *idle.items())}

    def _unset_fields(self, keys: Sequence[str], has_use: bool) -> list[str]:
        if not has_use:
            raise UserError("--unset drops flags of --config or --model, and neither is given. Drop it.")
        fields = []
        for key in keys:
            name = self._flag_named(key)
            if name not in self.defined:
                raise UserError(f"--unset: {unknown_key(key, self.defined, [])}")
            fields.append(self._option_string_actions[name].dest)
        return fields

    def _file_values(self, path: str) -> Values:
        entries = read_entries(path)
        values: Values = {}
        idle = {} if entries else {f"--config {path}": "it sets no flag"}
        first: dict[str, tuple[Entry, Values]] = {}
        problems: list[str] = []
        # As on a command line, Megatron's switch for RoPE wins wherever it stands.
        for entry in sorted(entries, key=lambda entry: _dashed(entry.key) == ROPE):
            name = ""
            try:
                name = self._flag_of(entry)
                own = self._entry_values(name, entry.value)
                action = self._option_string_actions.get(name)
                earlier, theirs = first.setdefault(action.dest if action else name, (entry, own))
                if theirs != own:
                    raise UserError(f"{entry.key} is set already, by {earlier.key} at {earlier.place}. Keep one.")
            except UserError as error:
                if field := self._dormant_field(name):
                    values[field] = _Unfit(f"{entry.place}: {error}".removesuffix("."))
                    continue
                problems.append(f"{entry.place}: {error}")
                if len(problems) == SHOWN_PROBLEMS:
                    break
                continue
            idle |= dict(own.get(IDLE, ()))
            values |= own | {UNSET: [*values.get(UNSET, ()), *own.get(UNSET, ())]}
        if problems:
            raise UserError("\n".join(problems))
        return values | {IDLE: tuple(idle.items())}

    def _flag_named(self, key: str) -> str | None:
        """A few of Megatron's flags have an underscore of their own."""
        if (exact := f"--{key.lstrip('-')}") in self._table.rules and "*" not in exact:
            return exact
        name = _dashed(key)
        is_known = name in self._option_string_actions or name in self._table.renamed or self._table.rule(name)
        return name if is_known and re.fullmatch(r"[\w-]+", name) else None

    def _flag_of(self, entry: Entry) -> str:
        """A table only groups keys, but may also start their names, as `wandb` does for `project`."""
        alone = self._flag_named(entry.key)
        joined = _dashed(f"{entry.table}-{entry.key}")
        if entry.table and joined in self.defined:
            if alone in self.defined:
                raise UserError(
                    f"{entry.key} under {entry.table} could be {alone} or {joined}. "
                    "Write the one that you mean in full, outside that table."
                )
            return joined
        if alone is None:
            problem = unknown_key(entry.key, self.suggestible(), self.refused())
            raise UserError(f"under {entry.table}: {problem}" if entry.table else problem)
        if alone in _NOT_IN_FILES:
            raise UserError(f"{entry.key}: {_NOT_IN_FILES[alone]}.")
        return alone

    def _entry_values(self, name: str, value: Value) -> Values:
        key, action = name[2:], self._option_string_actions[name] if name in self.defined else None
        unset: Values = {UNSET: [action.dest]} if action else {}
        if value is None:
            return unset
        if self._is_switch(name, value):
            if _is_on(key, value):
                return self._parsed(key, [name])
            if isinstance(action, argparse.BooleanOptionalAction):
                return {action.dest: name != spelling(action.dest)}
            return unset
        if isinstance(value, tuple):
            return unset | {IDLE: ((name, "its value is empty"),)}
        if isinstance(value, bool):
            raise UserError(f"{key} takes a value, not {str(value).lower()}. Give one, or null to leave it unset.")
        if action and action.nargs == "*":
            return self._list_values(action, value)
        if isinstance(value, list) and name in _IN_BRACKETS:
            value = f"[{','.join(value)}]"
        if isinstance(value, list) and len(value) != 1 and name not in _WITH_COMMAS and (action or not value):
            raise UserError(f"{key} takes one value, not a list of {len(value)}.")
        word = value if isinstance(value, str) else ",".join(value)
        return self._parsed(key, [f"{name}={_as_typed(action, word) if action else word}"])

    def _is_switch(self, name: str, value: Value) -> bool:
        if name in self.defined:
            return self._option_string_actions[name].nargs == 0
        if name in self._table.renamed:  # It takes a value if it becomes a flag that waits for one.
            last = self._option_string_actions.get(self._table.renamed[name].split()[-1])
            return last is None or last.nargs == 0
        rule = self._table.rule(name)
        assert rule
        is_of_family = name not in self._table.rules or may_be_dormant(name)
        if is_of_family or (rule.refused and not rule.value):  # The table does not say what such a flag takes.
            return isinstance(value, bool) or str(value).lower() in ("no", "off")
        return not rule.value

    def _parsed(self, key: str, words: Sequence[str]) -> Values:
        try:
            values = super().read(words)
            for value in values.values():
                if isinstance(value, _Unfit):  # A file is read a key at a time, so there every value must fit.
                    self.error(value.problem)
            for section in self.sections:
                if any(hasattr(section, name) for name in values):
                    build(section, values)  # For its limits.
        except UserError as error:
            message = str(error).removesuffix(f" See `{self.prog} --help`.")
            raise UserError(re.sub(r"^argument \S+:", f"{key}:", message)) from None
        return values

    def _list_values(self, action: argparse.Action, value: str | list[str]) -> Values:
        """Not through argparse, which would take a word that starts with a dash for a flag."""
        name = spelling(action.dest)
        convert: Any = action.type
        try:
            words = [convert(_as_typed(action, word)) for word in _list_words(value, action.metavar == "PATH")]
        except argparse.ArgumentTypeError as error:
            raise UserError(f"{name[2:]}: {error}.") from None
        if any(map(is_empty, words)):
            raise UserError(f"{name[2:]} has an empty word in its list. Remove it.")
        return {action.dest: words} if words else self._parsed(name[2:], [name])


def _dashed(key: str) -> str:
    return spelling(key.lstrip("-"))


def _is_on(key: str, value: Value) -> bool:
    word = str(value).lower()
    if word not in _ON + _OFF:
        raise UserError(f"{key} is a switch. Give it true or false{f', not {value}' if value else ''}.")
    return word in _ON


def _list_words(value: str | list[str], are_paths: bool) -> list[str]:
    """A string is split at its spaces, and a list's item only after a weight. A file's name is never split."""
    if isinstance(value, str):
        if are_paths and value and _starts_a_name(value):
            return [value]
        return [word for word in value.split() if word != "\\"]  # A script's lines end in one.
    words = []
    for item in value:
        is_pair = are_paths and re.match(r"[\d.]+(e[+-]?\d+)?\s+\S", item) and not _starts_a_name(item)
        words += item.split(maxsplit=1) if is_pair else [item]
    return words


def _starts_a_name(path: str) -> bool:
    """A dataset is named by the start of its files' names."""
    return "\0" not in path and bool(glob.glob(f"{glob.escape(os.path.expanduser(path))}*"))


def _as_typed(action: argparse.Action, word: str) -> str:
    """A file may write a whole number as 1e5. And no shell has been through it, to expand a variable."""
    if action.metavar == "N" and re.fullmatch(r"\d[\d_]{0,38}(\.\d{0,38})?([eE][+-]?\d\d?)?", word):
        with contextlib.suppress(ArithmeticError):
            if (number := Decimal(word)) == int(number):
                return str(int(number))
    variable = re.match(r".*?(\$[{(A-Za-z_][^/]*)", word) if action.metavar == "PATH" else None
    if variable and not _starts_a_name(variable[0]):
        raise UserError(
            f"{spelling(action.dest)[2:]} has {variable[1]}, but a file's variables are not expanded. "
            "Write the path out, or give that flag on the command line."
        )
    return word
