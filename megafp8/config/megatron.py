"""Rename, accept without effect, or refuse the Megatron flags that no section defines, as megatron.toml says."""

import argparse
import contextlib
import fnmatch
import functools
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from megafp8.config.dormant import may_be_dormant
from megafp8.config.flags import IDLE, Parser, is_empty, spelling
from megafp8.errors import UserError

ROPE = "--use-rotary-position-embeddings"
_SYNTAX: dict[str, dict[str, Any]] = {"": dict(action="store_true"), "N": dict(nargs=1), "N...": dict(nargs="*")}


@dataclass(frozen=True)
class Rule:
    """What holds for one flag, or for a family that ends in `*`."""

    reason: str
    refused: bool
    explain: bool  # Whether the start-up note gives the reason.
    value: str  # As in the table: "", "N" or "N...", or else the values that are accepted, as in "a|b".

    @property
    def names_values(self) -> bool:
        return self.value not in _SYNTAX

    def accepts(self, word: str) -> bool:
        with contextlib.suppress(ValueError):
            word = f"{float(word):g}"
        return word in self.value.split("|")

    @property
    def syntax(self) -> dict[str, Any]:
        """The arguments of `add_argument` that say how many words follow the flag."""
        if self.names_values:
            return _SYNTAX["N"]
        return _SYNTAX["N..." if self.refused else self.value]


@dataclass(frozen=True)
class Table:
    renamed: dict[str, str]
    rules: dict[str, Rule]

    def rule(self, name: str) -> Rule | None:
        return self.rules.get(name) or self.family_rule(name)

    def family_rule(self, name: str) -> Rule | None:
        families = (family for family in self.rules if "*" in family and fnmatch.fnmatchcase(name, family))
        return next((self.rules[family] for family in families), None)


@functools.cache
def table(command: str) -> Table:
    """The part of the table that holds for "train" or "preprocess"."""
    groups = tomllib.loads(resources.files("megafp8.config").joinpath("megatron.toml").read_text("utf-8"))

    def own(kind: str) -> list[dict[str, Any]]:
        return [group for group in groups[kind] if command in group.get("commands", ["train"])]

    renamed = {}
    for group in own("renamed"):
        renamed.update(group["flags"])
    rules = {}
    for kind in "idle", "refused":
        for group in own(kind):
            for entry in group["flags"].split():
                name, _, value = entry.partition("=")
                explain = group.get("explain", False)
                rules[name] = Rule(group["reason"], refused=kind == "refused", explain=explain, value=value)
    return Table(renamed, rules)


class MegatronParser(Parser):
    """`read` also gives, under "idle", each flag without effect and what the user should be told about it."""

    def __init__(self, prog: str, description: str, command: str) -> None:
        super().__init__(prog, description)
        self.epilog = "Megatron's other flags are accepted and listed as having no effect, or refused with the reason."
        self._table = table(command)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """The table has families of flags, so argparse is told only of those that this command line uses."""
        words = self._renamed(argv)
        names = dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("--"))
        rules = {name: rule for name in names if name not in self.defined and (rule := self._table.rule(name))}
        for name, rule in rules.items():
            if name not in self._option_string_actions:
                syntax = _SYNTAX["N..."] if may_be_dormant(name) else rule.syntax
                self.add_argument(name, dest=name, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **syntax)
        values, problems = self.read_known(words)
        idle, refused = values.pop(IDLE), {}
        for name, rule in rules.items():
            if name not in values:
                continue
            given = values.pop(name)
            is_accepted = rule.names_values and len(given) == 1 and rule.accepts(given[0])
            if rule.names_values and not (rule.refused or is_accepted):
                rule = self._table.family_rule(name) or rule
            if is_accepted or not rule.refused:
                idle[name] = rule.reason if rule.explain else ""
            else:
                refused[f"{name} {given[0]}" if rule.value else name] = rule.reason
        idle.update({spelling(dest): "its value is empty" for dest, value in values.items() if is_empty(value)})
        problems += [f"Cannot honour {names}: {reason}." for reason, names in _by_reason(refused.items()).items()]
        if problems:
            raise UserError("\n".join(problems))
        return {**values, IDLE: tuple(idle.items())}

    @property
    def defined(self) -> list[str]:
        return [name for name, action in self._option_string_actions.items() if action.dest != name]

    def suggestible(self) -> list[str]:
        idle = [name for name, rule in self._table.rules.items() if not rule.refused and "*" not in name]
        return [*self.defined, *self._table.renamed, *idle]

    def refused(self) -> list[str]:
        return [name for name, rule in self._table.rules.items() if rule.refused and "*" not in name]

    def _renamed(self, argv: Sequence[str]) -> list[str]:
        if ROPE in argv:
            argv = [*argv, ROPE]  # In Megatron it wins wherever it stands.
        words = []
        for word in argv:
            name, equals, value = word.partition("=")
            new = self._table.renamed.get(name)
            words += (new + equals + value).split() if new else [word]
        return words


def idle_line(idle: Iterable[tuple[str, str]]) -> str:
    """One line that names every flag once, with the reasons that are given."""
    groups = sorted(_by_reason(idle).items(), key=lambda group: bool(group[0]))
    return "; ".join(f"{names} ({reason})" if reason else names for reason, names in groups)


def _by_reason(flags: Iterable[tuple[str, str]]) -> dict[str, str]:
    groups: dict[str, list[str]] = {}
    for name, reason in flags:
        groups.setdefault(reason, []).append(name)
    return {reason: ", ".join(names) for reason, names in groups.items()}
