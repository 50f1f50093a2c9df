"""Build a run's training, validation and test streams. Every rank does so for itself, and gets the same ones."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.config.data_checks import data_problems
from megafp8.config.phases import phase_at
from megafp8.data.cache import IndexCache
from megafp8.data.checks import check_size, check_tokens
from megafp8.data.fim import FillInTheMiddle
from megafp8.data.indexed import IndexedDataset
from megafp8.data.memory import require_room
from megafp8.data.mixture import Mixture, WholePass
from megafp8.data.notes import Note, epochs_text, warning_lines
from megafp8.data.order import pass_length
from megafp8.data.samples import CountedSamples, ListedSamples, Samples, TokenFileSamples
from megafp8.data.splits import Catalog, SplitData, normalised
from megafp8.data.stream import Microbatch, SampleRules, Stream
from megafp8.errors import UserError
from megafp8.tokenizer.tokenizers import Tokenizer

__all__ = ["Microbatch", "Prepared", "Stream", "Streams", "build_streams"]

# Version 2 adds a checksum to each corpus. Version 1 is read as it is, and gains them at the next save.
_STATE_VERSION = 2


class Prepared(NamedTuple):
    """The conversations that the data flags name under --sft. The `sft` package makes them into samples."""

    samples: Mapping[str, CountedSamples]  # By split.
    lines: list[str]
    warnings: list[Note]
    valid_sets: int  # As `Stream.sets`.
    state: dict[str, Any]  # Further keys of the data's state, which a resumed run needs to make the same samples.


@dataclass(frozen=True)
class Streams:
    """A split is None if it has no data, or the run has no use for it."""

    train: Stream | None
    valid: Stream | None
    test: Stream | None
    mark_documents: bool  # Whether a user's samples say where documents start, which attention must then respect.
    train_changed: bool  # Whether a resumed run trains on other data than its checkpoint records. A move is no change.
    _lines: list[str]
    _saved: dict[str, Any]

    def summary(self) -> list[str]:
        return list(self._lines)

    def state_dict(self, consumed: dict[str, int]) -> dict[str, Any]:
        """What a checkpoint keeps so that `build_streams` goes on from here, as plain JSON values."""
        state = {**self._saved, "version": _STATE_VERSION}  # A split that this run does not read keeps its place.
        for split, stream in (("train", self.train), ("valid", self.valid)):
            if stream is None:
                continue
            with stream.lock:
                own = stream.samples.state_dict(consumed.get(split, 0))
            if own is not None:
                state[_state_key(split, stream.samples)] = own
        if self.train:
            state["trained_on"] = _state_key("train", self.train.samples)
        return state

    def users_splits(self) -> dict[str, object]:
        """What an extension's datasets or the conversations hold, in short. All ranks must find the same."""
        streams = {"train": self.train, "valid": self.valid, "test": self.test}
        return {
            split: stream.samples.state_dict(0)
            for split, stream in streams.items()
            if stream and not isinstance(stream.samples, TokenFileSamples)
        }

    def close(self) -> None:
        for stream in (self.train, self.valid, self.test):
            if stream:
                stream.close()


def requested_samples(config: Config) -> dict[str, int]:
    """What Megatron asks of each split that the run reads. The shuffle depends on these numbers."""
    schedule, settings = BatchSchedule.of(config), config.eval
    evaluation = settings.eval_iters * (settings.eval_global_batch_size or schedule.final_size)
    skipped = settings.start_eval_at_iter // settings.eval_interval
    evaluations = max(schedule.iterations // settings.eval_interval + 1 - skipped, 0)
    requests = {} if settings.skip_train else {"train": schedule.samples}
    if evaluation or settings.full_validation:
        requests["valid"] = evaluation * (1 if settings.skip_train or settings.fixed_validation else evaluations)
    if evaluation:
        requests["test"] = evaluation
    return requests


def build_streams(
    config: Config,
    tokenizer: Tokenizer,
    state: dict[str, Any] | None,
    consumed: dict[str, int],
    conversations: Prepared | None = None,
) -> Streams:
    """Go on after `consumed` samples of "train" and "valid": from `state` if given, else in Megatron's order."""
    if config.data.seq_length < 1:
        raise UserError("Give --seq-length.")
    if state is not None and state.get("version") not in (1, _STATE_VERSION):
        raise UserError(
            f"The checkpoint's data state has version {state.get('version')}, and this megafp8 reads up to "
            f"{_STATE_VERSION}. Upgrade it."
        )
    if problem := next(data_problems(config), None):
        raise UserError(problem)
    saved, requests = state or {}, requested_samples(config)
    listed = _users_samples(config, requests)
    mark_documents = any(samples.marks_documents for samples in listed.values())
    if mark_documents:
        config = config.replace(dataloader_inter_document_masking=True)
    files = _TokenFiles(config, tokenizer, saved, consumed)
    streams, lines = {}, []
    warnings = files.warnings
    if conversations:
        streams = _conversation_streams(config, tokenizer, conversations)
        lines += conversations.lines
        warnings += conversations.warnings
        for split, own in conversations.samples.items():
            if split not in listed:
                warnings += _order_changes(split, own, saved, consumed)
    elif config.data.names_data or not listed:
        streams = files.streams({split: request for split, request in requests.items() if split not in listed})
        lines += files.description
    if "train" in requests and "train" not in {**streams, **listed}:
        raise UserError("There is no training data. Give --train-data-path or a first share in --split.")
    index_bytes = {split: order.index_bytes for split, order in files.orders.items()}
    index_bytes["extension"] = sum(samples.index_bytes for samples in listed.values())
    require_room(index_bytes, shared=config.data.data_cache_path is not None)
    files.prepare()
    for split, samples in listed.items():
        streams[split] = Stream(samples, samples.length, SampleRules(config, tokenizer, has_padding_ids=False), config)
        warnings += _order_changes(split, samples, saved, consumed)
    if listed:
        sizes = [f"{split} {samples.length:,} samples" for split, samples in listed.items()]
        lines.append(f"the extension's: {'; '.join(sizes)}")
        if config.data.names_data:
            warnings.append(
                Note("replaced", f"the extension's samples replace the data flags' for {', '.join(listed)}")
            )
    lines += warning_lines(warnings)
    return Streams(
        train=streams.get("train"),
        valid=streams.get("valid"),
        test=streams.get("test"),
        mark_documents=mark_documents,
        train_changed="train" in streams and _train_changed(streams["train"].samples, saved),
        _lines=lines,
        _saved=saved | (conversations.state if conversations else {}),
    )


def _conversation_streams(config: Config, tokenizer: Tokenizer, conversations: Prepared) -> dict[str, Stream]:
    """An EOS inside a conversation ends an answer and no document, so the flags that act on it are left out."""
    config = config.replace(
        dataloader_inter_document_masking=True,
        reset_attention_mask=False,
        reset_position_ids=False,
        eod_mask_loss=False,
    )
    rules = SampleRules(config, tokenizer, has_padding_ids=False)
    return {
        split: Stream(own, own.length, rules, config, conversations.valid_sets if split == "valid" else 1)
        for split, own in conversations.samples.items()
    }


def _users_samples(config: Config, requests: dict[str, int]) -> dict[str, ListedSamples]:
    dataset, found = config.user_code.dataset, {}
    for split in requests:
        if dataset and (sequence := dataset(split)) is not None:
            found[split] = ListedSamples(split, sequence, config.data.seq_length, config.random.seed)
    if found and config.fim.fim_data:
        raise UserError("--fim-data rewrites token files, not an extension's samples. Drop it, and rewrite them there.")
    if "train" in found and config.data.phase_transition_iterations:
        raise UserError(
            "--phase-transition-iterations does not work with an extension's training dataset. "
            "Stop with --exit-interval, and resume with other data."
        )
    return found


def _state_key(split: str, samples: Samples) -> str:
    if isinstance(samples, TokenFileSamples):
        return split
    return f"extension {split}" if isinstance(samples, ListedSamples) else f"conversations {split}"


def _train_changed(samples: Samples, saved: dict[str, Any]) -> bool:
    """A state keeps its place in each kind of data that the run has read, and says which was read last."""
    key = _state_key("train", samples)
    if key not in saved:
        return "train" in saved or "extension train" in saved or "conversations train" in saved
    return saved.get("trained_on", key) != key or samples.differs_from(saved[key])


def _order_changes(split: str, samples: Samples, saved: dict[str, Any], consumed: dict[str, int]) -> list[Note]:
    if not consumed.get(split) or saved.get(_state_key(split, samples)) == samples.state_dict(consumed[split]):
        return []
    text = f"{split}: the dataset, its length or --seed changed since the checkpoint, so samples may come again"
    return [Note("order", text)]


class _TokenFiles:
    """Builds the streams that the data flags describe, and gathers what there is to say of them."""

    def __init__(self, config: Config, tokenizer: Tokenizer, saved: dict[str, Any], consumed: dict[str, int]) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._saved = saved
        self._consumed = consumed
        self._catalog = Catalog(tokenizer)
        self._cache = IndexCache(config.data.data_cache_path)
        self._rules = SampleRules(config, tokenizer)
        self._phase = phase_at(config, consumed.get("train", 0))
        self._parts: list[str] = []
        self.orders: dict[str, Mixture | WholePass] = {}
        self.warnings: list[Note] = []

    @property
    def description(self) -> list[str]:
        lines = [f"{_name(list(self._catalog.datasets))}: {'; '.join(self._parts) or 'no split is read'}"]
        if phase := self._phase:
            lines.append(f"phase {phase.number} of {phase.total}: steps {phase.steps[0]:,} to {phase.steps[-1]:,}")
        if self._config.fim.fim_data:
            lines.append(f"fill-in-the-middle for {100 * self._config.fim.fim_rate:g}% of the documents")
        return lines

    def streams(self, requests: dict[str, int]) -> dict[str, Stream]:
        splits, streams = self._catalog.splits(self._config.data), {}
        for dataset in self._catalog.datasets.values():
            if isinstance(dataset, IndexedDataset):
                self.warnings += check_tokens(dataset, self._tokenizer, self._rules, self._config.data)
        for split, split_data in splits.items():
            if split in requests and (stream := self._stream(split, split_data, requests[split])):
                streams[split] = stream
        if unread := [split for split in splits if split not in requests and not self._config.data.mock_data]:
            self._parts.append(f"{' and '.join(unread)} not read")
        left_out = (prefix for split_data in splits.values() for prefix in split_data.left_out)
        self.warnings += [Note("weight 0", f"{prefix} has the weight 0 and is not read") for prefix in left_out]
        return streams

    def prepare(self) -> None:
        """Build the indices, or fetch them from the cache."""
        for order in self.orders.values():
            order.prepare()
        if self._cache.problem:
            self.warnings.append(Note("cache", f"the index cache is not in use. {self._cache.problem}"))

    def _stream(self, split: str, split_data: SplitData, request: int) -> Stream | None:
        config, seq_length = self._config, self._config.data.seq_length
        whole_pass = split == "valid" and config.eval.full_validation
        usable, notes = check_size(split, split_data, config.data, whole_pass)
        self.warnings += notes
        if not usable:
            return None
        one_pass = sum(pass_length(corpus, seq_length) for corpus in split_data.corpora)
        is_fixed, sets = split == "valid" and config.eval.fixed_validation, 1
        order: Mixture | WholePass
        if whole_pass:
            order = WholePass(split_data, config, self._cache)
        else:
            if split == "valid" and config.eval.multiple_validation_sets and len(split_data.corpora) > 1:
                sets = len(split_data.corpora)
                split_data, request = replace(split_data, weights=(1.0,) * sets), request * sets
            place = (None, 0) if is_fixed else (self._saved.get(split), self._consumed.get(split, 0))
            order = Mixture(config, self._catalog, self._cache, *place)
            if split == "train" and self._phase:
                order.follow(split_data, self._phase.samples.stop, restart=self._phase.samples.start)
                request = len(self._phase.samples)
            else:
                order.follow(split_data, request)
            self.warnings += [Note(f"{split} {note.kind}", f"{split}: {note.text}") for note in order.notes]
            self.warnings += _overrun(split, split_data, request, one_pass)
        self.orders[split] = order
        self._parts.append(_describe(split, split_data, one_pass if whole_pass else request, seq_length, whole_pass))
        fim = FillInTheMiddle(config, self._tokenizer, split) if config.fim.fim_data else None
        samples = TokenFileSamples(order, seq_length, config.data.dataloader_inter_document_masking, not is_fixed, fim)
        return Stream(samples, one_pass, self._rules, config, sets)


def _overrun(split: str, split_data: SplitData, request: int, one_pass: int) -> list[Note]:
    if split_data.weights is not None or len(split_data.corpora) == 1 or request <= one_pass:
        return []
    text = f"{split} needs {request:,} samples of a blend with {one_pass:,}: it repeats, where Megatron would run out"
    return [Note("overrun", text)]


def _describe(split: str, split_data: SplitData, request: int, seq_length: int, whole_pass: bool) -> str:
    sizes = [corpus.tokens for corpus in split_data.corpora]
    shares = normalised(sizes if whole_pass else split_data.weights or sizes)
    epochs = [request * seq_length * share / size for share, size in zip(shares, sizes, strict=True)]
    names = [corpus.dataset.prefix for corpus in split_data.corpora]
    return f"{split} {sum(sizes):,} tokens, {epochs_text(names, epochs)}"


def _name(prefixes: list[str]) -> str:
    return prefixes[0].removeprefix("--") if len(prefixes) == 1 else f"{len(prefixes)} datasets"
