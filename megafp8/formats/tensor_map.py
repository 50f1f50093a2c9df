"""Where a format keeps each logical tensor: one table, which its reader and its writer both follow."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from megafp8.checkpoint.lazy import Lazy, interleaved, stripes, transposed

Take = Callable[[str, tuple[int, ...]], Lazy]  # Gives the tensor of this key, which must have this shape.


class NameParts(NamedTuple):
    """`layers.3.q.weight` has layer 3, part "q" and kind "weight".

    `layers.3.experts.17.up.weight` also has expert 17, and its part is "experts.up".
    """

    layer: int | None  # None outside the blocks.
    part: str
    kind: str
    expert: int | None


def split_name(name: str) -> NameParts:
    *words, kind = name.split(".")
    layer = expert = None
    if words[0] == "layers":
        layer, words = int(words[1]), words[2:]
    if words[0] == "experts":
        expert = int(words.pop(1))
    return NameParts(layer, ".".join(words), kind, expert)


@dataclass(frozen=True)
class Stored:
    """A line of a format's table. It stands for a weight and its bias, in every layer and of every expert.

    `holds` is the logical part. For a fused tensor it is the rows that each part has in turn, as often as they fit:
    `{"q": 2, "k": 1, "v": 1}` means rows Q Q K V Q Q K V.
    """

    key: str  # Such as "model.layers.{layer}.self_attn.q_proj.{kind}".
    holds: str | Mapping[str, int]
    transposed: bool = False  # The matrix is stored as [in, out].

    @property
    def parts(self) -> list[str]:
        return [self.holds] if isinstance(self.holds, str) else list(self.holds)


class TensorMap:
    def __init__(self, table: Iterable[Stored], kinds: Mapping[str, str] | None = None) -> None:
        """`kinds` has the format's own words for any of ours."""
        self._kinds = kinds or {}
        self._lines = {part: line for line in table for part in line.parts}

    def key(self, name: str) -> str:
        """Of the stored tensor that holds this logical one."""
        layer, part, kind, expert = split_name(name)
        return self._lines[part].key.format(layer=layer, expert=expert, kind=self._kinds.get(kind, kind))

    def find(self, name: str, shape: tuple[int, ...], take: Take) -> Lazy:
        """Reading: a logical tensor of this shape, out of the stored one."""
        part = split_name(name).part
        line = self._lines[part]
        rows = {part: shape[0]} if isinstance(line.holds, str) else line.holds
        period = sum(rows.values())
        fused_shape = (shape[0] // rows[part] * period, *shape[1:])
        if line.transposed:
            fused = transposed(take(self.key(name), fused_shape[::-1]))
        else:
            fused = take(self.key(name), fused_shape)
        if len(rows) == 1:
            return fused
        first = sum(rows[earlier] for earlier in line.parts[: line.parts.index(part)])
        return stripes(fused, first=first, rows=rows[part], period=period)

    def stored(self, logical: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """Writing: the stored tensors by key, in the order of the `logical` ones."""
        members: dict[str, dict[str, Lazy]] = {}
        for name, tensor in logical.items():
            members.setdefault(self.key(name), {})[split_name(name).part] = tensor
        return {key: self._fused(parts) for key, parts in members.items()}

    def _fused(self, parts: Mapping[str, Lazy]) -> Lazy:
        line = self._lines[next(iter(parts))]
        if isinstance(line.holds, str):
            fused = parts[line.holds]
        else:
            fused = interleaved([parts[part] for part in line.holds], list(line.holds.values()))
        return transposed(fused) if line.transposed else fused
