"""Tokenizers that come without a tokenizer.json, or without an EOS, and what is carried with them."""

import json

import numpy as np
import pytest

from megafp8.config import TokenizerConfig
from megafp8.errors import UserError
from megafp8.tokenizer import carried
from megafp8.tokenizer.templates import own_template, own_templates
from megafp8.tokenizer.tokenizers import build_tokenizer, stored_tokenizer
from tests import engines
from tests.checkpoint.models import command, refusal
from tests.runs import LLAMA, train
from tests.tokenizer import folders
from tests.tokenizer.folders import END, PROSE, SIZE, TURN, write_json

TEXTS = [
    "The object",
    f" the  object</s>class{END} x <turn> y<turn>z",
    "a<u>b <c>x 1234\n\n12 e\u0301 ﬁ",
    "",
    PROSE[:2000],
]
SETTINGS = [
    {},
    {"add_prefix_space": True, "add_bos_token": True, "legacy": True},
    {"add_prefix_space": False, "add_eos_token": True, "legacy": False},
]


def named(path, kind="HuggingFaceTokenizer", **flags):
    return build_tokenizer(TokenizerConfig(kind, str(path), **flags))


def assert_ids_of_transformers(folder):
    from transformers import AutoTokenizer

    theirs, ours = AutoTokenizer.from_pretrained(folder), named(folder)
    assert (ours.vocab_size, ours.eod) == (len(theirs), theirs.eos_token_id)
    assert ours.encode_batch(TEXTS) == theirs(TEXTS).input_ids


@pytest.mark.parametrize("settings", SETTINGS, ids=["plain", "legacy", "no space"])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True),
        dict(user_defined_symbols="<u>", control_symbols="<c>"),
    ],
    ids=["as Llama's", "normalising", "own symbols"],
)
def test_a_folder_with_only_a_sentencepiece_model(options, model_type, settings, tmp_path):
    folders.write_sentencepiece(tmp_path, {"tokenizer_class": "LlamaTokenizer", **settings}, **options)
    write_json(tmp_path / "added_tokens.json", {"<turn>": SIZE})
    write_json(tmp_path / "config.json", {"model_type": model_type})
    assert_ids_of_transformers(tmp_path)


def test_a_sentencepiece_model_alone_names_its_own_special_tokens(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(folders.sentencepiece_model(eos_piece="<eos>"))
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    assert_ids_of_transformers(tmp_path)
    assert named(tmp_path).encode("<eos>") == [2]


def test_a_unigram_model_and_a_piece_that_was_renamed(tmp_path):
    folders.write_sentencepiece(tmp_path, {"tokenizer_class": "PreTrainedTokenizerFast"}, model_type="unigram")
    assert_ids_of_transformers(tmp_path)
    folders.write_sentencepiece(tmp_path, {"tokenizer_class": "LlamaTokenizer", **SETTINGS[2]}, model_type="unigram")
    assert not named(tmp_path).decode([named(tmp_path).eod, *named(tmp_path).encode("the")]).startswith("</s> ")
    renamed = {"added_tokens_decoder": {"3": {"content": "<turn>", "special": True}}}
    folders.write_sentencepiece(tmp_path, {"tokenizer_class": "PreTrainedTokenizerFast", **renamed})
    assert_ids_of_transformers(tmp_path)
    assert named(tmp_path).encode("<turn>") == [3]


@pytest.mark.parametrize("settings", SETTINGS, ids=["plain", "BOS", "EOS"])
@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "qwen3"])
def test_a_folder_with_only_merges(model_type, settings, tmp_path):
    folders.write_merges(tmp_path, {"bos_token": END, **TURN, **settings})
    write_json(tmp_path / "config.json", {"model_type": model_type})
    assert_ids_of_transformers(tmp_path)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", None])
def test_without_a_class_the_model_s_type_decides_on_the_prefix_space(model_type, tmp_path):
    folders.write_tokenizer_json(tmp_path, {"add_prefix_space": True})
    write_json(tmp_path / "config.json", {"model_type": model_type} if model_type else {})
    assert_ids_of_transformers(tmp_path)


def test_merges_without_a_class_or_a_model_are_gpt_2_s(tmp_path):
    folders.write_merges(tmp_path, {"add_prefix_space": True})
    assert named(tmp_path).encode("The") == folders.byte_level_model().encode(" The").ids


def test_the_settings_decide_whether_a_token_takes_the_spaces_around_it(tmp_path):
    greedy = {"0": {"content": END, "special": True, "rstrip": True}}
    folders.write_tokenizer_json(
        tmp_path, {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": greedy}
    )
    assert_ids_of_transformers(tmp_path)
    assert named(tmp_path).encode(f"{END} x") == named(tmp_path).encode(f"{END}x")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_llama_3_s_file_gives_the_ids_of_tiktoken(encoding, tmp_path):
    import tiktoken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    folders.write_ranks(path := tmp_path / "tokenizer.model")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    bos = len(folders.ranks())
    special = {"<|eot_id|>": bos + 9, "<|python_tag|>": bos + 10}
    theirs = tiktoken.Encoding(
        "", pat_str=TikTokenConverter().pattern, mergeable_ranks=folders.ranks(), special_tokens=special
    )
    ours, bare = (
        named(path, "Llama3Tokenizer"),
        named(tmp_path, "Llama3Tokenizer", tokenizer_hf_no_include_special_tokens=True),
    )
    assert (ours.vocab_size, ours.bos, ours.eod) == (bos + 256, bos, bos + 1)
    for text in [*TEXTS, PROSE, "It'S 102410<|eot_id|><|python_tag|>"]:
        ids = theirs.encode(text, allowed_special="all")
        assert ours.encode(text) == [bos, *ids] and bare.encode(text) == ids and bare.decode(ids) == text


def test_llama_3_s_type_takes_a_tokenizer_json_and_other_types_point_to_it(tmp_path):
    folders.write_tokenizer_json(tmp_path / "hf", {})
    assert named(tmp_path / "hf/tokenizer.json", "Llama3Tokenizer").files() == named(tmp_path / "hf").files()
    folders.write_ranks(path := tmp_path / "tokenizer.model")
    for kind in ("HuggingFaceTokenizer", "Llama2Tokenizer"):
        with pytest.raises(UserError, match="read as --tokenizer-type Llama3Tokenizer"):
            named(path, kind)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:100]))
    with pytest.raises(UserError, match="include the 256 bytes"):
        named(path, "Llama3Tokenizer")


def test_an_eos_is_needed_only_where_a_document_s_end_is(tmp_path, capsys):
    folders.byte_level_model().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "t.jsonl", {"text": PROSE})
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "tokenizer.json"
    preprocess = "preprocess --workers 1 --input", tmp_path / "t.jsonl", "--output-prefix", tmp_path / "d", *tokenizer
    assert "Set eos_token" in refusal(capsys, *preprocess, "--append-eod")
    command(*preprocess, "--append-eod --tokenizer-type HFTokenizer")
    ids = folders.byte_level_model().encode(PROSE).ids
    assert np.fromfile(tmp_path / "d_text_document.bin", "<u2").tolist() == [*ids, 0]
    command(*preprocess)
    assert np.fromfile(tmp_path / "d_text_document.bin", "<u2").tolist() == ids
    run = LLAMA, *tokenizer, "--split 1,0,0 --data-path", tmp_path / "d_text_document"
    with pytest.raises(UserError, match="Set eos_token"):
        engines.build(*run, "--eod-mask-loss")
    train(*run, "--save", tmp_path / "run")
    command("convert", tmp_path / "run", tmp_path / "export")
    assert named(tmp_path / "export").encode(PROSE) == ids and named(tmp_path / "export").eos is None


def test_a_template_is_found_wherever_it_is_kept(tmp_path):
    folders.write_tokenizer_json(tmp_path, {})
    write_json(tmp_path / "chat_template.json", {"chat_template": "of a processor"})
    assert own_template(named(tmp_path)) == "of a processor"
    folders.write_tokenizer_json(tmp_path, {"chat_template": {"default": "in the settings", "rag": "hidden"}})
    assert own_template(named(tmp_path)) == "in the settings"
    (tmp_path / "chat_template.jinja").write_text("in a file", "utf-16")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool use.jinja").write_text("tools")
    assert own_templates(named(tmp_path)) == {"default": "in a file", "tool use": "tools"}
    assert own_templates(named(tmp_path).with_chat_template("chosen")) == {"default": "chosen"}


def test_a_folder_of_the_stored_files_is_a_tokenizer_with_all_that_they_carry(tmp_path):
    folders.write_sentencepiece(source := tmp_path / "source", {"add_bos_token": True, **TURN})
    write_json(source / "config.json", {"model_type": "llama", "eos_token_id": [2, SIZE], "top_p": 0.9})
    (source / "chat_template.jinja").write_text("one")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/rag.jinja").write_text("another")
    files = named(source).files()
    assert json.loads(files[carried.GENERATION]) == {"eos_token_id": [2, SIZE], "top_p": 0.9}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert files.keys() > set(carried.NAMES)
    assert named(tmp_path).files() == stored_tokenizer(TokenizerConfig("HFTokenizer"), tmp_path).files() == files


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "is empty"), ("{", "is not valid JSON"), ('{"eos_token_id": "</s>"}', "sets eos_token_id to '</s>'")],
)
def test_bad_generation_settings_are_named_and_stop_nothing(content, message, tmp_path, capsys):
    folders.write_tokenizer_json(tmp_path, {})
    ids = named(tmp_path).encode_batch(TEXTS)
    (tmp_path / "generation_config.json").write_text(content)
    (tmp_path / "chat_template.json").symlink_to("nowhere")
    tokenizer, warnings = named(tmp_path), capsys.readouterr().err
    assert (tokenizer.encode_batch(TEXTS), tokenizer.stop_ids) == (ids, {0})
    assert f"generation_config.json {message}" in warnings and "chat_template.json" in warnings


def test_a_run_that_was_saved_without_generation_settings_resumes_unchanged(tmp_path):
    folders.write_tokenizer_json(tmp_path, {})
    run = LLAMA, "--mock-data --tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path
    train(*run, "--exit-interval 2 --save", tmp_path / "run")
    write_json(tmp_path / "config.json", {"model_type": "llama", "eos_token_id": [0, 5]})
    resumed = engines.build(*run, "--exit-interval 2 --load", tmp_path / "run")
    assert resumed.changes == [] and resumed.tokenizer.stop_ids == {0, 5}
