"""Make one conversation of a record, in whichever of the usual layouts it is written."""

import json
from typing import Any, NamedTuple

from megafp8.errors import UserError
from megafp8.preprocess.fields import parsed, shown
from megafp8.preprocess.notes import listed
from megafp8.preprocess.records import Record

_LISTS = ("messages", "conversations", "conversation")
# The keys of a question and of its answer, and of what may follow the question. The first that fits is taken.
_PAIRS = (
    ("instruction", "output", ("input", "context")),
    ("instruction", "response", ("input", "context")),
    ("prompt", "completion", ()),
    ("prompt", "response", ()),
    ("question", "answer", ("context",)),
    ("question", "response", ("context",)),
)
_SYSTEM = ("system", "system_prompt")
_OF_PAIRS = (key for question, answer, more in _PAIRS for key in (question, answer, *more))
KEYS = tuple(dict.fromkeys((*_LISTS, *_OF_PAIRS, *_SYSTEM, "history", "tools")))

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_TRAINS = ("train", "training", "loss")  # Other programs' ways to say that an answer is only context.
_LAYOUTS = "messages, conversations, prompt and completion, or instruction and output"


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]  # As a template takes them. An answer with the weight 0 is only context.
    tools: list[Any] | None = None

    def cut_at_system_messages(self) -> list["Conversation"]:
        """Megatron's files hold conversations that are packed already, each beginning with its system message."""
        parts: list[Conversation] = []
        for message in self.messages:
            if not parts or message["role"] == "system":
                parts.append(Conversation([], self.tools))
            parts[-1].messages.append(message)
        return parts


def conversation(record: Record) -> Conversation:
    """A bad one raises an error that names its place."""
    if record.kind == "large":
        raise record.error("the conversation is far longer than any sequence. Is it a whole file on one line?")
    if record.kind == "text":
        raise record.error("this is not JSON. Conversations come as JSON Lines, JSON, Parquet or Arrow.")
    fields = parsed(record, KEYS, example='{"messages": [...]}') if record.kind == "json" else record.value
    try:
        return _from_fields(_present(fields))
    except UserError as error:
        raise record.error(error) from None


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """A table gives every row all the keys, and fills the gaps with null. pandas fills them with NaN."""
    return {key: value for key, value in fields.items() if value is not None and value == value}


def _from_fields(fields: dict[str, Any]) -> Conversation:
    if key := next((key for key in _LISTS if key in fields), None):
        messages = _messages(fields[key], key)
    else:
        messages = [*_history(fields.get("history", [])), *_pair(fields)]
    key = next((key for key in _SYSTEM if fields.get(key)), None)
    if key and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(fields[key], repr(key))})
    tools = _list(fields["tools"], "tools") if fields.get("tools") else None
    return Conversation(messages, tools or None)


def _pair(fields: dict[str, Any]) -> list[dict[str, Any]]:
    for question, answer, more in _PAIRS:
        if question in fields and answer in fields:
            if isinstance(fields[question], list):  # The prompt is a conversation, whose answers are not trained.
                context = [message | {"weight": 0} for message in _messages(fields[question], question)]
            else:
                parts = [_text(fields[key], repr(key)) for key in (question, *more) if key in fields]
                context = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
            if isinstance(fields[answer], list):
                return [*context, *_messages(fields[answer], answer)]
            return [*context, {"role": "assistant", "content": _text(fields[answer], repr(answer))}]
    raise UserError(f"a conversation needs the keys {_LAYOUTS}. Keys with a value: {listed(fields)}.")


def _history(value: Any) -> list[dict[str, Any]]:
    """Alpaca's earlier turns."""
    messages = []
    for pair in _list(value or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"'history' must hold pairs of a question and an answer, but holds {shown(pair)}.")
        for role, content in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": _text(content, "'history'")})
    return messages


def _messages(value: Any, key: str) -> list[dict[str, Any]]:
    return [_message(each, f"message {number}") for number, each in enumerate(_list(value, key), start=1)]


def _message(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f'{what} must be like {{"role": "user", "content": "..."}}, but is {shown(value)}.')
    message = _present(value)
    name = message.pop("role", None) or message.pop("from", None)
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise UserError(f"{what} has the role {shown(name)}. Give it system, user, assistant or tool.")
    content = message.pop("content" if "content" in message else "value", None)
    if name == "function_call":  # ShareGPT has the call where the text would be.
        calls = _unpacked(content)
        message["tool_calls"], content = calls if isinstance(calls, list) else [calls], None
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_tool_call(call, what) for call in _list(calls, "tool_calls")]
    elif content is None:
        raise UserError(f"{what} has no content.")
    if any(message.get(key) in (False, 0) for key in _TRAINS):
        message["weight"] = 0
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"{what} has the weight {shown(message['weight'])}. Give 1 to train on it, or 0 not to.")
    message.update(role=role, content="" if content is None else _text(content, f"the content of {what}"))
    return message


def _tool_call(value: Any, what: str) -> dict[str, Any]:
    """Templates expect the arguments as an object, where OpenAI's files have them as a string of JSON."""
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UserError(f"{what} has the tool call {shown(value)}. Give it a function with a name and arguments.")
    outer = _present(value) if "function" in value else {"type": "function"}
    return outer | {"function": function | {"arguments": _unpacked(function.get("arguments", {}))}}


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) in (int, float):  # The answer to a sum, as a spreadsheet saves it.
        return str(value)
    if isinstance(value, bytes):  # Bad UTF-8 is reported with the conversation's whole text.
        return value.decode(errors="surrogateescape")
    if isinstance(value, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in value]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    raise UserError(f"{what} must be text, but is {shown(value)}.")


def _list(value: Any, key: str) -> list[Any]:
    found = _unpacked(value)
    if not isinstance(found, list):
        raise UserError(f"{key!r} must be a list, but is {shown(value)}.")
    return found


def _unpacked(value: Any) -> Any:
    """Tables often keep a nested value as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
