"""Write docs/flags.md from the flags' definitions: python -m tools.flag_reference"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from megafp8.cli.average import Averaging
from megafp8.cli.generate import Chat, Sampling
from megafp8.cli.samples import Selection
from megafp8.cli.train_tokenizer import TrainingConfig
from megafp8.config.config import sections
from megafp8.config.flags import flag_fields, shown_default, spelling, title
from megafp8.config.launch import LaunchFlags
from megafp8.config.megatron import table
from megafp8.inference.flags import LoadingConfig, ScoringConfig, TaskConfig
from megafp8.preprocess.documents import InputConfig
from megafp8.preprocess.encode import OutputConfig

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
| `samples`, `plan`, `inspect`, `eval`, `generate`, `doctor` | Exits with status 1 and a message, or 141 for the pipe. |

## Training

`megafp8 plan` and `megafp8 samples` take these too. [Launching](launching.md) shows how to keep them in a file.
"""


def page() -> str:
    training = [LaunchFlags, *sections().values()]
    parts = [INTRODUCTION, *(_section(f"### {title(section)}", section) for section in training)]
    renamed = [(f"`{old}`", f"`{new}`") for old, new in table("train").renamed.items()]
    parts += [_table("### Older spellings", ("flag", "means"), renamed), *_others("train")]
    parts.append("## `megafp8 preprocess`\n\nIt also takes the flags under [Tokenizer](#tokenizer).\n")
    parts += [_section("### Input", InputConfig), _section("### Output", OutputConfig), *_others("preprocess")]
    parts.append(_section("## `megafp8 train-tokenizer`\n\nIt also takes those under [Input](#input).", TrainingConfig))
    parts.append(_section("## `megafp8 samples`", Selection))
    parts.append(_section("## `megafp8 average`", Averaging))
    parts.append(_section("## `megafp8 eval`\n\nIt also takes those under [Input](#input).", ScoringConfig))
    parts += [_section("### Tasks", TaskConfig), _section("### The model, also in `generate`", LoadingConfig)]
    parts += [_section("## `megafp8 generate`", Sampling), _section("### Chat", Chat)]
    return "\n".join(parts)


def _section(heading: str, section: type) -> str:
    rows = []
    for field in flag_fields(section):
        negated = [spelling(f"no_{field.name}")] * field.metadata["negatable"]
        choices = f" One of {_code(field.metadata['choices'])}." if field.metadata["choices"] else ""
        limit = f" At most {field.metadata['at_most']:,}." if field.metadata["at_most"] else ""
        names = _code([spelling(field.name), *negated, *field.metadata["also"]])
        rows.append((names, shown_default(field), field.metadata["help"].replace("*", r"\*") + choices + limit))
    return _table(heading, ("flag", "default", "meaning"), rows)


def _others(command: str) -> Iterator[str]:
    for refused, heading in ((False, "### Accepted without effect"), (True, "### Refused")):
        groups: dict[str, list[str]] = {}
        for name, rule in table(command).rules.items():
            if rule.refused == refused:
                allowed = f" (unless {rule.value.replace('|', ' or ')})" if refused and rule.value else ""
                groups.setdefault(rule.reason, []).append(f"`{name}`{allowed}")
        yield _table(heading, ("reason", "flags"), [(reason, ", ".join(names)) for reason, names in groups.items()])


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(heading: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = (f"| {' | '.join(row)} |\n" for row in (header, ("---",) * len(header), *rows))
    return f"{heading}\n\n{''.join(lines)}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
