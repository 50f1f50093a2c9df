"""Conversations as people save them give the same tokens, and a bad one is named by file and line."""

import gzip
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from megafp8.errors import UserError
from tests.sft.chats import MISTRAL, opened, save_tokenizer, trained, turns, write

QUESTION, ANSWER = "why\n\ncafé", " null\u2028007"
MESSAGES = turns(QUESTION, ANSWER, system="river")
EXPECTED = (f"<s>[INST] river\n\n{QUESTION}[/INST] {ANSWER}</s>", [f" {ANSWER}</s>"])
SHAREGPT = [{"from": "Human", "value": QUESTION}, {"from": "gpt", "value": ANSWER, "markdown": None}]
LAYOUTS = [
    {"messages": MESSAGES, "prompt": "not this", "id": 7},
    {"messages": json.dumps(MESSAGES)},
    {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in MESSAGES]},
    {"conversations": SHAREGPT, "system": "river", "tools": ""},
    {"prompt": QUESTION, "completion": ANSWER, "system": "river", "messages": None},
    {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
    {"instruction": "why", "input": "café", "output": ANSWER, "system": "river", "history": []},
    {"instruction": QUESTION, "input": float("nan"), "output": ANSWER, "system": "river"},
    {"instruction": "why", "context": "café", "response": ANSWER, "system_prompt": "river"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in LAYOUTS)
GOOD = json.dumps({"messages": MESSAGES})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder, MISTRAL)
    return folder


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.jsonl", LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig")),
        ("a.txt", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps(LAYOUTS, indent=2).encode()),
    ],
    ids=["plain", "windows", "utf-16", "gzip", "array"],
)
def test_every_layout_in_every_text_container(name, data, folder, tmp_path):
    (tmp_path / name).write_bytes(data)
    assert trained(folder, "--train-data-path", tmp_path / name) == [EXPECTED] * len(LAYOUTS)


@pytest.mark.parametrize("save", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_a_folder_of_tables(save, folder, tmp_path):
    (tmp_path / "data").mkdir()
    for index, row in enumerate(LAYOUTS):
        save(pyarrow.Table.from_pylist([row, row]), tmp_path / f"data/{index}.parquet")
    assert trained(folder, "--train-data-path", tmp_path / "data") == [EXPECTED] * 2 * len(LAYOUTS)
    save(pyarrow.Table.from_pylist([{"text": "a"}]), tmp_path / "data/0.parquet")
    with pytest.raises(UserError, match=r"0\.parquet has none of the columns messages.*found: text"):
        trained(folder, "--train-data-path", tmp_path / "data")


def test_history_is_trained_and_a_prompts_answers_are_not(folder, tmp_path):
    rows = [
        {"instruction": "how", "output": 42, "history": [["a", "yes"]]},
        {"prompt": turns("b", "no", "how"), "completion": "red"},
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    found = trained(folder, "--train-data-path", tmp_path / "a.json")
    assert [passage.answers for passage in found] == [[" yes</s>", " 42</s>"], [" red</s>"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD[:-5], "not valid JSON"),
        ("[1]", "expected an object"),
        ('{"text": "a"}', "needs the keys messages.*text"),
        ('{"prompt": "a", "completion": null}', "needs the keys"),
        ('{"instruction": null, "input": "a", "output": "b"}', "needs the keys"),
        ('{"prompt": "a", "completion": true}', "'completion' must be text"),
        ('{"prompt": "a", "completion": "b", "prompt": "c"}', "comes 2 times"),
        ('{"prompt": "\\ud800", "completion": "b"}', "not valid UTF-8"),
        ('{"messages": "hello"}', "must be a list"),
        ('{"messages": ["hello"]}', "message 1 must be like"),
        ('{"messages": [{"role": "user"}]}', "message 1 has no content"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        (GOOD.replace("assistant", "asistant"), 'message 3 has the role "asistant"'),
        (GOOD.replace('"assistant"', '"assistant", "weight": 0.5'), "the weight 0.5"),
        (GOOD.replace("system", "user"), "Turns must alternate"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(line, message, folder, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(f"{GOOD}\n\n{line}\n{GOOD}\n")
    with pytest.raises(UserError, match=f"a.jsonl, line 3: .*{message}.*--sft-skip-bad-lines"):
        opened(folder, "--train-data-path", path)
    described, warning = opened(folder, "--train-data-path", path, "--sft-skip-bad-lines")[0].summary()
    assert "train 2 conversations" in described and f"skipped 1 bad conversations, first {path}, line 3" in warning


def test_conversations_without_an_answer_are_counted(folder, tmp_path):
    path, unanswered = tmp_path / "a.jsonl", json.dumps({"messages": turns("why")})
    path.write_text(f'{GOOD}\n{unanswered}\n{{"messages": []}}')
    warning = opened(folder, "--train-data-path", path)[0].summary()[1]
    assert warning == f"warning: dropped 2 conversations without an answer, first {path}, line 2"
    path.write_text(unanswered)
    with pytest.raises(UserError, match="holds no conversation with an answer"):
        opened(folder, "--train-data-path", path)


def test_decomposed_accents_are_kept_with_a_warning(folder, tmp_path):
    flags = "--train-data-path", write(tmp_path / "a.jsonl", [MESSAGES, turns("why", "cafe\u0301")])
    assert "1 conversations are not in Unicode's NFC" in opened(folder, *flags)[0].summary()[1]
    assert trained(folder, *flags)[1].answers == [" cafe\u0301</s>"]
