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
from megafp8.preprocess.records import Record
from megafp8.tokenizer.tokenizers import Tokenizer

# Large enough that passing a batch to a worker costs little, small enough that all workers finish together.
_BATCH_CHARS = 1 << 18
_BATCH_RECORDS = 4096
_BATCHES_AHEAD = 4  # For each worker.
_SKIP_HINT = " --skip-bad-lines skips such documents."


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
    skipped: int = 0
    first_skipped: str = ""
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
    decomposed: int


@dataclass(frozen=True)
class _Encoder:
    tokenizer: Tokenizer
    config: InputConfig
    append_eod: bool

    def __call__(self, records: list[Record]) -> _Encoded:
        try:
            return self._encode(records, one_by_one=False)
        except UserError:  # The tokenizer refused a text of the batch, and does not say which.
            return self._encode(records, one_by_one=True)

    def _encode(self, records: list[Record], one_by_one: bool) -> _Encoded:
        documents = []
        errors = []
        for record in records:
            try:
                document = texts(record, self.config)
                if one_by_one:
                    self._try(record, document)
                documents.append(document)
            except UserError as error:
                errors.append(str(error))
                if not self.config.skip_bad_lines:
                    break
        keys = [self._pack([document[key] for document in documents]) for key in range(len(self.config.keys))]
        decomposed = sum(not _is_composed(document) for document in documents)
        return _Encoded(keys, errors, decomposed)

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
            if sequences and self.append_eod:
                sequences[-1].append(self.tokenizer.eod)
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


def _encoded(records: Iterable[Record], encoder: _Encoder, workers: int) -> Generator[_Encoded, None, None]:
    """Results in input order, with only a few batches under way for each worker."""
    # Forked workers start at once, with the tokenizer already loaded.
    pool = ProcessPoolExecutor(
        workers, mp_context=multiprocessing.get_context("fork"), initializer=_start_worker, initargs=(encoder,)
    )
    pending: collections.deque[Future[_Encoded]] = collections.deque()
    try:
        pool.submit(_encode, []).result()  # Fork before reading starts any threads.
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
    results = _encoded(records, _Encoder(tokenizer, config, output.append_eod), output.workers or _core_count())
    prefixes = [f"{output.output_prefix}_{key}_document" for key in config.keys]
    tally = Tally()
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(writing(prefix, token_type(tokenizer.vocab_size))) for prefix in prefixes]
        for result in stack.enter_context(contextlib.closing(results)):
            if result.errors and not config.skip_bad_lines:
                raise UserError(result.errors[0] + _SKIP_HINT)
            for prefix, writer, packed in zip(prefixes, writers, result.keys, strict=True):
                writer.add(packed.tokens, packed.lengths, packed.ends)
                tally.tokens[prefix] += len(packed.tokens)
                tally.empty[prefix] += packed.empty_documents
            tally.documents = writers[0].documents
            tally.skipped += len(result.errors)
            tally.decomposed += result.decomposed
            if result.errors and not tally.first_skipped:
                tally.first_skipped = result.errors[0]
            report(tally)
        if not any(tally.tokens.values()):
            message = f"{' '.join(config.input)} holds no documents with text, so nothing was written."
            if tally.skipped:
                message += f" All {tally.skipped:,} were skipped, first {tally.first_skipped}"
            raise UserError(message)
    return tally


def _core_count() -> int:
    if hasattr(os, "sched_getaffinity"):  # It honours a scheduler's allocation, but only Linux has it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
