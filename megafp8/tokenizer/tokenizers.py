"""Megatron's tokenizer types behind one interface, each built from a few small files that a checkpoint can carry."""

import abc
import base64
import copy
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import sentencepiece
import tokenizers

from megafp8.config import TokenizerConfig
from megafp8.errors import UserError, needs_extra
from megafp8.tokenizer import carried, conversions, huggingface, meta
from megafp8.tokenizer.reading import read_file

MAX_TIKTOKEN_SPECIALS = 100_000


class Tokenizer(abc.ABC):
    """Text to ids and back. `pad` and `unk` serve the loader's rule for padding."""

    vocab_size: int
    eos: int | None = None
    bos: int | None = None
    pad: int | None = None
    unk: int | None = None
    sources: tuple[tuple[str, str], ...] = ()  # Each file's stored name, and the flag that gives its path.

    def __init__(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        self._files = files
        self._load(config, files)

    @property
    def eod(self) -> int:
        """The token that ends a document, for the work that cannot do without one."""
        if self.eos is None:
            raise UserError(
                "The tokenizer has no token to end a document with. Set eos_token in a tokenizer_config.json beside "
                "its file, and name it with --tokenizer-type HuggingFaceTokenizer."
            )
        return self.eos

    @property
    def stop_ids(self) -> frozenset[int]:
        """The end of a document, and any other token at which the model's generation settings stop."""
        return frozenset(carried.id_list(self.eos) + carried.stop_ids(self._files))

    def files(self) -> dict[str, bytes]:
        """The files that `stored_tokenizer` rebuilds this from, and those that are `carried` with them."""
        return dict(self._files)

    def carrying(self, files: dict[str, bytes]) -> "Tokenizer":
        """The same tokenizer with these files, which differ from its own only in what is `carried`."""
        changed = copy.copy(self)
        changed._files = files
        return changed

    def with_chat_template(self, source: str) -> "Tokenizer":
        """The same tokenizer, whose files hold this template in place of any others."""
        files = {name: data for name, data in self._files.items() if name != carried.NAMED_TEMPLATES}
        return self.carrying(files | {carried.CHAT_TEMPLATE: source.encode()})

    def stopping_at(self, tokens: Iterable[int]) -> "Tokenizer":
        """The same tokenizer, for a model that learns to end its texts with the EOS and with these.

        The stops that it carries stay, unless the EOS is not among them: then they were made for another tokenizer.
        """
        stops = carried.stop_ids(self._files)
        kept = stops if self.eos in stops else carried.id_list(self.eos)
        return self.carrying(carried.with_stops(self._files, [*kept, *sorted(tokens)]))

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_parts(self, texts: list[str]) -> list[list[int]]:
        """For parts of a document, which get no BOS or other token of a template."""
        return self.encode_batch(texts)

    def token_id(self, token: str) -> int | None:
        """None unless the vocabulary has that one token."""
        return None

    def decode(self, ids: Sequence[int]) -> str:
        """Ids past the tokenizer's own, which a padded model can give, have no text."""
        return self._decode([int(token) for token in ids if 0 <= token < self.vocab_size])

    @abc.abstractmethod
    def encode_batch(self, texts: list[str]) -> list[list[int]]: ...

    @abc.abstractmethod
    def _load(self, config: TokenizerConfig, files: dict[str, bytes]) -> None: ...

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...


class _Null(Tokenizer):
    """The text is the ids, with spaces between them."""

    def _load(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        if config.vocab_size is None:
            raise UserError("--tokenizer-type NullTokenizer needs --vocab-size.")
        self.vocab_size = config.vocab_size
        self.eos = self.vocab_size - 1 if config.null_tokenizer_eod_id is None else config.null_tokenizer_eod_id
        self.pad = _optional(config.null_tokenizer_pad_id)
        if self.eod >= self.vocab_size:
            raise UserError(f"--null-tokenizer-eod-id {self.eod} must be below --vocab-size {self.vocab_size}.")

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        try:
            batch = [list(map(int, text.split())) for text in texts]
        except ValueError as error:
            raise UserError(f"NullTokenizer reads whole numbers with spaces between them ({error}).") from None
        for ids in batch:
            if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
                raise UserError(f"Ids from {min(ids)} to {max(ids)} do not fit --vocab-size {self.vocab_size}.")
        return batch

    def _decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))


class _SentencePiece(Tokenizer):
    sources = (("tokenizer.model", "tokenizer_model"),)

    def _load(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        if conversions.is_list_of_ranks(files["tokenizer.model"]):
            raise ValueError("it is a list of ranks, which is read as --tokenizer-type Llama3Tokenizer")
        self._model = model = sentencepiece.SentencePieceProcessor()
        model.load_from_serialized_proto(files["tokenizer.model"])
        self.vocab_size = model.vocab_size()
        self.eos = _optional(model.eos_id())
        self.bos = _optional(model.bos_id())
        self.pad = _optional(model.pad_id())
        self.unk = _optional(model.unk_id())

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return self._model.encode(texts, num_threads=1) if texts else []

    def token_id(self, token: str) -> int | None:
        found = self._model.piece_to_id(token)
        return found if self._model.id_to_piece(found) == token else None

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids) if ids else ""


class _HuggingFace(Tokenizer):
    sources = (("tokenizer.json", "tokenizer_model"), ("tokenizer_config.json", "tokenizer_model"))

    def _load(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        model, special = huggingface.load(files)
        if config.tokenizer_type == "HFTokenizer" and (end := model.token_to_id("<|endoftext|>")) is not None:
            special.setdefault("eos", end)  # The type is GPT-NeoX's, whose bare tokenizer.json ends documents so.
        self._use(model, special, templated=not config.tokenizer_hf_no_include_special_tokens)

    def _use(self, model: tokenizers.Tokenizer, special: dict[str, int], templated: bool) -> None:
        """If `templated`, each text gets the tokens of the model's template, such as a leading BOS."""
        self._model = model
        self._templated = templated
        self.vocab_size = max(model.get_vocab().values()) + 1
        self.eos = special.get("eos")
        self.bos = special.get("bos")
        self.pad = special.get("pad")
        self.unk = special.get("unk")

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self._model.encode_batch_fast(texts, add_special_tokens=self._templated)]

    def encode_parts(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self._model.encode_batch_fast(texts, add_special_tokens=False)]

    def token_id(self, token: str) -> int | None:
        return self._model.token_to_id(token)

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids, skip_special_tokens=False)


class _Gpt2(_HuggingFace):
    sources = (("vocab.json", "vocab_file"), ("merges.txt", "merge_file"))

    def _load(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        model = conversions.byte_level_bpe(files["vocab.json"], files["merges.txt"])
        end = model.token_to_id("<|endoftext|>")
        if end is None:
            raise ValueError("the vocabulary has no <|endoftext|>")
        model.add_special_tokens(["<|endoftext|>"])
        self._use(model, {"eos": end, "bos": end}, templated=False)


_TIKTOKEN_SPECIALS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A space or a sign before a word.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TIKTOKEN_PATTERNS = {
    "v1": _LEAD + r"+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]",
    "v2": f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
}


class _Tiktoken(Tokenizer):
    """A JSON list of byte strings in merge order. Their ids follow those of the special tokens."""

    sources = (("tiktoken.json", "tokenizer_model"),)

    def _load(self, config: TokenizerConfig, files: dict[str, bytes]) -> None:
        try:
            import tiktoken
        except ImportError:
            raise UserError(needs_extra("TikTokenizer", "tiktoken", "data")) from None
        reserved = config.tiktoken_num_special_tokens
        if reserved > MAX_TIKTOKEN_SPECIALS:
            raise UserError(f"--tiktoken-num-special-tokens {reserved} must be at most {MAX_TIKTOKEN_SPECIALS:,}.")
        self.vocab_size = config.vocab_size or 2**17
        entries = json.loads(files["tiktoken.json"])
        if not isinstance(entries, list) or [entry["rank"] for entry in entries] != list(range(len(entries))):
            raise ValueError("it is not a list of entries with rank and token_bytes, in the order of their ranks")
        if not 256 <= self.vocab_size - reserved <= len(entries):
            raise UserError(
                f"--vocab-size {self.vocab_size} must lie between {reserved + 256} and {reserved + len(entries)}: "
                f"the tiktoken file has {len(entries)} entries, and --tiktoken-num-special-tokens is {reserved}."
            )
        pieces = [base64.b64decode(entry["token_bytes"]) for entry in entries[: self.vocab_size - reserved]]
        if pieces[:256] != [bytes([byte]) for byte in range(256)] or len(set(pieces)) < len(pieces):
            raise ValueError("its entries must be distinct, and start with the 256 bytes")
        names = [*_TIKTOKEN_SPECIALS, *(f"<SPECIAL_{token}>" for token in range(len(_TIKTOKEN_SPECIALS), reserved))]
        self._model = tiktoken.Encoding(
            "megatron",
            pat_str=_TIKTOKEN_PATTERNS[config.tiktoken_pattern] + r"|\s+(?!\S)|\s+",
            mergeable_ranks={piece: token for token, piece in enumerate(pieces, reserved)},
            special_tokens={name: token for token, name in enumerate(names)},
        )
        self.unk = names.index("<unk>")
        self.bos = names.index("<s>")
        self.eos = names.index("</s>")
        self.pad = names.index("<pad>")

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> list[int]:
        # Passing the thousand special tokens costs more than encoding a short text, and all of them hold a "<".
        if "<" in text:
            return self._model.encode(text, allowed_special="all")
        return self._model.encode_ordinary(text)

    def token_id(self, token: str) -> int | None:
        ids = self._encode(token)
        return ids[0] if len(ids) == 1 else None

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)


_TYPES: dict[str, type[Tokenizer]] = {
    "GPT2BPETokenizer": _Gpt2,
    "SentencePieceTokenizer": _SentencePiece,
    "GPTSentencePieceTokenizer": _SentencePiece,
    "Llama2Tokenizer": _SentencePiece,
    "HuggingFaceTokenizer": _HuggingFace,
    "PretrainedFromHF": _HuggingFace,
    "HFTokenizer": _HuggingFace,
    "SFTTokenizer": _HuggingFace,
    "Llama3Tokenizer": _HuggingFace,
    "TikTokenizer": _Tiktoken,
    "NullTokenizer": _Null,
}


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """The tokenizer that the flags name."""
    kind = _TYPES[config.tokenizer_type]
    paths = {name: getattr(config, field) for name, field in kind.sources}
    flags = {"--" + field.replace("_", "-"): getattr(config, field) for _, field in kind.sources}
    if not all(paths.values()):
        raise UserError(
            f"--tokenizer-type {config.tokenizer_type} needs {' and '.join(flags)}. "
            "Give what is missing, or choose the --tokenizer-type that fits your tokenizer."
        )
    origin = " ".join(f"{name} {path}" for name, path in flags.items())
    if kind is _HuggingFace:
        return _make(config, lambda: _gathered(config.tokenizer_type, paths[huggingface.MODEL]), origin)
    return _make(config, lambda: {name: read_file(Path(path)) for name, path in paths.items()}, origin)


def _gathered(tokenizer_type: str, source: str) -> dict[str, bytes]:
    """Llama3Tokenizer takes Meta's file or its folder, besides all that a Hugging Face tokenizer may be."""
    if tokenizer_type == "Llama3Tokenizer":
        named = Path(os.path.expanduser(source))
        path = huggingface.vocabulary_in(named) if named.is_dir() else named
        if path and path.is_file() and conversions.is_list_of_ranks(data := read_file(path)):
            return meta.llama3_files(data)
    return huggingface.gather(source)


def stored_tokenizer(config: TokenizerConfig, folder: Path) -> Tokenizer:
    """Rebuild a tokenizer from a folder of its `files()`, whatever paths `config` names."""
    names = [name for name, _ in _TYPES[config.tokenizer_type].sources]
    names += [name for name in carried.NAMES if names and (folder / name).exists()]
    return _make(config, lambda: {name: read_file(folder / name) for name in names}, str(folder))


def meta_tokenizer(path: Path, first_release: bool) -> tuple[TokenizerConfig, Tokenizer]:
    """Of the tokenizer.model beside Meta's weights. If that is Llama 3's, `first_release` tells it from 3.1's."""

    def files() -> dict[str, bytes]:
        data = read_file(path)
        return meta.llama3_files(data, first_release) if conversions.is_list_of_ranks(data) else meta.llama2_files(data)

    config = TokenizerConfig("HuggingFaceTokenizer", str(path))
    return config, _make(config, files, str(path))


def fetch_from_hub(config: TokenizerConfig) -> dict[str, dict[str, bytes]]:
    """For `huggingface.provided`: the files of the flags' tokenizer under its name, if that is one on the Hub."""
    name = config.tokenizer_model
    if name and _TYPES[config.tokenizer_type] is _HuggingFace and huggingface.is_on_hub(name):
        return {name: build_tokenizer(config).files()}
    return {}


def _make(config: TokenizerConfig, files: Callable[[], dict[str, bytes]], origin: str) -> Tokenizer:
    """`origin` names the files in messages."""
    try:
        return _TYPES[config.tokenizer_type](config, files())
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read the tokenizer file {error.filename}: {error.strerror}. Check {origin}.") from None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The tokenizers library meets a malformed file with a bare Exception, or a panic.
        raise UserError(
            f"{origin} does not hold a {config.tokenizer_type}: {error}. Check the file and --tokenizer-type."
        ) from None


def _optional(token: int) -> int | None:
    """A negative id means that there is no such token."""
    return token if token >= 0 else None
