"""Make text that came from a file safe to show: nothing in it steers a terminal, and it does not flood one."""

import re

MAX_LINE_CHARS = 1000
MAX_MESSAGE_LINES = 100
MAX_MESSAGE_CHARS = 6000

# Control characters but tab and newline; what breaks a line or reorders it; and surrogates, which no stream encodes.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """The escapes are JSON's, so a line of JSON keeps its meaning."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def short_lines(text: str, longest: int = MAX_LINE_CHARS) -> str:
    """`text` escaped, with none of its lines over `longest` characters."""
    return "\n".join(_without_middle(line, longest) for line in escaped(text).split("\n"))


def short_field(text: str, longest: int = MAX_LINE_CHARS) -> str:
    """A value from a file, as one short line."""
    return short_lines(text.replace("\n", "\\n"), longest)


def short_message(text: str) -> str:
    """`text` escaped, and short as a whole."""
    lines = short_lines(text).split("\n")
    shown = lines
    kept = min(len(lines), MAX_MESSAGE_LINES) // 2  # At each end.
    while len(shown) > MAX_MESSAGE_LINES or len("\n".join(shown)) > MAX_MESSAGE_CHARS:
        kept -= 1
        shown = [*lines[:kept], f"[{len(lines) - 2 * kept:,} lines left out]", *lines[-kept:]]
    return "\n".join(shown)


def _without_middle(line: str, longest: int) -> str:
    """A message starts with its cause and ends with its fix. What it quotes lies between them."""
    if len(line) <= longest:
        return line
    kept = longest * 2 // 5  # Leaves room for the mark, so that a second pass changes nothing.
    return f"{line[:kept]} [{len(line) - 2 * kept:,} characters left out] {line[-kept:]}"
