"""Parquet and Arrow files, and the folders that `datasets` saves."""

import gzip
import json
import tracemalloc

import pytest

from megafp8.errors import UserError
from megafp8.preprocess.documents import DocumentReader, InputConfig
from tests.preprocess.samples import documents, notes, saved

arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

TEXTS = ["", "Café 東京 😀", "two\nlines", "two\nlines", " last "]


def table_bytes(kind, column=TEXTS, **options):
    table = arrow.table({"id": range(len(column)), "text": column})
    sink = arrow.BufferOutputStream()
    if kind == "parquet":
        parquet.write_table(table, sink, **options)
    else:
        start = {"file": arrow.ipc.new_file, "stream": arrow.ipc.new_stream}[kind]
        with start(sink, table.schema, options=arrow.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
@pytest.mark.parametrize("name", ["a.arrow", "a.parquet", "a.txt", "a.jsonl.gz", "data"])
def test_the_content_tells_the_format_whatever_the_name(tmp_path, kind, name):
    assert documents(saved(tmp_path / name, table_bytes(kind, compression="zstd"))) == TEXTS


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_every_type_that_holds_text_is_read(tmp_path, kind):
    columns = [arrow.array(TEXTS, each) for each in (arrow.large_string(), arrow.string_view(), arrow.binary())]
    columns.append(arrow.array(TEXTS).dictionary_encode())
    for column in columns:
        assert documents(saved(tmp_path / "a", table_bytes(kind, column))) == TEXTS
    for each in (arrow.list_(arrow.string()), arrow.large_list(arrow.binary()), arrow.list_(arrow.string(), 2)):
        column = arrow.array([[text, "end"] for text in TEXTS], each)
        assert documents(saved(tmp_path / "a", table_bytes(kind, column))) == [f"{text}|end" for text in TEXTS]


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_what_is_not_text_is_named(tmp_path, kind):
    with pytest.raises(UserError, match=r"row 3: 'text' must be a string .* null"):
        documents(saved(tmp_path / "a", table_bytes(kind, ["a", "b", None])))
    with pytest.raises(UserError, match=r"no column 'body'\. Columns found: id, text"):
        documents(tmp_path / "a", json_keys=("body",))


def test_streams_may_be_joined_and_compressed(tmp_path):
    assert documents(saved(tmp_path / "a", gzip.compress(table_bytes("stream") * 2))) == TEXTS * 2
    with pytest.raises(UserError, match=r"Parquet data, .* compressed file"):
        documents(saved(tmp_path / "a", gzip.compress(table_bytes("parquet"))))


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_a_cut_anywhere_is_refused(tmp_path, kind):
    data = table_bytes(kind)
    for length in range(0, len(data), 8):  # Arrow's batches end at multiples of 8.
        with pytest.raises(UserError, match=r"a\.arrow"):
            documents(saved(tmp_path / "a.arrow", data[:length]))


def test_an_arrow_offset_outside_its_buffer_is_refused(tmp_path):
    offsets = arrow.array([0, 3, 7], arrow.int32()).buffers()[1].to_pybytes()
    data = table_bytes("stream", ["one", "four"]).replace(offsets, offsets[:7] + b"\x70" + offsets[8:])
    with pytest.raises(UserError, match="as Arrow: it is damaged"):
        documents(saved(tmp_path / "a", data))


def test_no_damaged_byte_of_parquet_loses_a_row_or_ends_the_process(tmp_path):
    data = table_bytes("parquet", store_schema=False)
    refusals = 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 2
        try:
            assert len(documents(saved(tmp_path / "a.parquet", damaged))) == len(TEXTS)
        except UserError:
            refusals += 1
    assert refusals > 50


def test_parquet_s_checksums_are_used(tmp_path):
    data = table_bytes("parquet", compression="none", write_page_checksum=True, write_statistics=False)
    with pytest.raises(UserError, match="as Parquet: it is damaged"):
        documents(saved(tmp_path / "a", data.replace(b"lines", b"links")))


@pytest.mark.parametrize(("kind", "as_list"), [("parquet", False), ("parquet", True), ("stream", False)])
def test_a_repeated_value_is_not_unpacked_for_every_row(tmp_path, monkeypatch, kind, as_list):
    monkeypatch.setattr("megafp8.preprocess.tables._BATCH_BYTES", 1_000_000)
    monkeypatch.setattr("megafp8.preprocess.tables.MAX_PARQUET_EXPANSION", 10**6)
    column = arrow.DictionaryArray.from_arrays([0] * 200 + [1], ["x" * 500_000, "short"])
    if as_list:
        column = arrow.ListArray.from_arrays([0, 200, 201], column)
    options = {"store_schema": False} if kind == "parquet" else {}
    path = saved(tmp_path / "a", table_bytes(kind, column, **options))
    before = arrow.total_allocated_bytes()
    kinds = []
    tracemalloc.start()
    try:
        for record in DocumentReader(InputConfig(input=(str(path),), max_document_chars=1000)):
            kinds.append(record.kind)
            python_peak = tracemalloc.get_traced_memory()[1]
            assert arrow.total_allocated_bytes() - before + python_peak < 10_000_000  # All the copies take 100 MB.
    finally:
        tracemalloc.stop()
    assert kinds == ["large"] * (len(column) - 1) + ["value"]


def test_parquet_that_would_unpack_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("megafp8.preprocess.tables._BATCH_BYTES", 1_000_000)
    with pytest.raises(UserError, match="The limit is 1,000 times the stored size"):
        documents(saved(tmp_path / "a", table_bytes("parquet", ["x" * 2_000_000], compression="zstd")))


def save_to_disk(folder, shards):
    names = [f"data-{number:05}-of-{len(shards):05}.arrow" for number in range(len(shards))]
    for name, shard in zip(names, shards, strict=True):
        saved(folder / name, table_bytes("stream", shard))
    saved(folder / "state.json", json.dumps({"_data_files": [{"filename": name} for name in names]}, indent=2))
    saved(folder / "dataset_info.json", json.dumps({"citation": ""}, indent=2))


def test_a_saved_dataset_gives_the_shards_that_it_lists(tmp_path):
    save_to_disk(tmp_path, [["from an earlier save"]])
    save_to_disk(tmp_path, [TEXTS[:2], TEXTS[2:]])
    saved(tmp_path / "cache-0123.arrow", table_bytes("stream"))
    assert documents(tmp_path) == TEXTS
    [note] = notes(tmp_path)
    assert "4 other files" in note and "cache-0123.arrow" in note and "data-00000-of-00001.arrow" in note
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"00001-of-00002\.arrow is missing"):
        documents(tmp_path)
    saved(tmp_path / "state.json", "[" * 5000)
    with pytest.raises(UserError, match="does not list"):
        documents(tmp_path)


def test_reading_every_split_is_mentioned(tmp_path):
    save_to_disk(tmp_path / "train", [["learn"]])
    save_to_disk(tmp_path / "test", [["exam"]])
    saved(tmp_path / "dataset_dict.json", '{"splits": ["train", "test"]}')
    assert documents(tmp_path) == ["exam", "learn"]
    assert "Read all the splits" in notes(tmp_path)[-1]
    assert "Read all the splits" not in notes(tmp_path / "train")[-1]
