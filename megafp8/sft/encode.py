"""Read, render and tokenize the conversations of one data path, a batch at a time."""

import array
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tokenizers

from megafp8.errors import UserError
from megafp8.preprocess.documents import DocumentReader
from megafp8.preprocess.records import Record
from megafp8.sft.answers import Passage, answer_tokens, passages
from megafp8.sft.conversations import conversation
from megafp8.tokenizer.chat import ChatTemplate

COUNTS = 1 << 31  # The bit of a stored token that says that predicting it counts.
# For each passage: its tokens, the first that counts and the one after the last, and its conversation's number.
ENTRY = np.dtype([("length", "<u4"), ("first", "<u4"), ("stop", "<u4"), ("conversation", "<u4")])
_BATCH_CHARS = 1 << 18


class Options(NamedTuple):
    skips_bad: bool
    cuts_at_system: bool  # Whether each system message begins a new conversation.


@dataclass
class Seen:
    """How many conversations of one kind there were, and the first of them."""

    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count += 1
        self.first = self.first or place


@dataclass
class Tally:
    conversations: int = 0  # Those that were kept.
    bad: Seen = field(default_factory=Seen)
    unanswered: Seen = field(default_factory=Seen)
    decomposed: Seen = field(default_factory=Seen)  # Not in NFC: they read the same, but give other ids.
    incomplete: Seen = field(default_factory=Seen)  # See `Passage.is_whole`.


class Encoded(NamedTuple):
    tokens: np.ndarray  # uint32, with `COUNTS`.
    entries: np.ndarray  # Of `ENTRY`.


def encoded(reader: DocumentReader, template: ChatTemplate, options: Options, tally: Tally) -> Iterator[Encoded]:
    """The tokenizer works on one batch, outside Python's lock, while this thread renders the next."""
    with ThreadPoolExecutor(1, "megafp8-tokenizer") as thread:
        waiting = None
        for batch in _batches(reader, template, options, tally):
            started = batch, thread.submit(template.encode, [passage.text for _, passage in batch])
            if waiting:
                yield _marked(waiting[0], waiting[1].result())
            waiting = started
        if waiting:
            yield _marked(waiting[0], waiting[1].result())


def _batches(
    reader: DocumentReader, template: ChatTemplate, options: Options, tally: Tally
) -> Iterator[list[tuple[int, Passage]]]:
    """Passages, each with the number of its conversation."""
    batch, chars = [], 0
    for record in reader:
        try:
            rendered = _rendered(record, template, options)
        except UserError as error:
            if not options.skips_bad:
                raise UserError(f"{error} --sft-skip-bad-lines skips such conversations.") from None
            tally.bad.add(str(error))
            continue
        for own in rendered:
            if not own:
                tally.unanswered.add(f"{record.place} {record.number}")
                continue
            if not unicodedata.is_normalized("NFC", own[-1].text):
                tally.decomposed.add(f"{record.place} {record.number}")
            if not all(passage.is_whole for passage in own):
                tally.incomplete.add(f"{record.place} {record.number}")
            for passage in own:
                batch.append((tally.conversations, passage))
                chars += len(passage.text)
            tally.conversations += 1
        if chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _rendered(record: Record, template: ChatTemplate, options: Options) -> list[list[Passage]]:
    """The passages of each conversation in the record."""
    whole = conversation(record)
    parts = whole.cut_at_system_messages() if options.cuts_at_system and whole.messages else [whole]
    try:
        return [passages(template, part) for part in parts]
    except UserError as error:
        raise record.error(error) from None


def _marked(batch: list[tuple[int, Passage]], encodings: list[tokenizers.Encoding]) -> Encoded:
    ids, entries, starts, stops = array.array("I"), [], [], []
    for (number, passage), encoding in zip(batch, encodings, strict=True):
        if spans := answer_tokens(passage, encoding):
            entries.append((len(encoding), spans[0][0], spans[-1][1], number))
            starts += [len(ids) + start for start, _ in spans]
            stops += [len(ids) + stop for _, stop in spans]
            ids.fromlist(encoding.ids)
    edges = np.bincount(starts, minlength=len(ids) + 1) - np.bincount(stops, minlength=len(ids) + 1)
    tokens = np.array(ids, "<u4")
    tokens[edges.cumsum()[:-1] > 0] |= COUNTS
    return Encoded(tokens, np.array(entries, ENTRY))
