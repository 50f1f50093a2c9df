"""Write docs/flags.md from the flags' definitions: python -m tools.flag_reference"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from megafp8.cli import COMMANDS, module_of
from megafp8.config import Config, TokenizerConfig
from megafp8.config.extension import ExtensionConfig
from megafp8.config.flags import Parser, flag_fields, shown_default, spelling, title
from megafp8.config.megatron import table
from megafp8.inference.flags import LoadingConfig
from megafp8.preprocess.documents import InputConfig

PAGE = Path(__file__).resolve().parents[1] / "docs/flags.md"
INTRODUCTION = """# Flags

`python -m tools.flag_reference` writes this page from the flags' definitions. `--help` gives the same for each command,
and [Coming from Megatron](megatron.md) lists the differences.

## In every command

- **A flag given twice.** The last counts. If that drops a path, or words of a list, a note names them.
- **An empty value**, as from an unset shell variable, is refused. Where nothing is lost, as with `--wandb-project ""`,
  it counts as no value, and a note says so.
- **Paths.** A leading `~` or `~USER` is the home folder, also in quotes and after `=`. A path that is a URL, names an
  unknown user or ends in a carriage return is refused, unless a file of that very name exists.
- **Numbers.** NaN, infinity and anything beyond 1e38 are refused. Sizes have [limits](limits.md) too.
- **Errors** start with `megafp8: error:`. Under torchrun a node prints each distinct one once, whichever rank met it.
- **Text from a file** is shown with control characters escaped, as in `\\u001b`. A message loses the middle of any line
  over 1,000 characters. `generate` writes its text whole, and escapes it only on a terminal.

| with a full disk or a closed pipe under its output | the command |
|---|---|
| `train`, `pretrain`, `preprocess`, `merge`, `train-tokenizer`, `convert`, `average`, `report` | Warns and goes on. |
| `samples`, `plan`, `inspect`, `eval`, `audit`, `generate`, `doctor` | Exits with 1 and a message, or 141 for a pipe. |

## Training

`megafp8 plan` and `megafp8 samples` take these too. [Launching](launching.md) shows how to keep them in a file.
"""
SHARED = InputConfig, LoadingConfig  # Several commands take these, and training does not.
HEADER = "flag", "default", "meaning"


def parsers() -> dict[str, Parser]:
    """Of the commands that have flags of their own."""
    return {name: module_of(name).make_parser() for name in COMMANDS if name not in ("train", "pretrain")}


def page() -> str:
    training = Config.parser().sections
    parts = [INTRODUCTION, *map(_section, training)]
    renamed = [(f"`{old}`", f"`{new}`") for old, new in table("train").renamed.items()]
    parts += [_table("### Older spellings", ("flag", "means"), renamed), *_others("train")]
    parts += ["## Shared by the other commands\n", *map(_section, SHARED)]
    for name, parser in parsers().items():
        parts.append(_command(parser, training))
        if name == "preprocess":
            parts += _others(name)
    return "\n".join(parts)


def _command(parser: Parser, training: list[type]) -> str:
    text = f"## `{parser.prog}`\n\n{parser.description}"
    if set(training) <= set(parser.sections):
        text += " It also takes the [training flags](#training)."
    elif shared := [title(each) for each in parser.sections if each in (*SHARED, TokenizerConfig, ExtensionConfig)]:
        links = (f"[{name}](#{name.lower().replace(' ', '-')})" for name in shared)
        text += f" It also takes the flags under {', '.join(links)}."
    rows = [(_code(path.option_strings or [path.metavar or path.dest.upper()]), "", path.help) for path in parser.paths]
    rows += [row for section in parser.sections if section not in (*SHARED, *training) for row in _rows(section)]
    return _table(text, HEADER, rows)


def _section(section: type) -> str:
    return _table(f"### {title(section)}", HEADER, _rows(section))


def _rows(section: type) -> Iterator[tuple[str, str, str]]:
    for field in flag_fields(section):
        negated = [spelling(f"no_{field.name}")] if field.metadata["negatable"] else []
        choices = f" One of {_code(field.metadata['choices'])}." if field.metadata["choices"] else ""
        limit = f" At most {field.metadata['at_most']:,}." if field.metadata["at_most"] else ""
        names = _code([spelling(field.name), *negated, *field.metadata["also"]])
        yield names, shown_default(field), field.metadata["help"].replace("*", r"\*") + choices + limit


def _others(command: str) -> Iterator[str]:
    for refused, heading, condition in (False, "### Accepted without effect", "if"), (True, "### Refused", "unless"):
        groups: dict[str, list[str]] = {}
        for name, rule in table(command).rules.items():
            if rule.refused == refused:
                allowed = f" ({condition} {rule.value.replace('|', ' or ')})" if rule.names_values else ""
                groups.setdefault(rule.reason, []).append(f"`{name}`{allowed}")
        yield _table(heading, ("reason", "flags"), [(reason, ", ".join(names)) for reason, names in groups.items()])


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(heading: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = (f"| {' | '.join(row)} |\n" for row in (header, ("---",) * len(header), *rows))
    return f"{heading}\n\n{''.join(lines)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
