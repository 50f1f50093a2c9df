"""Read a YAML or TOML file as keys and the text of their values.

A flag knows its own type, so YAML gets no say in it: `3e-4`, `0:16`, `010` and `no` all stay as they were typed.
"""

import json
import tomllib
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from megafp8.config.limits import MAX_CONFIG_BYTES, MAX_CONFIG_VALUES
from megafp8.errors import UserError

_YAML_TAGS = "tag:yaml.org,2002:"
_BOOLEANS = {"true": True, "false": False}

# A bare `true` or `false`, text, or a list of texts. None is `null`, and () is a key with nothing after it.
Value = bool | str | list[str] | tuple[()] | None


class Entry(NamedTuple):
    key: str
    value: Value
    table: str  # The key of the table that holds it; empty at the top.
    place: str  # For messages: the file, and the line if that is known.


def read_entries(path: str) -> list[Entry]:
    """Those of every table, in order. A name that ends in .toml is TOML, and any other is YAML, which covers JSON."""
    text = _text(path)
    try:
        if path.lower().endswith(".toml"):
            return list(_toml_entries(tomllib.loads(text, parse_float=str), "", path))
        return _yaml_entries(text, path)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{path} is nested too deeply, or an alias in it leads back to itself. Flatten it.") from None
    except ValueError as error:
        raise UserError(f'{path} is not valid TOML: {error}. Write each flag as in save = "runs/a".') from None
    except yaml.MarkedYAMLError as error:
        place = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        began = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        advice = "Write each flag as in `lr: 3e-4`, and indent with spaces."
        raise UserError(f"{place}: not valid YAML{began}: {error.problem}. {advice}") from None
    except yaml.YAMLError:
        raise UserError(f"--config {path} holds control characters. Name a text file of flags.") from None


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise UserError(f"--config {path} is over the limit of {MAX_CONFIG_BYTES:,} bytes. Name a file of flags.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"Cannot read --config {path}: {error.strerror}. Name a YAML or TOML file.") from None
    except UnicodeError:
        raise UserError(f"Cannot read --config {path}: it is not UTF-8. Save it as UTF-8.") from None


def _toml_entries(values: dict[str, Any], table: str, path: str) -> Iterator[Entry]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _toml_entries(value, key, path)
        elif isinstance(value, list):
            yield Entry(key, list(_toml_words(value, f"{path}: {key}")), table, path)
        else:
            yield Entry(key, value if isinstance(value, bool) else str(value), table, path)


def _toml_words(items: list[Any], subject: str) -> Iterator[str]:
    for item in items:
        if isinstance(item, dict | bool):
            raise _not_words(subject)
        yield from _toml_words(item, subject) if isinstance(item, list) else [str(item)]


def _not_words(subject: str) -> UserError:
    return UserError(f'{subject} has a list of other things than words and numbers. Write it as in [3, "web"].')


def _yaml_entries(text: str, path: str) -> list[Entry]:
    loader = _Loader(text.expandtabs(), path)  # PyYAML takes no tab, even between a key and its value.
    documents = []
    while loader.check_node():
        node = loader.get_node()
        if node and node.tag != f"{_YAML_TAGS}null":
            documents.append(node)
    if len(documents) > 1:
        raise UserError(f"{loader.place(documents[1])}: a second YAML document starts. Remove the --- before it.")
    if documents and not isinstance(documents[0], yaml.MappingNode):
        raise UserError(f"{path} must hold a `name: value` on each line, as in lr: 3e-4. TOML needs a name in .toml.")
    return [entry for document in documents for entry in loader.entries(document, table="")]


class _Loader(yaml.SafeLoader):
    """It constructs no objects. It counts the nodes that it reads, and again those that it visits through aliases."""

    def __init__(self, text: str, path: str) -> None:
        super().__init__(text)
        self._path = path
        self._read = self._visited = 0
        self._templates: set[yaml.Node] = set()  # Tables that `<<` merges elsewhere. They count only there.

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._read += 1
        self._require_few(self._read)
        node = super().compose_node(parent, index)
        if node and not node.tag.startswith(_YAML_TAGS):
            raise UserError(f"{self.place(node)}: the tag {node.tag} means nothing here. Write the value itself.")
        if node and isinstance(index, yaml.Node) and _is_merge(index):
            self._templates.update(_items(node))
        return node

    def place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def entries(self, mapping: yaml.Node, table: str) -> Iterator[Entry]:
        for key, value in self._pairs(mapping):
            place = self.place(key)
            if isinstance(value, yaml.SequenceNode):
                yield Entry(key.value, list(self._words(value, f"{place}: {key.value}")), table, place)
            elif isinstance(value, yaml.ScalarNode):
                yield Entry(key.value, _scalar(value), table, place)
            elif value not in self._templates:
                yield from self.entries(value, key.value)

    def _pairs(self, mapping: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
        """Its own, repeated keys too, and then those that it merges and does not have."""
        if not isinstance(mapping, yaml.MappingNode) or not all(isinstance(key.value, str) for key, _ in mapping.value):
            raise UserError(f"{self.place(mapping)}: this is no table of names and values. Write it as in lr: 3e-4.")
        self._visit(mapping)
        pairs = [(key, value) for key, value in mapping.value if not _is_merge(key)]
        for template in (each for key, value in mapping.value if _is_merge(key) for each in _items(value)):
            taken = {key.value for key, _ in pairs}
            pairs += [(key, value) for key, value in self._pairs(template) if key.value not in taken]
        return pairs

    def _words(self, sequence: yaml.Node, subject: str) -> Iterator[str]:
        self._visit(sequence)
        for item in sequence.value:
            if isinstance(item, yaml.SequenceNode):
                yield from self._words(item, subject)
            elif isinstance(item, yaml.ScalarNode) and isinstance(word := _scalar(item), str):
                yield word
            else:
                raise _not_words(subject)

    def _visit(self, collection: yaml.Node) -> None:
        self._visited += len(collection.value) or 1
        self._require_few(self._visited)

    def _require_few(self, count: int) -> None:
        if count > MAX_CONFIG_VALUES:
            raise UserError(
                f"{self._path} is over the limit of {MAX_CONFIG_VALUES:,} keys and values, with its aliases written "
                "out. Give a long list of datasets with --data-args-path."
            )


def _scalar(node: yaml.ScalarNode) -> Value:
    text: str = node.value
    if node.tag == f"{_YAML_TAGS}null":
        return None if text else ()
    if node.tag == f"{_YAML_TAGS}bool":
        return _BOOLEANS.get(text.lower(), text)
    return text.rstrip("\n") if node.style in ("|", ">") else text


def _is_merge(key: yaml.Node) -> bool:
    return key.tag == f"{_YAML_TAGS}merge"


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]
