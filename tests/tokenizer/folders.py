"""Small tokenizers in each of the forms in which models are published."""

import base64
import functools
import io
import json
import pydoc_data.topics

import sentencepiece
import tokenizers

PROSE = pydoc_data.topics.topics["specialnames"][:30_000]
SIZE = 400  # Of each vocabulary.
END = "<|endoftext|>"
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
TURN = {"added_tokens_decoder": {str(SIZE): {"content": "<turn>", "special": True, "normalized": False}}}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@functools.cache
def sentencepiece_model(**options):
    """As Llama 2's was trained, unless `options` say otherwise."""
    like_llama = dict(model_type="bpe", normalization_rule_name="identity", remove_extra_whitespaces=False)
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=data,
        vocab_size=SIZE,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        **like_llama | options,
    )
    return data.getvalue()


@functools.cache
def byte_level_model():
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator([PROSE], SIZE, special_tokens=[END], show_progress=False)
    return model


def write_sentencepiece(folder, settings, **options):
    write_json(folder / "tokenizer_config.json", LLAMA_TOKENS | settings)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(**options))


def write_merges(folder, settings):
    write_json(folder / "tokenizer_config.json", settings)
    byte_level_model().save_model(str(folder))


def write_tokenizer_json(folder, settings):
    write_json(folder / "tokenizer_config.json", {"eos_token": END} | settings)
    byte_level_model().save(str(folder / "tokenizer.json"))


@functools.cache
def ranks():
    """The 256 bytes, and then tokens in the order in which BPE learned them."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = byte_level_model().get_vocab()
    tokens = [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get) if token != END]
    return {token: rank for rank, token in enumerate([*tokens, b"10", b"102", b"1024"])}


def write_ranks(path):
    """In the form of Llama 3's tokenizer.model."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks().items()))
