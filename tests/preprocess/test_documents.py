"""Files as people have them give the same documents, or a message that names the cause."""

import bz2
import functools
import gzip
import io
import json
import lzma
import os
import threading

import pytest

from megafp8.errors import UserError
from megafp8.preprocess.documents import DocumentReader, InputConfig
from tests.preprocess.samples import documents, saved

TEXTS = ["", "Café 東京 😀", 'two\nlines, "quoted" ] } \u2028 \\', "x" * 70_000, " last "]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PROSE = "First café.\nSecond 東京 line.\n\n \nThird.\n"


def zstd(data):
    return pytest.importorskip("zstandard").compress(data)


def in_two(compress):
    return lambda text: compress(text.encode()[:20]) + compress(text.encode()[20:])


RESAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "gzip": in_two(gzip.compress),
    "zstd": in_two(zstd),
    "pzstd": lambda text: b"P*M\x18\x04\0\0\0size" + zstd(text.encode()),
    "bzip2": in_two(bz2.compress),
    "xz": in_two(lzma.compress),
    "gzip twice": lambda text: gzip.compress(gzip.compress(text.encode())),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("variant", RESAVED)
def test_resaved_files_give_the_same_documents(tmp_path, variant):
    assert documents(saved(tmp_path / "a.jsonl", RESAVED[variant](JSONL))) == TEXTS
    assert documents(saved(tmp_path / "a.json", RESAVED[variant](json.dumps(ROWS, indent=1)))) == TEXTS
    assert documents(saved(tmp_path / "a.txt", RESAVED[variant](PROSE))) == [PROSE]


@pytest.mark.parametrize("variant", ["plain", "gzip", "zstd", "bzip2", "xz"])
@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz"])
def test_the_content_tells_the_compression_whatever_the_suffix(tmp_path, variant, suffix):
    assert documents(saved(tmp_path / f"a.jsonl{suffix}", RESAVED[variant](JSONL))) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("start", ["“Quoted”", "Жизнь", "一", "BZh9"])
def test_prose_may_start_with_anything(tmp_path, start, encoding):
    assert documents(saved(tmp_path / "a.txt", (start + PROSE).encode(encoding))) == [start + PROSE]


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "1e99999999999999999999", "9" * 40, '"\\ud83d cut"'])
def test_an_array_may_hold_whatever_python_reads_beside_the_text(tmp_path, value):
    assert documents(saved(tmp_path / "a.json", f'[{{"other": {value}, "text": "a"}}]')) == ["a"]


@pytest.mark.parametrize("name", ["a.json", "A.JSONL", "a.txt", "data"])
@pytest.mark.parametrize(
    "content",
    [
        JSONL.rstrip(),
        "\n" + JSONL.replace("}\n", "} \n\n\t\n"),
        JSONL.replace("}\n", "}\n\ufeff"),
        json.dumps(ROWS),
        json.dumps(ROWS[:2]) + "\n" + json.dumps(ROWS[2:]),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=["no last newline", "blank lines", "joined with marks", "array", "arrays", "indented objects"],
)
def test_json_is_recognised_in_any_layout_under_any_name(tmp_path, name, content):
    assert documents(saved(tmp_path / name, content)) == TEXTS


def test_an_array_is_read_wherever_its_buffer_ends(tmp_path, monkeypatch):
    rows = [{"text": "é😀\n" * count, "score": -1.5e-7, "kept": [True, None]} for count in range(9)]
    path = saved(tmp_path / "a.json", json.dumps(rows))
    for size in range(1, 60):
        monkeypatch.setattr("megafp8.preprocess.json_values._READ_CHARS", size)
        assert documents(path, input_format="json") == [row["text"] for row in rows]


def test_parquet_columns_are_keys(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = {"text": TEXTS, "raw": [text.encode() for text in TEXTS], "parts": [["a", "b"]] * 4 + [None]}
    path = tmp_path / "a.parquet"
    parquet.write_table(arrow.table(table), path, row_group_size=2)
    assert documents(path) == documents(path, json_keys=("raw",)) == TEXTS
    with pytest.raises(UserError, match=r"row 5: 'parts' must be a string .* null"):
        documents(path, json_keys=("parts",))
    with pytest.raises(UserError, match="Columns found: text, raw, parts"):
        documents(path, json_keys=("body",))
    with pytest.raises(UserError, match="as Parquet"):
        documents(saved(path, path.read_bytes()[:-20]))


def test_plain_text_is_cut_as_asked(tmp_path):
    path = saved(tmp_path / "a.txt", PROSE)
    assert documents(path, text_unit="paragraph") == ["First café.\nSecond 東京 line.", "Third."]
    assert documents(path, text_unit="line") == ["First café.", "Second 東京 line.", "Third."]
    assert documents(saved(path, "[1] A note {x}")) == ["[1] A note {x}\n"]
    assert documents(saved(path, PROSE.rstrip())) == documents(saved(path, PROSE + "\n\n")) == [PROSE]
    assert documents(saved(path, JSONL), input_format="text") == [JSONL]
    assert documents(saved(path, "café".encode("cp1252")), encoding="cp1252") == ["café\n"]


def test_files_globs_and_folders_are_read_once_each_in_order(tmp_path):
    for name in ("b.txt", "a.txt", "sub/c.md", "README.md", "x.py", ".hidden/d.txt", "[odd].txt"):
        saved(tmp_path / name, name)
    names = functools.partial(documents, text_unit="line")
    assert names(tmp_path) == ["[odd].txt", "a.txt", "b.txt", "sub/c.md"]
    assert names(tmp_path / "b.txt", tmp_path / "?.*") == ["b.txt", "a.txt", "x.py"]
    assert names(tmp_path / "[odd].txt", tmp_path / "**" / "c.*") == ["[odd].txt", "sub/c.md"]
    assert [path.name for path in DocumentReader(InputConfig(input=(str(tmp_path),))).passed_over] == [
        ".hidden",
        "README.md",
        "x.py",
    ]
    with pytest.raises(UserError, match="matches no file"):
        documents(tmp_path / "*.jsonl")


def test_text_that_only_looks_deep_or_repeated_is_read(tmp_path):
    rows = ['{"text": "a", "meta": ' + "[" * 499 + "]" * 499 + "}", json.dumps({"text": "[" * 2000})]
    rows += ['{"text": "b", "meta": {"text": "c", "text": "d"}}', '{"text": "e", "text": "e"}']
    assert documents(saved(tmp_path / "a.jsonl", "\n".join(rows))) == ["a", "[" * 2000, "b", "e"]


def test_a_huge_limit_allocates_nothing(tmp_path):
    assert documents(saved(tmp_path / "a.txt", PROSE), max_document_chars=10**15) == [PROSE]


def test_a_pipe_that_starts_with_one_byte_is_unpacked(tmp_path, monkeypatch):
    class Trickle(io.FileIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[:1])

    path = saved(tmp_path / "a", gzip.compress(JSONL.encode()))
    monkeypatch.setattr(io, "FileIO", Trickle)
    assert documents(path) == TEXTS


def test_a_pipe_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=saved, args=(tmp_path / "pipe", gzip.compress(JSONL.encode())))
    writer.start()
    assert documents(tmp_path / "pipe") == TEXTS
    writer.join()


@pytest.mark.parametrize("compress", [gzip.compress, zstd, bz2.compress, lzma.compress])
def test_a_compressed_file_that_was_cut_short_is_refused(tmp_path, compress):
    with pytest.raises(UserError, match="cut short"):
        documents(saved(tmp_path / "a.jsonl", compress(JSONL.encode())[:-3]))


@pytest.mark.parametrize("compress", [gzip.compress, zstd, bz2.compress, lzma.compress])
def test_a_compressed_file_that_was_altered_is_refused(tmp_path, compress):
    data = compress(JSONL.encode())
    with pytest.raises(UserError, match=r"a\.jsonl: it is damaged"):
        documents(saved(tmp_path / "a.jsonl", data[:10] + b"\xff" * 20 + data[30:]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b', "line 2: not valid JSON"),
        ("a.json", '["a", "b"]', "line 1: expected an object"),
        ("a.json", '[{"text": "a"},\n{"text": "\\ud83d b"}]', "line 2: .* half of a surrogate pair"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 100_000, "line 2: the JSON is nested more than 500"),
        ("a.txt", "one\ntwo\ncafé".encode("cp1252"), "line 3: the text is not valid UTF-8"),
        ("a.txt", "one two".encode("utf-16")[:-1], "cut short"),
        ("a.json", '[{"text": "a", "meta": ' + "[" * 500 + "]" * 500 + "}]", "line 1: the JSON is nested more than"),
        ("a.json", '[{"text": "a", "meta": ' + "[" * 100_000, "line 1: the JSON is nested more than"),
        ("a.jsonl", '{"text": "a", "id": 1, "text": "b"}', "line 1: the key 'text' comes 2 times"),
        ("a.jsonl", json.dumps(dict.fromkeys(["\ud800", *range(999)])), r"found: '\\ud800', 0, .* 18 and 980 more"),
        ("a.lz4", b"\x04\x22\x4d\x18\x64\x40\xa7some words", "compressed with lz4"),
        ("a.gz", functools.reduce(lambda data, _: gzip.compress(data), range(5), b"a"), "more than 4 times over"),
        ("a.parquet", "<html>Not found</html>", "neither Parquet nor Arrow"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", '// exported\n{"text": "a"}', "line 1: not valid JSON .* near '// exported'"),
        ("a.csv", "id,text\n1,a\n", "is a table"),
        ("a.zip", b"PK\x03\x04rest", "is an archive"),
        ("a.bin", bytes(range(8)) * 100 + bytes(999), "is not text"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(21),
)
def test_bad_files_name_their_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents(saved(tmp_path / name, content))


@pytest.mark.parametrize(
    ("start", "unit"), [('{"text": "', "file"), ('[{"text": "', "file"), ("", "file"), ("", "line"), ("", "paragraph")]
)
def test_an_oversized_document_is_refused_before_it_is_all_read(tmp_path, start, unit):
    # Reading to the end would meet the missing trailer first.
    path = saved(tmp_path / "a", gzip.compress((start + "word " * 400_000).encode())[:-8])
    with pytest.raises(UserError, match="line 1: the document is longer than --max-document-chars 1000"):
        documents(path, max_document_chars=1000, text_unit=unit)


def test_reading_goes_on_after_an_oversized_paragraph(tmp_path):
    path = saved(tmp_path / "a.txt", "12345\n\n123\n456\n7\n\n" + "x" * 50 + "\ny\n\nend")
    records = DocumentReader(InputConfig(input=(str(path),), text_unit="paragraph", max_document_chars=5))
    assert [(record.number, record.value) for record in records] == [(1, "12345"), (3, None), (7, None), (10, "end")]
