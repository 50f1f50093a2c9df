"""Lists of datasets, as people write them in files."""

import os
from pathlib import Path

import pytest

from megafp8.data import lists
from megafp8.errors import UserError
from tests.data.corpora import open_streams, read, unique_dataset


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    unique_dataset("a", 0, 200)
    unique_dataset("b#1", 1000, 200)


def from_file(content):
    Path("list").write_bytes(content.encode() if isinstance(content, str) else content)
    flags = ["--per-split-data-args-path", "list"]
    if not Path("list").read_bytes().startswith((b"{", b"[")):
        flags = ["--data-args-path", "list", "--split", "1"]
    return read(open_streams(*flags).train, 0, 20)


@pytest.mark.parametrize(
    "content",
    [
        "# web text\n0.75 a  # 3 of 4\n#0.1 old\n\n0.25 b#1",
        '0.75 \'a\' \\\r\n"0.25" "b#1"\r\n',
        "0.75 ~/a 0.25 ~/b#1",
        "\ufeff0.75\u00a0a\n\ufeff0.25\tb#1\n",
        "# caf\u00e9\r3 a\r1 b#1\r0 ''".encode("utf-16"),
        '{"train": [0.75, "~/a", "0.25", "b#1"], "valid": [], "test": null}',
        '{"train": "3 a # web\\n1 b#1"}',
    ],
)
def test_every_spelling_gives_the_same_blend(content):
    assert from_file(content) == read(open_streams("--data-path", 3, "a", 1, "b#1", "--split", "1").train, 0, 20)


def test_quotes_keep_a_prefix_with_spaces_whole():
    unique_dataset("my data/it's", 0, 200)
    assert from_file('"my data/it\'s"') == from_file("a")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n", "list: the list of datasets is empty"),
        ("1 a\n1 a\na\n", "list, line 3: 1 looks like a weight, but 'a' follows none"),
        ("1 a\n2\n", "line 2: 2 looks like a weight, but no dataset follows"),
        ("1 a\n\n1 lost", r"line 3: There is no file lost\.idx"),
        ("0,7 a\n0,3 a", "line 1: '0,7' is neither a weight nor a dataset"),
        ("70% a", "'70%' is neither"),
        ("0.7,a", r"'0\.7,a' is neither"),
        ("1 a\n-1 a", "line 2: a weight must be finite and not negative"),
        ("1e308 a 1e308 a", "their sum must be finite"),
        ("1 $DATA/a", "Variables and wildcards are not expanded"),
        ("1 ''", "prefix is empty"),
        ("1 a 1 ~\0/a", "characters that no path can"),
        ("x" * 300, "File name too long"),
        ("x" * 5000, "limit of 4,096 characters"),
        (b"# caf\xe9\na", "not UTF-8"),
        ('{"train": "a",\n}', "line 2: not valid JSON at '}'.*trailing commas"),
        ("[" * 5000, "nested too deeply"),
        ('{"train": "a", "train": "b#1"}', "the key train twice"),
        ('{"train": "a", "validation": "a"}', "the key 'validation'"),
        ('{"train": [[1, "a"]]}', "under train: give a flat list"),
        ('{"train": {"a": 1}}', "under train: give a flat list"),
        ('{"train": ["\\ud800"]}', "characters that no path can"),
        (f'{{"train": [{"9" * 5000}, "a"]}}', "must be finite"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_with_its_place(content, message):
    with pytest.raises(UserError, match=message):
        from_file(content)


def test_sizes_past_the_limits_are_refused(monkeypatch):
    with open("huge", "wb") as file:
        file.truncate(10**11)
    with pytest.raises(UserError, match="limit of 16,000,000 bytes"):
        open_streams("--data-args-path", "huge")
    os.remove("huge")
    monkeypatch.setattr(lists, "MAX_DATASETS", 3)
    assert len(from_file("1 a " * 3)) == 20
    for content in ("a " * 4, "1 a " * 4):
        with pytest.raises(UserError, match="limit of 3 datasets"):
            from_file(content)


def test_a_dangling_link_and_a_pipe_are_called_what_they_are():
    os.symlink("gone.idx", "link.idx")
    os.mkfifo("pipe.idx")
    for prefix, message in (("link", r"link to gone\.idx, which does not exist"), ("pipe", "not a plain file")):
        with pytest.raises(UserError, match=message):
            from_file(prefix)


@pytest.mark.parametrize("flags", [["--data-path", "\r" * 5000], ["--data-path", "a", "--split", "-1" * 9000 + " "]])
def test_a_long_word_gives_a_short_message(flags):
    with pytest.raises(UserError) as refusal:
        open_streams(*flags)
    assert len(str(refusal.value)) < 1100
