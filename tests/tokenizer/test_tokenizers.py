import base64
import json
import os
import pydoc_data.topics
import shutil
from pathlib import Path

import pytest
import tokenizers

from megafp8.config import TokenizerConfig
from megafp8.errors import UserError
from megafp8.formats.huggingface.export_tokenizer import tokenizer_files
from megafp8.tokenizer.huggingface import byte_level_bpe
from megafp8.tokenizer.tokenizers import build_tokenizer, stored_tokenizer
from megafp8.tokenizer.train import sample_text, train_sentencepiece

PROSE = pydoc_data.topics.topics["specialnames"][:30_000]
AWKWARD = [
    "",
    " ",
    "  a  b ",
    "\n\n\tx\r\n",
    "ﬁ \uff21 é e\u0301 東京 😀",
    "▁a ▁ \ufdd0\ufdd1▁",
    "<s></s><unk>",
    "\0\x1b\ufeff\ufffd",
]


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """One small tokenizer of each family."""
    folder = tmp_path_factory.mktemp("tokenizers")
    (folder / "sp.model").write_bytes(train_sentencepiece(sample_text([PROSE], 10**6), 500))
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator([PROSE], 400, special_tokens=["<|endoftext|>", "<s>"], show_progress=False)
    model.save_model(str(folder))
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    model.enable_truncation(8)
    model.enable_padding(length=8)
    model.save(str(folder / "tokenizer.json"))
    named = {"eos_token": "<|endoftext|>", "bos_token": "<s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**named, "tokenizer_class": "PreTrainedTokenizerFast"}))
    pieces = [bytes([byte]) for byte in range(256)] + [b"aB", b"th", b"the", b" the", b"12", b"unused"]
    entries = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    (folder / "tik.json").write_text(json.dumps(entries))
    return {
        "sentencepiece": dict(tokenizer_type="Llama2Tokenizer", tokenizer_model=str(folder / "sp.model")),
        "gpt2": dict(vocab_file=str(folder / "vocab.json"), merge_file=str(folder / "merges.txt")),
        "hf": dict(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder)),
        "tiktoken": dict(tokenizer_type="TikTokenizer", tokenizer_model=str(folder / "tik.json"), vocab_size=1261),
        "null": dict(tokenizer_type="NullTokenizer", vocab_size=50),
    }


def make(configs, family, **changes):
    if family == "tiktoken":
        pytest.importorskip("tiktoken")
    return build_tokenizer(TokenizerConfig(**{**configs[family], **changes}))


@pytest.mark.parametrize("family", ["sentencepiece", "gpt2", "tiktoken"])
def test_text_comes_back_exactly(configs, family):
    tokenizer = make(configs, family)
    for text in [*AWKWARD, PROSE]:
        assert tokenizer.decode([*tokenizer.encode(text), tokenizer.vocab_size + 3]) == text


@pytest.mark.parametrize("family", ["sentencepiece", "gpt2", "hf", "tiktoken", "null"])
def test_the_stored_files_rebuild_it_without_the_originals(configs, family, tmp_path):
    tokenizer = make(configs, family)
    for name, data in tokenizer.files().items():
        (tmp_path / name).write_bytes(data)
    gone = dict(tokenizer_model="gone", vocab_file="gone", merge_file="gone")
    again = stored_tokenizer(TokenizerConfig(**{**configs[family], **gone}), tmp_path)
    assert (again.vocab_size, again.eod, again.bos) == (tokenizer.vocab_size, tokenizer.eod, tokenizer.bos)
    assert again.encode("12 7 3") == tokenizer.encode("12 7 3") != []


def assert_matches_transformers(source):
    transformers = pytest.importorskip("transformers")
    try:
        oracle = transformers.AutoTokenizer.from_pretrained(source)
    except OSError as error:
        pytest.skip(f"cannot download {source}: {error}")
    for bare in (False, True):
        config = TokenizerConfig("HuggingFaceTokenizer", source, tokenizer_hf_no_include_special_tokens=bare)
        ours = build_tokenizer(config)
        assert (ours.vocab_size, ours.eod) == (len(oracle), oracle.eos_token_id)
        assert (ours.bos, ours.pad) == (oracle.bos_token_id, oracle.pad_token_id)
        for text in [*AWKWARD, PROSE, f"a{oracle.eos_token}b <pad>"]:
            assert ours.encode(text) == oracle(text, add_special_tokens=not bare).input_ids


def test_a_folder_matches_transformers_despite_saved_truncation_and_padding(configs):
    assert_matches_transformers(configs["hf"]["tokenizer_model"])


def folder_of(folder, model, **settings):
    model.add_special_tokens(["<unk>", "<s>", "</s>"])
    model.save(str(folder / "tokenizer.json"))
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    return str(folder)


def assert_splits_as_transformers(folder, texts=("The object", " the  object</s>class")):
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    ours = build_tokenizer(TokenizerConfig("HuggingFaceTokenizer", folder))
    assert ours.vocab_size == len(oracle)
    for text in texts:
        ids = oracle(text).input_ids
        assert ours.encode(text) == ids and ours.decode(ids) == oracle.decode(ids)


def byte_level(configs):
    return byte_level_bpe(*(Path(configs["gpt2"][name]).read_bytes() for name in ("vocab_file", "merge_file")))


@pytest.mark.parametrize("setting", [{}, {"add_prefix_space": False}, {"add_prefix_space": True}], ids=str)
@pytest.mark.parametrize("in_model", [False, True])
@pytest.mark.parametrize("family", ["GPT2", "GPTNeoX", "PreTrained"])
def test_a_byte_level_prefix_space_is_that_of_transformers(family, in_model, setting, configs, tmp_path):
    model = byte_level(configs)
    model.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([tokenizers.pre_tokenizers.ByteLevel(in_model)])
    assert_splits_as_transformers(folder_of(tmp_path, model, tokenizer_class=f"{family}TokenizerFast", **setting))


@pytest.mark.parametrize("setting", [{"add_prefix_space": False}, {}, {"legacy": True}], ids=str)
def test_llama_s_prefix_space_is_that_of_transformers(setting, configs, tmp_path):
    """The file says the opposite of the settings."""
    model = tokenizers.Tokenizer.from_buffer(tokenizer_files(make(configs, "sentencepiece"))["tokenizer.json"])
    steps = [tokenizers.normalizers.Prepend("▁")] if "add_prefix_space" in setting else []
    model.normalizer = tokenizers.normalizers.Sequence([*steps, tokenizers.normalizers.Replace(" ", "▁")])
    assert_splits_as_transformers(folder_of(tmp_path, model, tokenizer_class="LlamaTokenizer", **setting))


@pytest.mark.parametrize(
    "settings",
    [{}, {"mask_token": "<m>", "sep_token": "<x>"}, {"extra_special_tokens": ["<m>"]}, {"split_special_tokens": True}],
    ids=str,
)
def test_tokens_that_only_the_other_files_name_are_kept(settings, configs, tmp_path):
    model = byte_level(configs)
    folder = folder_of(tmp_path, model, tokenizer_class="GPT2Tokenizer", **settings)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<new>": model.get_vocab_size()}))
    assert_splits_as_transformers(folder, ["a<new>b<m><x></s>"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_saved_again(encoding, configs, tmp_path):
    for path in Path(configs["hf"]["tokenizer_model"]).glob("*.[jt][sx]*"):
        (tmp_path / path.name).write_text(path.read_text(), encoding, newline="\r\n")
    paths = dict(vocab_file=str(tmp_path / "vocab.json"), merge_file=str(tmp_path / "merges.txt"))
    for family in "hf", "gpt2":
        again = make(configs, family, tokenizer_model=str(tmp_path), **paths)
        assert again.encode(PROSE) == make(configs, family).encode(PROSE)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("[" * 100_000), "is not valid JSON"),
        (lambda path: path.write_text("[]"), "holds no JSON object"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), ": No such file"),
        (lambda path: os.truncate(path, 10**11), "at most 500,000,000 bytes"),
    ],
)
def test_bad_settings_are_named_and_never_passed_over(spoil, message, configs, tmp_path):
    shutil.copytree(configs["hf"]["tokenizer_model"], tmp_path, dirs_exist_ok=True)
    spoil(tmp_path / "tokenizer_config.json")
    with pytest.raises(UserError, match=f"tokenizer_config.json.*{message}"):
        make(configs, "hf", tokenizer_model=str(tmp_path))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_hub_name_matches_transformers(name):
    assert_matches_transformers(name)


def test_a_hub_name_fetches_only_the_tokenizer_s_files(configs, mock_hub):
    mock = mock_hub
    shutil.copytree(configs["hf"]["tokenizer_model"], mock.model, dirs_exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        (mock.model / name).touch()
    assert make(configs, "hf", tokenizer_model="owner/model").files() == make(configs, "hf").files()
    assert mock.fetched() == {"tokenizer.json", "tokenizer_config.json", "config.json"}
    with pytest.raises(UserError, match="--tokenizer-model owner/modle does not exist here, and the Hugging Face Hub"):
        make(configs, "hf", tokenizer_model="owner/modle")


def test_tiktoken_shifts_its_ranks_and_splits_by_its_pattern(configs):
    first, second = (make(configs, "tiktoken", tiktoken_pattern=name) for name in ("v1", "v2"))
    assert (first.vocab_size, first.bos, first.eod, first.pad) == (1261, 1, 2, 4)
    assert first.encode("aB the</s>12<SPECIAL_999>") == [1256, 1259, 2, 1049, 1050, 999]
    assert second.encode("aB the") == [1097, 1066, 1259]  # v2 also splits where the case rises.
    assert make(configs, "tiktoken", vocab_size=267, tiktoken_num_special_tokens=8).encode(" the") == [40, 266]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {"merge_file": None}, "needs --vocab-file and --merge-file"),
        ("gpt2", {"vocab_file": __file__}, "does not hold a GPT2BPETokenizer"),
        ("sentencepiece", {"tokenizer_model": "missing.model"}, "missing.model: No such file"),
        ("sentencepiece", {"tokenizer_model": __file__}, "does not hold a Llama2Tokenizer"),
        ("hf", {"tokenizer_model": "./missing"}, "does not exist"),
        ("hf", {"tokenizer_model": __file__}, "does not hold a HuggingFaceTokenizer"),
        ("tiktoken", {"vocab_size": None}, "between 1256 and 1262"),
        ("tiktoken", {"vocab_size": 10**12 + 256, "tiktoken_num_special_tokens": 10**12}, "at most 100,000"),
        ("null", {"vocab_size": None}, "needs --vocab-size"),
        ("null", {"null_tokenizer_eod_id": 50}, "must be below"),
    ],
)
def test_bad_flags_name_their_cause(configs, family, changes, message):
    with pytest.raises(UserError, match=message):
        make(configs, family, **changes)


def test_training_says_which_sizes_the_text_allows():
    with pytest.raises(UserError, match=r"Use at most \d+"):
        train_sentencepiece(["a few words"], 5000)
    with pytest.raises(UserError, match=r"Use at least \d+"):
        train_sentencepiece(sample_text([PROSE], 10**6), 262)


def test_the_training_sample_is_bounded_and_drawn_from_everywhere():
    assert "".join(sample_text([PROSE, "x" * 5000], 10**6)) == PROSE + "x" * 5000
    numbers = [int(piece) for piece in sample_text((f"{number:05}" for number in range(10_000)), 1000)]
    assert len(numbers) == 200 and 4000 < sum(numbers) / 200 < 6000
