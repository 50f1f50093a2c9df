"""Tokenize documents in worker processes, and write them in input order."""

import array
import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megafp8.config.flags import flag
from megafp8.data.indexed import token_type, writing
from megafp8.errors import UserError
from megafp8.preprocess.documents import InputConfig, texts
from megafp8.preprocess.notes import SKIP_HINT, Skipped, listed
from megafp8.preprocess.records import Record
from megafp8.tokenizer.tokenizers import Tokenizer

MAX_WORKERS = 1024

# Large enough that passing a batch to a worker costs little, small enough that all workers finish together.
_BATCH_CHARS = 1 << 18
_BATCH_RECORDS = 4096
_BATCHES_AHEAD = 4  # For each worker.


@dataclass(frozen=True)
class OutputConfig:
    """Output."""

    output_prefix: str = flag("", "Write PREFIX_KEY_document.bin and .idx for each key. Required.", path=True)
    append_eod: bool = flag(False, "End each document with the tokenizer's end-of-document token.")
    workers: int | None = flag(None, "Tokenizing processes; one for each core if unset.", at_least=1)
    log_interval: int = flag(100_000, "Documents between progress lines where there is no terminal.", at_least=1)


@dataclass
class Tally:
    """What has been read and written so far."""

    documents: int = 0
    skipped: Skipped = field(default_factory=Skipped)
    divided: int = 0  # Documents that hold several texts under one key. Training shuffles those apart.
    first_divided: str = ""  # Its place.
    unknown: int = 0  # Tokens that stand for text which the tokenizer has no id for.
    decomposed: int = 0  # Documents that are not in NFC: they read the same, but most tokenizers give other ids.
    tokens: collections.Counter[str] = field(default_factory=collections.Counter)  # By dataset prefix.
    empty: collections.Counter[str] = field(default_factory=collections.Counter)


class _Packed(NamedTuple):
    """A batch's documents under one key."""

    tokens: np.ndarray
    lengths: np.ndarray  # Of the sequences.
    ends: np.ndarray  # For each document, how many sequences there are up to its end.

    @property
    def empty_documents(self) -> int:
        sequence_counts = np.diff(self.ends, prepend=0)
        return int((sequence_counts == 0).sum())


@dataclass(frozen=True)
class _Encoded:
    """A batch's result."""

    keys: list[_Packed]
    errors: list[str]
    divided: list[str]  # The places of such documents.
    decomposed: int


@dataclass(frozen=True)
class _Encoder:
    tokenizer: Tokenizer
    config: InputConfig
    eod: int | None  # To end each document with.

    def __call__(self, records: list[Record]) -> _Encoded:
        try:
            return self._encode(records, one_by_one=False)
        except UserError:  # The tokenizer refused a text of the batch, and does not say which.
            return self._encode(records, one_by_one=True)

    def _encode(self, records: list[Record], one_by_one: bool) -> _Encoded:
        documents = []
        errors = []
        divided = []
        for record in records:
            try:
                document = texts(record, self.config)
                if one_by_one:
                    self._try(record, document)
                documents.append(document)
                if any(sum(map(bool, strings)) > 1 for strings in document):
                    divided.append(f"{record.place} {record.number}")
            except UserError as error:
                errors.append(str(error))
                if not self.config.skip_bad_lines:
                    break
        keys = [self._pack([document[key] for document in documents]) for key in range(len(self.config.keys))]
        decomposed = sum(not _is_composed(document) for document in documents)
        return _Encoded(keys, errors, divided, decomposed)

    def _try(self, record: Record, document: list[list[str]]) -> None:
        try:
            self.tokenizer.encode_batch(list(itertools.chain.from_iterable(document)))
        except UserError as error:
            raise record.error(error) from None

    def _pack(self, documents: list[list[str]]) -> _Packed:
        encoded = iter(self.tokenizer.encode_batch(list(itertools.chain.from_iterable(documents))))
        tokens = array.array("I")  # This type takes a list three times as fast as numpy does.
        lengths = []
        ends = []
        for strings in documents:
            sequences = [ids for ids in itertools.islice(encoded, len(strings)) if ids]
            if sequences and self.eod is not None:
                sequences[-1].append(self.eod)
            for ids in sequences:
                tokens.fromlist(ids)
                lengths.append(len(ids))
            ends.append(len(lengths))
        stored = np.asarray(tokens).astype(token_type(self.tokenizer.vocab_size))
        return _Packed(tokens=stored, lengths=np.array(lengths, np.int64), ends=np.array(ends, np.int64))


def _is_composed(document: list[list[str]]) -> bool:
    return all(unicodedata.is_normalized("NFC", text) for text in itertools.chain.from_iterable(document))


_encoder: _Encoder  # Set only in workers: a pool has no other way to keep the tokenizer between batches.


def _start_worker(encoder: _Encoder) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # --workers alone decides how many cores are used.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode(records: list[Record]) -> _Encoded:
    return _encoder(records)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch = []
    chars = 0
    for record in records:
        batch.append(record)
        chars += record.chars
        if chars >= _BATCH_CHARS or len(batch) == _BATCH_RECORDS or record.kind == "large":
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch


def _started_pool(encoder: _Encoder, workers: int) -> ProcessPoolExecutor:
    """Forked workers start at once, with the tokenizer already loaded."""
    if workers > MAX_WORKERS:
        raise UserError(f"--workers {workers} is above the limit of {MAX_WORKERS:,}. One for each core is enough.")
    earlier = set(multiprocessing.active_children())
    try:
        pool = ProcessPoolExecutor(
            workers, mp_context=multiprocessing.get_context("fork"), initializer=_start_worker, initargs=(encoder,)
        )
        pool.submit(_encode, [])  # Fork before reading starts any threads.
    except OSError as error:
        for worker in set(multiprocessing.active_children()) - earlier:  # Python would wait for them at its exit.
            worker.kill()
            worker.join()
        raise UserError(f"Cannot start {workers} workers: {error.strerror}. Lower --workers.") from None
    return pool


def _encoded(records: Iterable[Record], encoder: _Encoder, workers: int) -> Generator[_Encoded, None, None]:
    """Results in input order, with only a few batches under way for each worker."""
    pool = _started_pool(encoder, workers)
    pending: collections.deque[Future[_Encoded]] = collections.deque()
    try:
        for batch in _batches(records):
            pending.append(pool.submit(_encode, batch))
            # Hear the verdict on an oversized line before reading the rest of it.
            most_pending = 0 if batch[-1].kind == "large" else _BATCHES_AHEAD * workers
            while len(pending) > most_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            "A worker was killed, most likely for memory. Lower --workers or --max-document-chars."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def preprocess(
    records: Iterable[Record],
    tokenizer: Tokenizer,
    config: InputConfig,
    output: OutputConfig,
    report: Callable[[Tally], None],
) -> Tally:
    """Write one dataset for each key, calling `report` after every batch. An error leaves no output."""
    workers = output.workers or min(_core_count(), MAX_WORKERS)
    encoder = _Encoder(tokenizer, config, tokenizer.eod if output.append_eod else None)
    results = _encoded(records, encoder, workers)
    counts_unknown = tokenizer.unk not in (None, tokenizer.eos, tokenizer.bos)  # GPT-2 has one token for all three.
    prefixes = [f"{output.output_prefix}_{key}_document" for key in config.keys]
    tally = Tally()
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(writing(prefix, token_type(tokenizer.vocab_size))) for prefix in prefixes]
        for result in stack.enter_context(contextlib.closing(results)):
            if result.errors and not config.skip_bad_lines:
                raise UserError(f"{result.errors[0]} {SKIP_HINT}")
            for prefix, writer, packed in zip(prefixes, writers, result.keys, strict=True):
                writer.add(packed.tokens, packed.lengths, packed.ends)
                tally.tokens[prefix] += len(packed.tokens)
                tally.empty[prefix] += packed.empty_documents
                if counts_unknown:
                    tally.unknown += int(np.count_nonzero(packed.tokens == tokenizer.unk))
            tally.documents = writers[0].documents
            for error in result.errors:
                tally.skipped.add(error)
            tally.decomposed += result.decomposed
            tally.divided += len(result.divided)
            if result.divided and not tally.first_divided:
                tally.first_divided = result.divided[0]
            report(tally)
        if not any(tally.tokens.values()):
            message = f"{listed(config.input)} holds no documents with text, so nothing was written."
            raise UserError("\n".join([message, *tally.skipped.notes()]))
        for writer in writers:  # All of them, so that a full disk cannot leave one key's dataset new and another's old.
            writer.finish()
    return tally


def _core_count() -> int:
    if hasattr(os, "sched_getaffinity"):  # It honours a scheduler's allocation, but only Linux has it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
