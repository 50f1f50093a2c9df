"""An optional feature whose package is missing names the extra that has it."""

import contextlib
import sys
import tomllib
from pathlib import Path

import pyarrow.parquet
import pytest

import megafp8.cli
from tests.runs import LLAMA, ROOT, words

PREPROCESS = "preprocess --output-prefix data --workers 1 --vocab-size 67 --tokenizer-type"
FEATURES = {
    "pyarrow": f"{PREPROCESS} NullTokenizer --input rows.parquet",
    "tiktoken": f"{PREPROCESS} TikTokenizer --tokenizer-model rows.json --input rows.json",
    "lm-eval": "eval run --tasks arc_easy",
    "tensorboard": f"train {LLAMA} --mock-data --tensorboard-dir events",
    "wandb": f"train {LLAMA} --mock-data --wandb-project p",
}
FOR_DEVELOPERS = "bench", "lint", "test"


def extras_by_package():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    return {each.split(">")[0]: extra for extra in extras if extra not in FOR_DEVELOPERS for each in extras[extra]}


@pytest.mark.parametrize(("package", "extra"), extras_by_package().items())
def test_a_feature_without_its_package_names_the_extra(package, extra, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["1 2"]}), "rows.parquet")
    Path("rows.json").write_text("[]")
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    monkeypatch.delitem(sys.modules, "megafp8.preprocess.tables", raising=False)  # It imports pyarrow at its top.
    with contextlib.suppress(SystemExit):  # Without TensorBoard, a run warns and goes on.
        megafp8.cli.main(words(FEATURES[package]))
    assert f"pip install 'megafp8[{extra}]'" in " ".join(capsys.readouterr().err.split())
