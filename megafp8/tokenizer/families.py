"""The class under which transformers reads a tokenizer, and what that class adds to the files.

Under a family's class it builds the first steps of the tokenizer itself, and takes `add_prefix_space` from
tokenizer_config.json or the family's default, whatever tokenizer.json says. Only under its generic class does
tokenizer.json hold as it is.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

GENERIC = "PreTrainedTokenizerFast"  # The one name for it that transformers 4 and 5 both know.
GPT2 = "GPT2Tokenizer"
NEOX = "GPTNeoXTokenizer"
QWEN = "Qwen2Tokenizer"
LLAMA = "LlamaTokenizer"
BYTE_LEVEL = (GPT2, NEOX, QWEN)

SPACE = "\u2581"  # SentencePiece's sign for one.
_PREFIX_SPACE = {GPT2: False, NEOX: False, QWEN: False, LLAMA: True}
_END = "<|endoftext|>"
# What a class takes for a special token that the settings do not name.
DEFAULT_TOKENS = {
    GPT2: {"bos": _END, "eos": _END, "unk": _END},
    NEOX: {"bos": _END, "eos": _END, "unk": _END},
    QWEN: {"eos": _END, "unk": _END},
    LLAMA: {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
}


def family_of(settings: Mapping[str, Any], model_keys: Mapping[str, Any]) -> str:
    """The settings name the class, but a model's type gives the default, and for some types it has the last word."""
    model_type = model_keys.get("model_type")
    if model_type == "qwen2":
        return QWEN
    if model_type in ("mistral", "ministral"):
        return GENERIC
    named = settings.get("tokenizer_class") or model_keys.get("tokenizer_class")
    if not named:
        return {"gpt2": GPT2, "gpt_neox": NEOX, "qwen3": QWEN}.get(str(model_type), GENERIC)
    named = named.removesuffix("Fast")
    return GENERIC if named in ("PreTrainedTokenizer", "TokenizersBackend") else named


def words_pattern(digits: int) -> str:
    """How Qwen and Llama 3 split text. They differ only in how many digits stay together."""
    contraction = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    word = r"[^\r\n\p{L}\p{N}]?\p{L}+"
    number = r"\p{N}" if digits == 1 else rf"\p{{N}}{{1,{digits}}}"
    signs = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    return "|".join([contraction, word, number, signs, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


def split_into_bytes(model: Tokenizer, pattern: str) -> None:
    """Have it merge the bytes of each match apart."""
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    model.decoder = decoders.ByteLevel()


def apply_byte_level_rules(model: Tokenizer, family: str) -> None:
    """Give it the first steps of one of `BYTE_LEVEL`, with no space before a text."""
    model.normalizer = None if family == GPT2 else normalizers.NFC()
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if family == QWEN:
        split_into_bytes(model, words_pattern(digits=1))


def apply_llama_rules(model: Tokenizer, settings: Mapping[str, Any]) -> None:
    """With `legacy`, the text after each special token gets a space too."""
    scheme = "never"
    back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _wants_space(settings, LLAMA):
        scheme = "always" if settings.get("legacy") else "first"
        back.append(decoders.Strip(" ", left=1))
    model.normalizer = None
    model.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    model.decoder = decoders.Sequence(back)


def apply_prefix_space(model: Tokenizer, settings: Mapping[str, Any], family: str) -> None:
    """Without the setting, a tokenizer that agrees with its family's default stays exactly as it is."""
    wanted = _wants_space(settings, family)
    if wanted is None or family == GENERIC:
        return
    if byte_levels := byte_level_steps(model):
        if family != LLAMA:  # Some byte-level tokenizers name this class wrongly, and count as generic.
            for step in byte_levels:
                step.add_prefix_space = wanted
    elif family == LLAMA and (settings.get("add_prefix_space") is not None or not _adds_space(model)):
        apply_llama_rules(model, settings)


def mend_prefix_space(model: Tokenizer, settings: Mapping[str, Any]) -> None:
    """Change only a tokenizer that disagrees with its settings. They count even if they name no class."""
    if not settings.get("tokenizer_class") and settings.get("add_prefix_space") is None:
        return
    family = family_of(settings, {"model_type": "gpt2"})
    if family != LLAMA or _adds_space(model) != _wants_space(settings, LLAMA):
        apply_prefix_space(model, settings, family)


def byte_level_steps(model: Tokenizer) -> list[pre_tokenizers.ByteLevel]:
    first = model.pre_tokenizer
    steps = [first]
    if isinstance(first, pre_tokenizers.Sequence):
        steps = list(first)  # type: ignore[call-overload]  # It has `__getitem__`, and shares its steps.
    return [step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)]


def _wants_space(settings: Mapping[str, Any], family: str) -> bool | None:
    wanted = settings.get("add_prefix_space")
    return _PREFIX_SPACE.get(family) if wanted is None else bool(wanted)


def _adds_space(model: Tokenizer) -> bool:
    """Older files add it in their normalizer, and newer ones in their pre-tokenizer."""
    text = model.normalizer.normalize_str("a") if model.normalizer else "a"
    if model.pre_tokenizer:
        text = model.pre_tokenizer.pre_tokenize_str(text)[0][0]
    return text.startswith(SPACE)
