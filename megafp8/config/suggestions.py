"""Say what is wrong with the words of a command line that no flag took."""

import difflib
from collections.abc import Collection, Iterable, Sequence

LEAST_LIKENESS = 0.8  # About a slip in every fifth letter. Less alike, and it is another flag with a shared word.


def unknown_words(words: Sequence[str], working: Collection[str], refused: Collection[str]) -> list[str]:
    """A line on each unknown flag."""
    names = dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("--"))
    if not names:
        return [f"No flag takes the words {' '.join(words)!r}. Check the flag before them, and any quoting."]
    lines = []
    for name in names:
        near = _nearest(name, [*working, *refused])
        # A slip in a refused flag's name is no call for the next most similar, which does something else.
        advice = f"Did you mean {near}?" if near in working else "See --help for the flags."
        if name.startswith("--no-") and f"--{name[5:]}" in working and "--unset" in working and near is None:
            advice += f" To drop --{name[5:]} from --config or --model, give --unset {name[5:]}."
        lines.append(f"Unknown flag {name}. {advice}")
    return lines


def unknown_key(key: str, working: Collection[str], refused: Collection[str]) -> str:
    """For a flag that is named without its leading dashes."""
    near = _nearest(key, [*working, *refused])
    advice = f"Did you mean {near[2:]}?" if near and near in working else "See --help for the flags."
    return f"Unknown key {key}. {advice}"


def meant_flag(name: str, known: Iterable[str]) -> str:
    """A sentence to add to a message, or nothing."""
    near = _nearest(name, list(known))
    return f" Did you mean {near}?" if near and near != name else ""


def _nearest(name: str, known: Sequence[str]) -> str | None:
    """Never a flag's opposite, which differs from it by only a few letters."""
    bare = _bare(name)
    by_bare_name = {_bare(each): each for each in known if _switches_off(_bare(each)) == _switches_off(bare)}
    matches = difflib.get_close_matches(bare, by_bare_name, n=1, cutoff=LEAST_LIKENESS)
    # In a short name, two swapped letters are already too many for that measure.
    matches += [each for each in by_bare_name if sorted(each) == sorted(bare)]
    return by_bare_name[matches[0]] if matches else None


def _bare(name: str) -> str:
    """Without the leading dashes, which make any two short flags look alike."""
    return name.lstrip("-").replace("_", "-").lower()


def _switches_off(bare_name: str) -> bool:
    return bare_name.startswith(("no-", "disable-"))
