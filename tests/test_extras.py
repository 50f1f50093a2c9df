"""What an installation without the extras gets, and what it says of the features that need them."""

import contextlib
import importlib.metadata
import sys
import tomllib
from pathlib import Path

import pyarrow.parquet
import pytest
from packaging.requirements import Requirement

import megafp8.cli
from tests.runs import LLAMA, ROOT, words

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PREPROCESS = "preprocess --output-prefix data --workers 1 --vocab-size 67 --tokenizer-type"
FEATURES = {
    "pyarrow": f"{PREPROCESS} NullTokenizer --input rows.parquet",
    "tiktoken": f"{PREPROCESS} TikTokenizer --tokenizer-model rows.json --input rows.json",
    "lm-eval": "eval run --tasks arc_easy",
    "tensorboard": f"train {LLAMA} --mock-data --tensorboard-dir events",
    "wandb": f"train {LLAMA} --mock-data --wandb-project p",
}
FOR_DEVELOPERS = "bench", "lint", "test"


def test_it_gets_a_release_of_tokenizers_with_the_interface_that_the_tests_have():
    """Here transformers holds that library back. Alone, pip would take its latest."""
    [ours] = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "tokenizers"]
    assert importlib.metadata.version("tokenizers") in ours.specifier and "1.0.0" not in ours.specifier


def extras_by_package():
    extras = PROJECT["optional-dependencies"]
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
