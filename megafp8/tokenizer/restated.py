"""Restate any of our tokenizers in Hugging Face's `tokenizers` library."""

import json
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from megafp8.tokenizer import huggingface
from megafp8.tokenizer.tokenizers import Tokenizer

_SPACE = "\u2581"  # SentencePiece's sign for one.


def restated(tokenizer: Tokenizer) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """A new model, and its tokenizer_config.json. NullTokenizer has no text, and cannot be restated."""
    files = tokenizer.files()
    settings = {}
    if "tokenizer.json" in files:
        model, _ = huggingface.load(files)
        settings = json.loads(files["tokenizer_config.json"])
    elif "merges.txt" in files:
        model = huggingface.byte_level_bpe(files["vocab.json"], files["merges.txt"])
    elif "tokenizer.model" in files:
        model = _from_sentencepiece(files["tokenizer.model"])
    else:
        model = _from_tiktoken(tokenizer._model)  # type: ignore[attr-defined]
    for role, token in {"bos": tokenizer.bos, "eos": tokenizer.eod, "unk": tokenizer.unk, "pad": tokenizer.pad}.items():
        if token is not None and f"{role}_token" not in settings:
            settings[f"{role}_token"] = model.id_to_token(token)
            model.add_special_tokens([settings[f"{role}_token"]])
    return model, settings


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both libraries join the neighbours whose union ranks first, so every way to cut a token in two is a merge."""
    merges = []
    for token in sorted(ranks, key=lambda token: ranks[token]):
        for at in range(1, len(token)):
            left, right = token[:at], token[at:]
            if left in ranks and right in ranks:
                merges.append((left, right))
    return merges


def _from_sentencepiece(data: bytes) -> tokenizers.Tokenizer:
    """The same pieces under BPE or Unigram, with each of SentencePiece's rules for spaces as a step of its own."""
    from sentencepiece import sentencepiece_model_pb2  # It imports protobuf, which nothing else needs.

    proto = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    trainer = proto.trainer_spec
    kinds = proto.SentencePiece
    pieces = proto.pieces
    if trainer.model_type == trainer.BPE:
        ids = {piece.piece: token for token, piece in enumerate(pieces)}
        merges = _merges({piece.piece: -piece.score for piece in pieces if piece.type == kinds.NORMAL})
        unknown = pieces[trainer.unk_id].piece
        model = tokenizers.Tokenizer(
            models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
        )
    else:
        scores = [(piece.piece, piece.score) for piece in pieces]
        model = tokenizers.Tokenizer(models.Unigram(scores, unk_id=trainer.unk_id, byte_fallback=trainer.byte_fallback))
    rules = proto.normalizer_spec
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    model.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    whole = [piece.piece for piece in pieces if piece.type == kinds.USER_DEFINED]
    model.add_tokens([AddedToken(piece, normalized=False) for piece in whole])
    model.add_special_tokens([piece.piece for piece in pieces if piece.type == kinds.CONTROL])
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip_prefix = decoders.Strip(" ", left=1 if rules.add_dummy_prefix else 0, right=0)
    model.decoder = decoders.Sequence([*back, strip_prefix])
    return model


def _from_tiktoken(encoding: Any) -> tokenizers.Tokenizer:
    """A byte-level BPE, whose alphabet has one printable character for each byte.

    A byte that is printable in Latin-1 stands for itself. The others take the characters from 256 on, in order.
    """
    printable = {ord(letter) for letter in pre_tokenizers.ByteLevel.alphabet()}
    others = [byte for byte in range(256) if byte not in printable]
    letters = {byte: 256 + index for index, byte in enumerate(others)}
    ranks = {
        token.decode("latin-1").translate(letters): encoding.encode_single_token(token)
        for token in encoding.token_byte_values()
    }
    special = {token: encoding.encode_single_token(token) for token in encoding.special_tokens_set}
    model = tokenizers.Tokenizer(models.BPE(ranks | special, _merges(ranks), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(encoding._pat_str), "isolated")
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    model.decoder = decoders.ByteLevel()
    model.add_special_tokens(sorted(special, key=lambda token: special[token]))
    return model
