"""Cut a split's samples into each rank's microbatches, with their masks and positions, a batch ahead of the step."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from megafp8.config import Config
from megafp8.data.samples import Drawn, Samples
from megafp8.errors import UserError
from megafp8.tokenizer.tokenizers import Tokenizer


@dataclass(frozen=True)
class Microbatch:
    """b samples of L tokens. No array shares memory with another."""

    tokens: np.ndarray  # int64 [b, L]
    labels: np.ndarray  # int64 [b, L]
    position_ids: np.ndarray  # int64 [b, L]
    loss_mask: np.ndarray  # bool [b, L]
    sample_ids: np.ndarray  # int64 [b]: positions in the stream.
    # int32 offsets into the b * L tokens at which attention restarts, with 0 and b * L; None without document masks.
    document_starts: np.ndarray | None
    sources: tuple[str, ...] = ()  # The dataset of each sample; "" where it has none.


class SampleRules:
    """What the flags and the tokenizer's special ids make of a sample's tokens."""

    def __init__(self, config: Config, tokenizer: Tokenizer, has_padding_ids: bool = True) -> None:
        self._data = config.data
        marks = config.data.eod_mask_loss or config.data.reset_position_ids or config.data.reset_attention_mask
        self._eod = tokenizer.eod if marks else tokenizer.eos
        self.vocabulary = config.model.vocabulary or tokenizer.vocab_size
        ambiguous = tokenizer.pad in (tokenizer.eos, tokenizer.bos, tokenizer.unk)
        masks_padding = has_padding_ids and (config.data.allow_ambiguous_pad_tokens or not ambiguous)
        self.pad = tokenizer.pad if masks_padding else None  # The id that is fed as 0, and takes no loss.

    def check_ids(self, ids: np.ndarray, where: str) -> None:
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocabulary:
            wrong = [token for token in ids[(ids < 0) | (ids >= self.vocabulary)].tolist() if token != self.pad]
            if wrong:
                raise UserError(
                    f"{where} has the token id {wrong[0]}, outside the vocabulary of {self.vocabulary}. "
                    "Train with the tokenizer that made the data, or preprocess it again with this one."
                )

    def microbatch(self, drawn: Sequence[Drawn | None], sample_ids: np.ndarray) -> Microbatch:
        """A short sample is filled up with tokens that take no loss. None stands for a row of nothing else."""
        data, length = self._data, self._data.seq_length
        text = np.zeros((len(drawn), length + 1), np.int64)
        given_starts = np.zeros(text.shape, bool)
        loss_mask = np.zeros((len(drawn), length), bool)
        for row, each in enumerate(drawn):
            if each is None:
                continue
            sample, where = each.sample, f"Sample {sample_ids[row]}, from {each.origin},"
            tokens = np.asarray(sample.tokens)
            text[row, : len(tokens)] = tokens
            self.check_ids(text[row], where)
            mask = np.ones(len(tokens), bool) if sample.loss_mask is None else np.asarray(sample.loss_mask)
            loss_mask[row, : len(tokens) - 1] = mask[1:]
            if sample.document_starts is not None:
                if not data.dataloader_inter_document_masking:
                    raise UserError(
                        f"{where} has document_starts, and the dataset's first item has none. "
                        "Give them in every item, or give --dataloader-inter-document-masking."
                    )
                given_starts[row, np.asarray(sample.document_starts)] = True
        is_eod = text[:, :-1] == self._eod
        if data.eod_mask_loss:
            loss_mask &= ~is_eod
        if self.pad is not None:
            loss_mask &= text[:, 1:] != self.pad
            text[text == self.pad] = 0

        def restarts(after_eod: bool) -> np.ndarray:
            starts = given_starts[:, :-1].copy()
            starts[:, 0] = True
            if after_eod:
                starts[:, 1:] |= is_eod[:, :-1]
            return starts

        steps = np.arange(length)
        position_ids = steps - np.maximum.accumulate(restarts(data.reset_position_ids) * steps, axis=1)
        document_starts = None
        if data.masks_documents:
            document_starts = np.flatnonzero(np.append(restarts(data.reset_attention_mask), True)).astype(np.int32)
        inputs, labels = text[:, :-1].copy(), text[:, 1:].copy()
        sources = tuple(each.source if each else "" for each in drawn)
        return Microbatch(inputs, labels, position_ids, loss_mask, sample_ids, document_starts, sources)


_Request = tuple[int, int, int, int | None]


class Stream:
    """One split's samples, at any position: a stream never ends."""

    def __init__(self, samples: Samples, pass_length: int, rules: SampleRules, config: Config, sets: int = 1) -> None:
        self.samples = samples
        self.pass_length = pass_length  # Samples in one pass over the split.
        self.sets = sets  # An evaluation takes this many times --eval-iters batches of it.
        self.lock = threading.Lock()  # Guards `samples`, which the prefetching thread also uses.
        self._rules, self._size, self._dp = rules, config.batch.micro_batch_size, config.parallel.dp
        self._thread = ThreadPoolExecutor(1, "megafp8-data")
        self._ahead: dict[_Request, Future[list[Microbatch]]] = {}

    def microbatches(self, start: int, count: int, dp_rank: int, limit: int | None = None) -> list[Microbatch]:
        """This rank's part of the `count` samples from position `start`. Those from `limit` on are filler."""
        if count % (self._size * self._dp):
            raise UserError(
                f"A batch of {count} samples is not a multiple of --micro-batch-size {self._size} times {self._dp} "
                "data-parallel ranks. Change --global-batch-size or --eval-global-batch-size."
            )
        ready = self._ahead.pop((start, count, dp_rank, limit), None)
        for stale in self._ahead.values():
            stale.cancel()
        batch = ready.result() if ready else self._read(start, count, dp_rank, limit)
        # A bad sample in the guess stays in its future, and is raised only if that batch is asked for.
        guess = (start + count, count, dp_rank, limit)
        self._ahead = {guess: self._thread.submit(self._read, *guess)}
        return batch

    def sample(self, position: int) -> Microbatch:
        """The one sample at `position`, whichever rank reads it."""
        with self.lock:
            return self._rules.microbatch(self.samples.at([position]), np.array([position]))

    def _read(self, start: int, count: int, dp_rank: int, limit: int | None) -> list[Microbatch]:
        """The batch is dealt out to the ranks a microbatch at a time."""
        mine = start + np.arange(count).reshape(-1, self._dp, self._size)[:, dp_rank]  # [microbatches, b]
        real = [position for position in mine.flatten().tolist() if limit is None or position < limit]
        with self.lock:
            drawn = dict(zip(real, self.samples.at(real) if real else (), strict=True))
        return [self._rules.microbatch([drawn.get(position) for position in rows.tolist()], rows) for rows in mine]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
