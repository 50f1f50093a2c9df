"""Turn a conversation into text and ids with a chat template.

Only the template may write the tokens that frame a turn. Where a message spells one out, an invisible mark goes into
the middle of it. The tokenizer then does not recognise the token, drops the mark, and encodes the rest as plain text.
"""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import normalizers

from megafp8.errors import UserError
from megafp8.tokenizer.restated import restated
from megafp8.tokenizer.templates import BUILT_IN, compiled, named_template, own_template
from megafp8.tokenizer.tokenizers import Tokenizer

Message = Mapping[str, Any]  # With a role and a content.

_PLAIN_ROLES = ("system", "user", "assistant")
# Unicode keeps these characters for a program's own use.
_MARK = "\ufdd0\ufdef\ufdd1"
STAND_IN = "\ufdd2answer\ufdd3"  # Shows where a template puts an answer.


class ChatTemplate:
    """A template with its tokenizer. It learns how an answer is framed from one trial conversation."""

    def __init__(self, tokenizer: Tokenizer, source: str, day: datetime.date | None = None) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.day = day if "strftime_now" in source else None  # The date that it writes, if that is fixed.
        self.is_identity = source == BUILT_IN["identity"]  # The messages then hold the format, special tokens and all.
        self._model, settings = restated(tokenizer)
        self._model.post_processor = None  # The template writes BOS itself.
        self._model.encode_special_tokens = False
        self._template = compiled(source, _token_variables(settings), self.day)
        added = self._model.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        self.special = _any_of(special)
        self.eos = self._model.id_to_token(tokenizer.eod) or ""

        question = [{"role": "user", "content": "?"}]
        self._added_prompt = ""
        prompt = self.render(question, prompt=True)
        before, found, after = self.render([*question, {"role": "assistant", "content": STAND_IN}]).partition(STAND_IN)
        if not found:
            raise UserError("The chat template does not write an answer's content. Give one that loops over messages.")
        if "add_generation_prompt" not in source and before.startswith(prompt):
            self._added_prompt = before.removeprefix(prompt).rstrip(" ")  # The answer's header. A space joins its word.
            prompt += self._added_prompt
        # What the template writes between its prompt and an answer, and what only the prompt has, such as "<think>".
        self.lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self.opening = prompt.removeprefix(before) if prompt.startswith(before) else ""
        visible = (token.content for token in added if token.content.strip())
        end = self.special.search(after) or _any_of(visible).search(after)
        self.end_token = end[0] if end else self.eos
        self.stop_ids = frozenset({tokenizer.eod, self._model.get_vocab()[self.end_token]})
        self._frame = _any_of({*self.special.findall(before + after), self.eos})

    @classmethod
    def of(cls, tokenizer: Tokenizer, path: str | None = None, day: datetime.date | None = None) -> "ChatTemplate":
        """The tokenizer's own, or the file or built-in one that `path` names. `.tokenizer` then carries that one."""
        if not tokenizer.files():
            raise UserError("NullTokenizer has no text, so it cannot read conversations. Name the model's tokenizer.")
        if path is not None:
            tokenizer = tokenizer.with_chat_template(named_template(path))
        if not (source := own_template(tokenizer)):
            fitting = "chatml" if _has_chatml_tokens(tokenizer) else "plain"
            raise UserError(
                "The tokenizer has no chat template, as is usual for a base model. Fine-tune with "
                f"--sft --sft-chat-template {fitting}, or with a Jinja file in place of {fitting}."
            )
        if path == "chatml" and not _has_chatml_tokens(tokenizer):
            raise UserError(
                "chatml needs the tokens <|im_start|> and <|im_end|>, which the tokenizer lacks. Use plain."
            )
        return cls(tokenizer, source, day)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """What the model is given to write the next answer."""
        return self.encode([self.render([self.guarded(message) for message in messages], prompt=True)])[0].ids

    def render(self, messages: Sequence[Message], prompt: bool = False, tools: object = None) -> str:
        """With `prompt`, the text ends with the start of a new answer."""
        try:
            text = self._template.render(messages=messages, add_generation_prompt=prompt, tools=tools, documents=None)
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise UserError(f"The chat template refuses the conversation: {error or type(error).__name__}") from None
        return text + self._added_prompt if prompt else text

    def guarded(self, value: Any) -> Any:
        """A message, or a list of tools, in which special tokens are plain text.

        An answer keeps those that do not frame a turn, such as the tokens around reasoning.
        """
        if self.is_identity:
            return value
        is_answer = isinstance(value, dict) and value.get("role") == "assistant"
        return _marked(value, self._frame if is_answer else self.special)

    def encode(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """Of rendered texts, with each token's place in its text."""
        encodings = self._model.encode_batch(texts, add_special_tokens=False)
        for index, text in enumerate(texts):
            if _MARK in text:
                encodings[index] = self._dropping_marks.encode(text, add_special_tokens=False)
        return encodings

    @functools.cached_property
    def _dropping_marks(self) -> tokenizers.Tokenizer:
        described = json.loads(self._model.to_str())
        for token in described["added_tokens"]:
            if token["special"]:
                token["normalized"] = False  # Or it would be looked for once the mark is gone.
        model = tokenizers.Tokenizer.from_str(json.dumps(described))
        own = described["normalizer"]
        steps = [model.normalizer] if own else []
        model.normalizer = normalizers.Sequence([normalizers.Replace(_MARK, ""), *steps])
        return model


def _marked(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return tokens.sub(_with_mark, value)
    if isinstance(value, dict):
        if len(value) == 2 and value.get("role") in _PLAIN_ROLES and isinstance(value.get("content"), str):
            return {"role": value["role"], "content": tokens.sub(_with_mark, value["content"])}  # Most are so.
        return {_marked(key, tokens): _marked(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item, tokens) for item in value]
    return value


def _with_mark(token: re.Match[str]) -> str:
    return token[0][0] + _MARK + token[0][1:]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _token_variables(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token and its like, as a template knows them."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _has_chatml_tokens(tokenizer: Tokenizer) -> bool:
    added = restated(tokenizer)[0].get_added_tokens_decoder().values()
    return {"<|im_start|>", "<|im_end|>"} <= {token.content for token in added}
