"""Find a conversation's answers in its text, each after the very prompt that it would have at inference.

The template renders the prompt of each answer, and the conversation up to and with that answer. The answer is what
the second adds to the first, up to its end token, so its words are never searched for. While each prompt begins with
all that came before, the answers share one *passage*. Where the template rewrites an earlier turn, as those do that
drop old reasoning, a new passage begins, in which the earlier answers are only context.
"""

import bisect
import os
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from megafp8.errors import UserError
from megafp8.sft.conversations import Conversation
from megafp8.tokenizer.chat import STAND_IN, ChatTemplate


class Passage(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # Where each starts and stops, in characters.
    is_whole: bool = True  # False if the template left out some of those answers, or the tools.


def passages(template: ChatTemplate, conversation: Conversation) -> list[Passage]:
    """None at all if it has no answer to train on."""
    messages = [template.guarded(_without_end(template, message)) for message in conversation.messages]
    tools = template.guarded(conversation.tools)
    found: list[Passage] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message and "tool_calls" not in template.source:
            raise UserError(
                f"message {index + 1} calls a tool, which the chat template cannot write. Use one that can."
            )
        if message["role"] != "assistant" or not message.get("weight", 1):
            continue
        prompt, text = _prompt_and_whole(template, messages[:index], message, tools)
        text, stop = _ended(template, text, start=len(prompt))
        goes_on = bool(found) and prompt.startswith(found[-1].text[: found[-1].answers[-1][1]])
        earlier = found.pop() if goes_on else Passage("", [], is_whole=not tools or "tools" in template.source)
        is_whole = earlier.is_whole and _is_written(message, template.opening + text[len(prompt) : stop])
        found.append(Passage(text, [*earlier.answers, (len(prompt), stop)], is_whole))
    if found and template.is_identity:
        found = [_with_end(template, found[0])]
    for passage in found:
        _require_unicode(passage.text)
    return found


def _without_end(template: ChatTemplate, message: dict[str, Any]) -> dict[str, Any]:
    """Completions are often saved with their end token. The template writes it, so it would be spelt out as well."""
    if message["role"] == "assistant" and not template.is_identity:
        content = message["content"].rstrip()
        for token in template.end_token, template.eos:
            if token and content.endswith(token):
                return message | {"content": content.removesuffix(token)}
    return message


def _is_written(answer: dict[str, Any], written: str) -> bool:
    """Whether all of an answer is in its text, spaces aside, and any reasoning that the prompt opens is closed."""
    parts = answer["content"], answer.get("reasoning_content")
    if "<think>" in written and "</think>" not in written:
        return False
    return all(_holds(written, part) for part in parts if isinstance(part, str))


def _holds(text: str, part: str) -> bool:
    return part in text or "".join(part.split()) in "".join(text.split())


def _prompt_and_whole(
    template: ChatTemplate, before: list[dict[str, Any]], answer: dict[str, Any], tools: object
) -> tuple[str, str]:
    """The answer's prompt, and the same followed by the answer."""
    whole = template.render([*before, answer], tools=tools)
    if before:
        prompt = template.render(before, prompt=True, tools=tools)
        if whole.startswith(prompt):
            return prompt, whole
    # The prompt differs once it has an answer: Mistral's, say, loses its system message. So the answer is moved over.
    stand_in = {"role": "assistant", "content": STAND_IN}
    head, _, tail = template.render([*before, stand_in], tools=tools).partition(STAND_IN)
    shared = len(os.path.commonprefix([head, whole]))  # noqa: RUF071  # They are no paths.
    if not before:  # A greeting. Few templates can render no messages.
        return whole[:shared], whole
    # A template may drop the reasoning that its prompt opens, and an answer may open it again.
    content, opening = answer["content"], template.opening.rstrip()
    if opening and "tool_calls" not in answer and (content.startswith(opening) or not _holds(whole[shared:], content)):
        return prompt, prompt + content.removeprefix(opening).lstrip("\n") + tail
    lead = template.lead if shared == len(head) else ""
    return prompt, prompt + lead + whole[shared:]


def _ended(template: ChatTemplate, text: str, start: int) -> tuple[str, int]:
    """The text, and where the answer from `start` stops. If the template writes no end token, EOS is added."""
    if template.is_identity:
        return text, len(text)
    if (place := text.rfind(template.end_token, start)) >= 0:
        return text, place + len(template.end_token)
    text = text[:start] + text[start:].rstrip()
    if not _ends_in_special_token(template, text, start):  # A tool call may have an end token of its own.
        text += template.eos
    return text, len(text)


def _with_end(template: ChatTemplate, passage: Passage) -> Passage:
    """Contents that are merely joined get an EOS after the last answer, unless that brings its own end token."""
    *earlier, (start, stop) = passage.answers
    if _ends_in_special_token(template, passage.text.rstrip(), start):
        return passage
    return passage._replace(text=passage.text + template.eos, answers=[*earlier, (start, stop + len(template.eos))])


def _ends_in_special_token(template: ChatTemplate, text: str, start: int) -> bool:
    return any(token.end() == len(text) for token in template.special.finditer(text, start))


def _require_unicode(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise UserError("the text is not valid UTF-8, or has half of a surrogate pair. Save it as UTF-8.") from None


def answer_tokens(passage: Passage, encoding: tokenizers.Encoding) -> list[tuple[int, int]]:
    """Where each answer starts and stops, in tokens. A token that holds any of its characters belongs to it."""
    spans = []
    for start, stop in passage.answers:
        first, last = encoding.char_to_token(start), encoding.char_to_token(max(stop - 1, 0))
        if first is None or last is None or not passage.text[stop - 1].isascii():  # Dropped, or in several tokens.
            starts, stops = np.reshape(encoding.offsets, (-1, 2)).T.tolist()
            first, last = bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop) - 1
        if passage.text[start : start + 1].isspace() and (place := encoding.token_to_chars(first)):
            before, within = passage.text[place[0] : start], passage.text[start : place[1]]
            if before.strip() and within.isspace():  # A header's token that swallows the spaces after it.
                first += 1
        if start < stop and max(first, 1) <= last:  # Nothing predicts a passage's first token.
            spans.append((max(first, 1), last + 1))
    return spans
