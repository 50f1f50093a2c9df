"""What a stream draws from: samples by position, out of token files or out of a user's sequence."""

import functools
import hashlib
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from megafp8.data.fim import FillInTheMiddle
from megafp8.data.indices import legacy_bits, shuffle
from megafp8.data.memory import no_room
from megafp8.data.mixture import Mixture, WholePass
from megafp8.data.order import counting_type
from megafp8.errors import UserError
from megafp8.extension.definition import Sample

PROBED_ITEMS = 4
_READING = threading.Lock()  # Each split has a thread, and a user's splits may share a file or a generator.


class Drawn(NamedTuple):
    sample: Sample  # Its fields are flat arrays of whole numbers or truth values, and it fits the sequence length.
    origin: str  # For messages.
    source: str = ""  # The dataset that it came from, as the flags name it. Validation losses are reported by it.


class Samples(Protocol):
    """One split's samples, in the order of the run. There is one at every position."""

    def at(self, positions: Sequence[int]) -> list[Drawn]:
        """`positions` ascend, and lie close together."""

    def state_dict(self, position: int) -> dict[str, Any] | None:
        """What it takes to go on from `position`, if the flags alone do not say."""

    def differs_from(self, saved: dict[str, Any]) -> bool:
        """Whether these are other data than the `state_dict` that the run resumed from records."""


class CountedSamples(Samples, Protocol):
    length: int  # Samples in one pass.


class TokenFileSamples:
    """Stretches of the stored sequences, joined end to end. Each of those counts as a document."""

    def __init__(
        self,
        order: Mixture | WholePass,
        seq_length: int,
        marks_documents: bool,
        goes_on: bool,
        fim: FillInTheMiddle | None,
    ) -> None:
        """Unless it `goes_on`, it is always read from its start, and leaves a checkpoint's place in it alone."""
        self.order = order
        self._goes_on = goes_on
        self._fim = fim
        self._seq_length = seq_length
        self._marks_documents = marks_documents

    def at(self, positions: Sequence[int]) -> list[Drawn]:
        first, drawn = positions[0], []
        located = self.order.locate(first, positions[-1] + 1 - first)
        for order in dict.fromkeys(located[position - first][0] for position in positions):
            order.prepare()
        for position in positions:
            order, index = located[position - first]
            pieces = order.pieces(index)
            if self._fim:  # Where the borders between stored sequences count, no document reaches across one.
                pieces = self._fim.rewritten(pieces if self._marks_documents else [np.concatenate(pieces)], position)
            tokens = np.concatenate(pieces)
            if len(tokens) - 1 != self._seq_length:
                raise UserError(f"Sample {position} was read with --seq-length {len(tokens) - 1}. Give that length.")
            starts = np.cumsum([0, *map(len, pieces[:-1])]) if self._marks_documents else None
            prefix = order.corpus.dataset.prefix
            drawn.append(Drawn(Sample(tokens, document_starts=starts), origin=prefix, source=prefix))
        return drawn

    def state_dict(self, position: int) -> dict[str, Any] | None:
        return self.order.state(position) if self._goes_on and isinstance(self.order, Mixture) else None

    def differs_from(self, saved: dict[str, Any]) -> bool:
        return isinstance(self.order, Mixture) and self.order.changed  # A mixture is built from `saved`.


class ListedSamples:
    """A user's sequence, shuffled anew for each pass. The order follows from the seed and the length alone."""

    def __init__(self, split: str, sequence: Sequence[Sample], seq_length: int, seed: int) -> None:
        self._title = f"the extension's {split} dataset"
        if not (hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")):
            raise UserError(
                f"The extension's {split} dataset is a {type(sequence).__name__}. To be shuffled and resumed it needs "
                "a length and indexing, as a list has."
            )
        self.length = len(sequence)
        if not self.length:
            raise UserError(f"The extension's {split} dataset is empty. Return None for a split that has no data.")
        self.index_bytes = self.length * counting_type(self.length).itemsize
        self._sequence = sequence
        self._seq_length = seq_length
        self._seed = seed
        self._pass_order = functools.lru_cache(maxsize=2)(self._shuffled)
        self.fingerprint = self._fingerprint()
        self.marks_documents = self._checked(0).sample.document_starts is not None

    def at(self, positions: Sequence[int]) -> list[Drawn]:
        places = (divmod(position, self.length) for position in positions)
        return [self._checked(int(self._pass_order(turn)[place])) for turn, place in places]

    def state_dict(self, position: int) -> dict[str, Any]:
        return {"length": self.length, "seed": self._seed, "fingerprint": self.fingerprint}

    def differs_from(self, saved: dict[str, Any]) -> bool:
        return saved != self.state_dict(0)

    def _fingerprint(self) -> str:
        """Of a few items. They are read twice, to see that they depend on their index alone."""
        torch = sys.modules.get("torch")
        before = torch.get_rng_state() if torch else None
        indices = np.linspace(0, self.length - 1, min(self.length, PROBED_ITEMS), dtype=np.int64).tolist()
        first, second = ([_digest(self._checked(index).sample) for index in indices] for _ in range(2))
        if first != second:
            raise UserError(
                f"An item of {self._title} differs each time that it is read. Ranks read it apart, and a resumed run "
                "reads it again, so seed its random numbers with its index, as in np.random.default_rng(index)."
            )
        if torch and not torch.equal(torch.get_rng_state(), before):
            raise UserError(
                f"Reading {self._title} uses torch's default generator, which the model uses at the same time. "
                "Give each item one of its own: torch.Generator().manual_seed(index)."
            )
        return hashlib.sha256(repr(first).encode()).hexdigest()[:16]

    def _shuffled(self, turn: int) -> np.ndarray:
        try:
            order = np.arange(self.length, dtype=counting_type(self.length))
        except MemoryError:
            raise no_room(self._title, self.index_bytes) from None
        shuffle(order, legacy_bits([self._seed, turn % 2**32]))  # A seed's parts have 32 bits.
        return order

    def _checked(self, index: int) -> Drawn:
        with _READING:
            sample = self._sequence[index]
        origin = f"item {index} of {self._title}"
        what = origin.capitalize()
        if not isinstance(sample, Sample):
            raise UserError(f"{what} is a {type(sample).__name__}. Return megafp8.Sample(tokens).")
        tokens = _flat_integers(sample.tokens, f"{what}: its tokens")
        if not 0 < len(tokens) <= self._seq_length + 1:
            raise UserError(
                f"{what} has {len(tokens)} tokens. With --seq-length {self._seq_length} a sample has from 1 to "
                f"{self._seq_length + 1}. Cut it, or raise the length."
            )
        mask = starts = None
        if sample.loss_mask is not None:
            mask = np.asarray(sample.loss_mask)
            if mask.shape not in ((len(tokens),), (len(tokens) - 1,)) or not np.isin(mask, (0, 1)).all():
                raise UserError(f"{what} has {len(tokens)} tokens. Its loss_mask needs a 0 or a 1 for each.")
            if len(mask) < len(tokens):  # Nothing predicts the first token, so its entry may be left out.
                mask = np.concatenate([[0], mask])
            mask = mask.astype(bool)
        if sample.document_starts is not None:
            starts = _flat_integers(sample.document_starts, f"{what}: its document_starts")
            if ((starts < 0) | (starts >= len(tokens))).any():
                raise UserError(f"{what} has {len(tokens)} tokens. Its document_starts must be offsets into them.")
        return Drawn(Sample(tokens, mask, starts), origin)


def _digest(sample: Sample) -> str:
    fields = sample.tokens, sample.loss_mask, sample.document_starts
    return hashlib.sha256(repr([np.asarray(field).tolist() for field in fields]).encode()).hexdigest()


def _flat_integers(values: Any, what: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UserError(f"{what} are {array.dtype} of shape {list(array.shape)}. Give a flat list of whole numbers.")
    return array.astype(np.int64)
