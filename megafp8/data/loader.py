"""Build a run's training, validation and test streams. Every rank does so for itself, and gets the same ones."""

from dataclasses import dataclass
from typing import Any

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.data.cache import IndexCache
from megafp8.data.checks import check_size, check_tokens
from megafp8.data.indexed import IndexedDataset
from megafp8.data.mixture import Mixture, WholePass
from megafp8.data.order import pass_length
from megafp8.data.splits import Catalog, SplitData
from megafp8.data.stream import Microbatch, SampleRules, Stream
from megafp8.errors import UserError
from megafp8.tokenizer.tokenizers import Tokenizer

__all__ = ["Microbatch", "Stream", "Streams", "build_streams"]

_STATE_VERSION = 1


@dataclass(frozen=True)
class Streams:
    """A split is None if it has no data, or the run has no use for it."""

    train: Stream | None
    valid: Stream | None
    test: Stream | None
    _lines: list[str]
    _saved: dict[str, Any]

    def summary(self) -> list[str]:
        return list(self._lines)

    def state_dict(self, consumed: dict[str, int]) -> dict[str, Any]:
        """What a checkpoint keeps so that `build_streams` goes on from here, as plain JSON values."""
        state = {**self._saved, "version": _STATE_VERSION}  # A split that this run does not read keeps its place.
        for split, stream in (("train", self.train), ("valid", self.valid)):
            if stream and isinstance(stream.samples, Mixture):
                with stream.lock:
                    state[split] = stream.samples.state(consumed.get(split, 0))
        return state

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
        requests["valid"] = evaluation * (1 if settings.skip_train else evaluations)
    if evaluation:
        requests["test"] = evaluation
    return requests


def build_streams(
    config: Config, tokenizer: Tokenizer, state: dict[str, Any] | None, consumed: dict[str, int]
) -> Streams:
    """Go on after `consumed` samples of "train" and "valid": from `state` if given, else in Megatron's order."""
    if config.data.seq_length < 1:
        raise UserError("Give --seq-length.")
    if state is not None and state.get("version") != _STATE_VERSION:
        raise UserError(f"The checkpoint's data state has version {state.get('version')}. Upgrade megafp8.")
    saved, requests = state or {}, requested_samples(config)
    catalog, cache, rules = Catalog(tokenizer), IndexCache(config.data.data_cache_path), SampleRules(config, tokenizer)
    splits = {split: split_data for split, split_data in catalog.splits(config.data).items() if split in requests}
    if "train" in requests and "train" not in splits:
        raise UserError("There is no training data. Give --train-data-path or a first share in --split.")
    warnings: list[str] = []
    for dataset in catalog.datasets.values():
        if isinstance(dataset, IndexedDataset):
            warnings += check_tokens(dataset, tokenizer, rules, config.data)
    streams, parts = {}, []
    for split, split_data in splits.items():
        whole_pass = split == "valid" and config.eval.full_validation
        usable, notes = check_size(split, split_data, config.data, whole_pass)
        warnings += notes
        if not usable:
            continue
        one_pass = sum(pass_length(corpus, config.data.seq_length) for corpus in split_data.corpora)
        samples: Mixture | WholePass
        if whole_pass:
            samples = WholePass(split_data, config, cache)
        else:
            samples = Mixture(config, catalog, cache, saved.get(split), consumed.get(split, 0))
            samples.follow(split_data, requests[split])
            warnings += [f"{split}: {note}" for note in samples.notes]
            warnings += _overrun(split, split_data, requests[split], one_pass)
        streams[split] = Stream(samples, one_pass, rules, config)
        parts.append(_describe(split, split_data, one_pass if whole_pass else requests[split], config.data.seq_length))
    warnings += [f"the index cache is not in use. {cache.problem}"] if cache.problem else []
    lines = [f"{_name(list(catalog.datasets))}: {'; '.join(parts) or 'no split is read'}", *_warning_line(warnings)]
    return Streams(streams.get("train"), streams.get("valid"), streams.get("test"), lines, saved)


def _overrun(split: str, split_data: SplitData, request: int, one_pass: int) -> list[str]:
    if split_data.weights is not None or len(split_data.corpora) == 1 or request <= one_pass:
        return []
    return [f"{split} needs {request:,} samples of a blend with {one_pass:,}: it repeats, where Megatron would run out"]


def _describe(split: str, split_data: SplitData, request: int, seq_length: int) -> str:
    sizes = [corpus.tokens for corpus in split_data.corpora]
    weights = split_data.weights or sizes
    passes = max(
        request * seq_length * weight / sum(weights) / size for weight, size in zip(weights, sizes, strict=True)
    )
    uneven = "up to " * (split_data.weights is not None and len(sizes) > 1)
    return f"{split} {sum(sizes):,} tokens, {uneven}{passes:{',.0f' if passes >= 10 else '.2g'}} passes"


def _name(prefixes: list[str]) -> str:
    return prefixes[0].removeprefix("--") if len(prefixes) == 1 else f"{len(prefixes)} datasets"


def _warning_line(warnings: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(warnings))
    more = f"; and {len(distinct) - 4} more" if len(distinct) > 4 else ""
    return [f"warning: {'; '.join(distinct[:4])}{more}"] if distinct else []
