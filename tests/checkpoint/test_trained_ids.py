"""A checkpoint's tokenizer goes on giving the ids that its model was trained on."""

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megafp8.formats.detect import open_checkpoint
from megafp8.tokenizer import carried, conversions
from megafp8.tokenizer.restated import restated
from tests import engines
from tests.checkpoint.models import command
from tests.runs import LLAMA, train
from tests.tokenizer import folders
from tests.tokenizer.folders import END, write_json

TEXT = f"The object</s>class{END} x"


def spaced_gpt2(folder):
    folders.write_tokenizer_json(folder, {"add_prefix_space": True})
    write_json(folder / "config.json", {"model_type": "gpt2"})


def mistral(folder):
    settings = {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True, **folders.LLAMA_TOKENS}
    write_json(folder / "tokenizer_config.json", settings)
    conversions.from_sentencepiece(folders.sentencepiece_model()).save(str(folder / "tokenizer.json"))
    write_json(folder / "config.json", {"model_type": "mistral"})


def run_on(folder):
    return LLAMA, "--mock-data --tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder


def save_without_model_keys(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(carried, "gather", lambda find, folder: {})
        train(*run_on(folder), "--exit-interval 2 --save", folder / "run")
    assert not list(folder.glob(f"run/*/tokenizer/{carried.MODEL_KEYS}"))


@pytest.mark.parametrize("write", [spaced_gpt2, mistral])
def test_a_copy_without_the_model_s_type_keeps_its_ids_and_exports_them(write, tmp_path, monkeypatch):
    write(tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    save_without_model_keys(tmp_path, monkeypatch)
    assert open_checkpoint(str(tmp_path / "run")).tokenizer()[1].encode(TEXT) == ids
    command("convert", tmp_path / "run", tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export")(TEXT).input_ids == ids


def test_such_a_run_keeps_its_ids_when_the_flags_name_its_folder(tmp_path, monkeypatch):
    greedy = {"0": {"content": END, "special": True, "rstrip": True}}
    folders.write_tokenizer_json(tmp_path, {"added_tokens_decoder": greedy})
    ids = folders.byte_level_model().encode(TEXT).ids
    save_without_model_keys(tmp_path, monkeypatch)
    assert engines.build(*run_on(tmp_path)).tokenizer.encode(TEXT) != ids
    train(*run_on(tmp_path), "--load", tmp_path / "run", "--save", tmp_path / "run")
    assert open_checkpoint(str(tmp_path / "run"), 4).tokenizer()[1].encode(TEXT) == ids


def test_a_resume_keeps_its_ids_when_the_folder_has_lost_the_model_s_type(tmp_path):
    spaced_gpt2(tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    train(*run_on(tmp_path), "--exit-interval 2 --save", tmp_path / "run")
    (tmp_path / "config.json").unlink()
    resumed = engines.build(*run_on(tmp_path), "--exit-interval 2 --load", tmp_path / "run")
    assert resumed.changes == []
    assert resumed.tokenizer.encode(TEXT) == restated(resumed.tokenizer)[0].encode(TEXT).ids == ids


@pytest.mark.parametrize("setting", [{}, {"legacy": True}, {"add_prefix_space": True}], ids=str)
def test_an_export_warns_if_llama_s_class_will_give_other_ids(setting, tmp_path, capsys):
    mistral(tmp_path)
    (tmp_path / "config.json").unlink()
    write_json(
        tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", **folders.LLAMA_TOKENS} | setting
    )
    train(*run_on(tmp_path), "--exit-interval 1 --save", tmp_path / "run")
    command("convert", tmp_path / "run", tmp_path / "export")
    warned = "load it with PreTrainedTokenizerFast" in capsys.readouterr().err
    text = f" {TEXT}"
    ids = open_checkpoint(str(tmp_path / "run")).tokenizer()[1].encode(text)
    assert warned == (AutoTokenizer.from_pretrained(tmp_path / "export")(text).input_ids != ids)
    assert PreTrainedTokenizerFast.from_pretrained(tmp_path / "export")(text).input_ids == ids
