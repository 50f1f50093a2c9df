"""Meta's tokenizer.model, as the files of the Hugging Face tokenizer that was published for it.

The file holds only the vocabulary. The special tokens, the rule for splitting and the BOS before each text are in
Meta's code, and so they are here.
"""

import base64

from megafp8.tokenizer import carried, conversions, families
from megafp8.tokenizer.huggingface import MODEL, SETTINGS, from_sentencepiece
from megafp8.tokenizer.reading import decoded, json_bytes

_SPECIAL_COUNT = 256
_BOS, _EOS, _TURN_END, _TOOL_CALL_END = "<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"
# By their places after the vocabulary. The other places hold reserved tokens, numbered in order.
_LLAMA_3 = {0: _BOS, 1: _EOS, 6: "<|start_header_id|>", 7: "<|end_header_id|>", 9: _TURN_END}
_LLAMA_3_1 = _LLAMA_3 | {4: "<|finetune_right_pad_id|>", 8: _TOOL_CALL_END, 10: "<|python_tag|>"}


def llama2_files(data: bytes) -> dict[str, bytes]:
    settings = {"add_bos_token": True}
    model = from_sentencepiece(data, settings, families.LLAMA)
    return {MODEL: model, SETTINGS: json_bytes(settings)}


def llama3_files(data: bytes, first_release: bool = False) -> dict[str, bytes]:
    """Llama 3.1 has the same file as the `first_release`, and gave names to three of its reserved tokens."""
    lines = [line.split() for line in decoded(data).splitlines() if line.strip()]
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    if sorted(ranks.values()) != list(range(len(lines))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError("its tokens must be distinct, include the 256 bytes, and have the ranks from 0 on")
    named = _LLAMA_3 if first_release else _LLAMA_3_1
    reserved = (f"<|reserved_special_token_{number}|>" for number in range(_SPECIAL_COUNT))
    special = {named.get(place) or next(reserved): len(ranks) + place for place in range(_SPECIAL_COUNT)}
    model = conversions.from_ranks(ranks, special, families.words_pattern(digits=3))
    conversions.frame_texts(model, first=_BOS, last=None)
    stops = [special[token] for token in (_EOS, _TOOL_CALL_END, _TURN_END) if token in special]
    return {
        MODEL: model.to_str().encode(),
        SETTINGS: json_bytes({"tokenizer_class": families.GENERIC, "bos_token": _BOS, "eos_token": _EOS}),
        carried.GENERATION: json_bytes({"bos_token_id": special[_BOS], "eos_token_id": stops}),
    }
