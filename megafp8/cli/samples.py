"""`megafp8 samples`: print the samples that a training command line would read."""

import contextlib
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.config.flags import Parser, build, flag
from megafp8.config.idle import data_cases, idle_among, name_idle_flags
from megafp8.config.limits import MAX_SAMPLES
from megafp8.config.phases import phase_at, transitions
from megafp8.console import remark
from megafp8.data.lists import SPLITS
from megafp8.data.loader import Microbatch, Stream, build_streams
from megafp8.errors import UserError
from megafp8.sft.splits import prepare_conversations, with_chosen_template
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer
from megafp8.training.guards.skips import skipped_samples

if TYPE_CHECKING:
    from megafp8.checkpoint.interface import Checkpoint, Progress


@dataclass(frozen=True)
class Selection:
    """Samples to print."""

    which: str = flag("train", "The split to read.", choices=SPLITS)
    start: int | None = flag(None, "Position of the first sample; 0 if unset.", at_least=0)
    count: int | None = flag(None, "Samples to print; 8 if unset, or the whole batch with --iteration.", at_least=0)
    iteration: int | None = flag(None, "Start at the batch of this training step, counted from 1.", at_least=1)
    decode: bool = flag(False, "Add each sample's text.")
    data_parallel_size: int = flag(1, "Data-parallel ranks of the run; some batch sizes depend on it.", at_least=1)


def make_parser() -> Parser:
    parser = Config.parser("megafp8 samples", "Print a run's samples as JSON Lines. Give its training flags.")
    parser.add_section(Selection)
    return parser


def main(argv: Sequence[str]) -> None:
    values = make_parser().read(argv)
    selection, config = build(Selection, values), Config.from_values(values)
    needs_tokenizer = config.data.sft and not config.tokenizer.tokenizer_model
    parallel, (checkpoint, progress) = config.parallel, _history(config, needs_tokenizer)
    saved = checkpoint.extension if checkpoint and progress else None
    if saved and "dataset" in saved.doors and not config.user_code.dataset:
        raise UserError(f"This run's samples come from the extension {saved.name}. Give it with --extension.")
    config = config.replace(
        micro_batch_size=config.batch.micro_batch_size or 1,
        world_size=selection.data_parallel_size * parallel.tp * parallel.cp * parallel.pp,
        vocabulary=checkpoint.model.vocabulary if checkpoint else config.tokenizer.padded_vocab_size or 0,
    )
    tokenizer = with_chosen_template(config, _tokenizer(config, checkpoint))
    if checkpoint:  # The run would grow its vocabulary.
        rows = config.model.vocabulary, tokenizer.vocab_size, config.tokenizer.padded_vocab_size or 0
        config = config.replace(vocabulary=max(rows))
    consumed = progress.consumed if progress else {}
    state = progress.extras.get("data") if progress else None
    config, conversations = prepare_conversations(config, tokenizer, state, consumed.get("train", 0))
    streams = build_streams(config, tokenizer, state, consumed, conversations)
    name_idle_flags(dict(config.idle) | idle_among(config.given, data_cases(config)))
    remark("\n".join(streams.summary()))
    if checkpoint and progress:
        remark(f"The order is that of the run in {checkpoint.path}.")
    stream = getattr(streams, selection.which)
    if stream is None:
        raise UserError(f"This run reads no {selection.which} split. Check --split, the data paths and --eval-iters.")
    skipped = skipped_samples(config) if selection.which == "train" else []
    read = stream.sample
    if selection.which == "train" and transitions(config):
        read = _across_phases(config, tokenizer, stream, consumed.get("train", 0), has_record=state is not None)
    for position in _positions(selection, config, progress):
        sample = read(position)
        row = {
            "index": position,
            "tokens": [*sample.tokens[0].tolist(), int(sample.labels[0, -1])],
            "loss_mask": sample.loss_mask[0].astype(int).tolist(),
            "position_ids": sample.position_ids[0].tolist(),
        }
        if sample.document_starts is not None:
            row["document_starts"] = sample.document_starts[:-1].tolist()
        if any(position in span for span in skipped):
            row["skipped"] = True
        if selection.decode:
            row["text"] = tokenizer.decode(row["tokens"])
        if conversations:
            row["answers"] = _counted_texts(row["tokens"][1:], row["loss_mask"], tokenizer)
        print(json.dumps(row, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8"))


def _across_phases(
    config: Config, tokenizer: Tokenizer, stream: Stream, consumed: int, has_record: bool
) -> Callable[[int], Microbatch]:
    """`stream` knows its own phase, and the recorded ones before it. Any other is built from these flags."""
    own = phase_at(config, consumed)

    @functools.lru_cache(maxsize=1)
    def fresh(start: int) -> Stream:
        train = build_streams(config, tokenizer, None, {"train": start}).train
        assert train
        return train

    def read(position: int) -> Microbatch:
        phase = phase_at(config, position)
        assert phase
        is_known = phase == own or (has_record and position < consumed)
        return (stream if is_known else fresh(phase.samples.start)).sample(position)

    return read


def _counted_texts(labels: list[int], loss_mask: list[int], tokenizer: Tokenizer) -> list[str]:
    """The text of each stretch of tokens that takes a loss."""
    stretches = itertools.groupby(zip(labels, loss_mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in pairs]) for counts, pairs in stretches if counts]


def _history(flags: Config, needs_tokenizer: bool) -> "tuple[Checkpoint | None, Progress | None]":
    """The run's own last checkpoint or else the one it starts from, and the progress if the run goes on from that.

    A model on the Hub is fetched only if the command `needs_tokenizer`.
    """
    config = flags.checkpoint
    named = [(config.save, None, True), (config.load, config.ckpt_step, not config.finetune)]
    for name, step, resumes in [*named, (config.pretrained_checkpoint, config.ckpt_step, False)]:
        if name:
            from megafp8.formats.detect import locate, open_folder  # Only a checkpoint needs torch.

            if paths := locate(name, step, hub=needs_tokenizer and name != config.save):
                checkpoint = open_folder(paths[0], flags=flags)
                return checkpoint, checkpoint.progress if resumes else None
    if config.load and config.load != config.save and not (config.finetune or config.pretrained_checkpoint):
        remark(f"--load {config.load} holds no checkpoint, so the order is that of a new run.")
    return None, None


def _tokenizer(config: Config, checkpoint: "Checkpoint | None") -> Tokenizer:
    if checkpoint:
        from megafp8.formats.detect import chosen_tokenizer

        if chosen := chosen_tokenizer(config.tokenizer, config.given, checkpoint):
            return chosen[1]
    return build_tokenizer(config.tokenizer)


def _positions(selection: Selection, config: Config, progress: "Progress | None") -> range:
    if selection.iteration is None:
        span = range(selection.start or 0, (selection.start or 0) + 8)
    elif selection.start is not None or selection.which != "train":
        raise UserError("--iteration picks a training batch, so it goes with neither --start nor another --which.")
    else:
        span = _batch(selection.iteration, config, progress)
    if span.start > MAX_SAMPLES:
        raise UserError(f"That sample is past the limit of {MAX_SAMPLES:,}. Lower --start or --iteration.")
    return span if selection.count is None else range(span.start, span.start + selection.count)


def _batch(iteration: int, config: Config, progress: "Progress | None") -> range:
    """The flags give the batch sizes after the checkpoint. Those before it may have been others."""
    schedule = BatchSchedule.of(config)
    done, consumed = (progress.iteration, progress.consumed_samples) if progress else (0, 0)
    if iteration <= done:
        logged = _logged_samples(config.log.metrics_file, steps={iteration - 1, iteration, done})
        if logged.get(done) == consumed and {iteration - 1, iteration} <= logged.keys():
            return range(logged[iteration - 1], logged[iteration])
        if schedule.samples_after(done) != consumed:
            raise UserError(
                f"The run had other batch sizes before step {done}, so these flags cannot place step {iteration}. "
                f"Give its --metrics-file, or as --start the consumed samples that step {iteration - 1} logged."
            )
        done = consumed = 0
    return range(*(schedule.samples_after(steps - done, consumed) for steps in (iteration - 1, iteration)))


def _logged_samples(metrics_file: str | None, steps: set[int]) -> dict[int, int]:
    """The samples consumed after each of these steps, by its last row."""
    logged = {0: 0}
    if not metrics_file or not os.path.isfile(metrics_file):
        return logged
    numbers = [str(step).encode() for step in steps]  # Parsing every row of a long run would take a minute.
    try:
        with open(metrics_file, "rb") as lines:
            for line in lines:
                if any(number in line for number in numbers):
                    # Another kind of row, or a torn one.
                    with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
                        row = json.loads(line)
                        if row["iteration"] in steps:
                            logged[row["iteration"]] = int(row["consumed_samples"])
    except OSError as error:
        raise UserError(f"Cannot read --metrics-file {metrics_file}: {error.strerror}.") from None
    return logged
