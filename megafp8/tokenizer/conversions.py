"""Build a model of Hugging Face's `tokenizers` library from the files of another library."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from megafp8.tokenizer import families
from megafp8.tokenizer.families import SPACE
from megafp8.tokenizer.reading import decoded


def byte_level_bpe(vocabulary: bytes, merges: bytes) -> Tokenizer:
    """GPT-2's tokenizer, from the contents of vocab.json and merges.txt."""
    lines = [line.strip("\r") for line in decoded(merges).split("\n")]
    pairs = []
    for line in lines:
        if line and not line.startswith("#version"):
            left, _, right = line.partition(" ")
            pairs.append((left, right))
    model = Tokenizer(models.BPE(json.loads(vocabulary), pairs))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    return model


def is_list_of_ranks(data: bytes) -> bool:
    """Whether a tokenizer.model has tiktoken's lines of `BASE64 RANK`, and is no SentencePiece model."""
    return data[:64].decode(json.detect_encoding(data), errors="replace").split()[1:2] == ["0"]


def from_ranks(ranks: Mapping[bytes, int], special: Mapping[str, int], pattern: str) -> Tokenizer:
    """tiktoken's vocabulary as a byte-level BPE, whose alphabet has one printable character for each byte.

    A byte that is printable in Latin-1 stands for itself. The others take the characters from 256 on, in order.
    """
    printable = {ord(letter) for letter in pre_tokenizers.ByteLevel.alphabet()}
    others = [byte for byte in range(256) if byte not in printable]
    letters = {byte: 256 + index for index, byte in enumerate(others)}
    ids = {token.decode("latin-1").translate(letters): rank for token, rank in ranks.items()}
    model = Tokenizer(models.BPE({**ids, **special}, _merges(ids), ignore_merges=True))
    families.split_into_bytes(model, pattern)
    model.add_special_tokens(sorted(special, key=lambda token: special[token]))
    return model


def from_sentencepiece(data: bytes) -> Tokenizer:
    """The same pieces, with each of SentencePiece's rules for spaces as a step of its own."""
    proto = _parsed(data)
    model = _with_pieces(proto)
    _keep_whole(model, proto)
    _normalize(model, proto, prepends=proto.normalizer_spec.add_dummy_prefix)
    return model


def from_sentencepiece_folder(data: bytes, settings: dict[str, Any], family: str) -> Tokenizer:
    """What transformers makes of a tokenizer.model if there is no tokenizer.json. `settings` are changed to fit."""
    proto = _parsed(data)
    for role in ("bos", "eos", "unk"):
        if (token := getattr(proto.trainer_spec, f"{role}_id")) >= 0:
            settings.setdefault(f"{role}_token", proto.pieces[token].piece)
    if family == families.LLAMA and proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        model = _with_pieces(proto)
        _keep_whole(model, proto)
        families.apply_llama_rules(model, settings)
        return model
    if family == families.LLAMA and settings.get("add_prefix_space") is False:
        proto.normalizer_spec.add_dummy_prefix = False
    has_prefix = proto.normalizer_spec.add_dummy_prefix
    for token, entry in settings.get("added_tokens_decoder", {}).items():
        if int(token) < len(proto.pieces):  # A spare piece may have been given a new name.
            proto.pieces[int(token)].piece = entry["content"]
        if has_prefix:
            entry["normalized"] = False  # Or it would be found only after a space.
    whole = sorted(_pieces(proto, "USER_DEFINED"), key=len, reverse=True)
    model = _with_pieces(proto, ignore_merges=bool(whole))
    model.add_special_tokens(list(_pieces(proto, "CONTROL")))
    legacy = settings.get("legacy", True)  # The text after each special token then gets a space too.
    _normalize(model, proto, prepends=has_prefix and legacy)
    steps: list[Any] = []
    if has_prefix and not legacy:
        steps.append(pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False))
    if whole:
        steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, whole))), "isolated"))
    if steps:
        model.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return model


def frame_texts(model: Tokenizer, first: str | None, last: str | None) -> None:
    """Have it put these tokens around every text."""
    before, after = [first] if first else [], [last] if last else []
    model.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *(f"{part}:1" for part in (*before, "$B", *after))],
        special_tokens=[(token, model.token_to_id(token)) for token in dict.fromkeys([*before, *after])],
    )


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both libraries join the neighbours whose union ranks first, so every way to cut a token in two is a merge."""
    merges = []
    for token in sorted(ranks, key=lambda token: ranks[token]):
        for at in range(1, len(token)):
            left, right = token[:at], token[at:]
            if left in ranks and right in ranks:
                merges.append((left, right))
    return merges


def _parsed(data: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2  # It imports protobuf, which nothing else needs.

    proto = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    if not proto.pieces:
        raise ValueError("its SentencePiece model has no pieces")
    return proto


def _pieces(proto: Any, kind: str) -> dict[str, float]:
    """With their scores."""
    return {piece.piece: piece.score for piece in proto.pieces if piece.type == getattr(proto.SentencePiece, kind)}


def _with_pieces(proto: Any, ignore_merges: bool = False) -> Tokenizer:
    """Under BPE or Unigram. With `ignore_merges`, a stretch of text that is one piece gets that piece."""
    trainer, pieces = proto.trainer_spec, proto.pieces
    if trainer.model_type != trainer.BPE:
        scores = [(piece.piece, piece.score) for piece in pieces]
        return Tokenizer(models.Unigram(scores, unk_id=trainer.unk_id, byte_fallback=trainer.byte_fallback))
    bpe = models.BPE(
        {piece.piece: token for token, piece in enumerate(pieces)},
        _merges({piece: -score for piece, score in _pieces(proto, "NORMAL").items()}),
        unk_token=pieces[trainer.unk_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=ignore_merges,
    )
    return Tokenizer(bpe)


def _keep_whole(model: Tokenizer, proto: Any) -> None:
    model.add_tokens([AddedToken(piece, normalized=False) for piece in _pieces(proto, "USER_DEFINED")])
    model.add_special_tokens(list(_pieces(proto, "CONTROL")))


def _normalize(model: Tokenizer, proto: Any, prepends: bool) -> None:
    rules = proto.normalizer_spec
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    if prepends:
        steps.append(normalizers.Prepend(" "))
    model.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip_prefix = decoders.Strip(" ", left=1 if rules.add_dummy_prefix else 0, right=0)
    model.decoder = decoders.Sequence([*back, strip_prefix])
