"""Apply `add_prefix_space`, which transformers takes from tokenizer_config.json whatever tokenizer.json says.

Under a family's class it builds the first steps of the tokenizer itself, from that setting or the family's default.
Only under its generic class does tokenizer.json hold as it is.
"""

from typing import Any

from tokenizers import Tokenizer, decoders, pre_tokenizers

_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
_DEFAULTS = {"GPT2Tokenizer": False, "GPTNeoXTokenizer": False, "Qwen2Tokenizer": False, "LlamaTokenizer": True}
_SPACE = "\u2581"  # SentencePiece's sign for one.


def apply_prefix_space(model: Tokenizer, settings: dict[str, Any]) -> None:
    """A tokenizer whose two files agree stays exactly as it is."""
    family = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    wanted = settings.get("add_prefix_space")
    if wanted is None:
        wanted = _DEFAULTS.get(family)
    if wanted is None or family in _GENERIC:
        return
    first = model.pre_tokenizer
    steps = [first]
    if isinstance(first, pre_tokenizers.Sequence):
        steps = list(first)  # type: ignore[call-overload]  # It has `__getitem__`, and shares its steps.
    if byte_levels := [step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)]:
        if family != "LlamaTokenizer":  # Some byte-level tokenizers name this class wrongly, and count as generic.
            for step in byte_levels:
                step.add_prefix_space = bool(wanted)
    elif family == "LlamaTokenizer" and _adds_space(model) != bool(wanted):
        _rebuild_llama(model, adds_space=bool(wanted), legacy=bool(settings.get("legacy")))


def _adds_space(model: Tokenizer) -> bool:
    """Older files add it in their normalizer, and newer ones in their pre-tokenizer."""
    text = model.normalizer.normalize_str("a") if model.normalizer else "a"
    if model.pre_tokenizer:
        text = model.pre_tokenizer.pre_tokenize_str(text)[0][0]
    return text.startswith(_SPACE)


def _rebuild_llama(model: Tokenizer, adds_space: bool, legacy: bool) -> None:
    """With `legacy`, the text after each special token gets a space too."""
    scheme = "never"
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        scheme = "always" if legacy else "first"
        back.append(decoders.Strip(" ", left=1))
    model.normalizer = None
    model.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    model.decoder = decoders.Sequence(back)
