"""Sizes and tables."""

import pytest

from megafp8.console import size_text, table_lines


def test_sizes_keep_a_tenth_of_a_gigabyte_however_large():
    sizes = [0, 999, 1000, 329_400_000, 1_266_100_000_000]
    assert list(map(size_text, sizes)) == ["0 B", "999 B", "1.0 kB", "329.4 MB", "1266.1 GB"]


@pytest.mark.parametrize("terminal", ["xterm-256color", "dumb"])
def test_a_table_keeps_its_text_whatever_the_terminal(terminal, monkeypatch):
    for name, value in {"TERM": terminal, "COLUMNS": "20", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    text = "[1, 2] [bold]a[/b] :smile:" + " word" * 100
    assert table_lines([["a", text], ["long", "b\nc"]], justify="left") == [f"a     {text}", "long  b", "      c"]
    assert table_lines([["", "1"], ["a", "234"]], justify="right") == ["     1", "a  234"]
