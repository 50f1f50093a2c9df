"""Turn the flags of a fine-tuning run into its template, each split's samples, and its length."""

import datetime
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from megafp8.config import Config
from megafp8.config.batches import BatchSchedule
from megafp8.config.limits import MAX_SAMPLES
from megafp8.config.sft_checks import sft_problems
from megafp8.data.loader import Prepared, requested_samples
from megafp8.data.notes import Note, epochs_text
from megafp8.data.splits import Portion, portions
from megafp8.errors import UserError
from megafp8.sft.encode import Options
from megafp8.sft.samples import ConversationSamples, Share
from megafp8.sft.store import Store, stored
from megafp8.tokenizer.chat import ChatTemplate
from megafp8.tokenizer.tokenizers import Tokenizer

_DATE = "template_date"  # In the data's state. Another date would give other tokens, and so another packing.


def with_chosen_template(config: Config, tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with the flags' template and its stops in its files, so that checkpoints and exports keep them."""
    if not config.data.sft:
        return tokenizer
    template = ChatTemplate.of(tokenizer, config.sft.template)
    return template.tokenizer.stopping_at(template.stop_ids)


def prepare_conversations(
    config: Config, tokenizer: Tokenizer, state: Mapping[str, Any] | None = None, consumed: int = 0
) -> tuple[Config, Prepared | None]:
    """With --sft: `config` with the length that --train-epochs comes to, and the samples for `build_streams`.

    A resumed run has its data's `state`, and `consumed` training samples, perhaps in batches of another size.
    """
    if not config.data.sft:
        return config, None
    if problem := next(sft_problems(config), None):
        raise UserError(problem)
    if config.data.seq_length < 1:
        raise UserError("Give --seq-length.")
    # Samples differ in how many of their tokens count. A mean by microbatch would depend on the packing and the layout.
    config = config.replace(calculate_per_token_loss=True)
    day = datetime.date.fromisoformat(state[_DATE]) if state and _DATE in state else datetime.date.today()
    template = ChatTemplate.of(tokenizer, day=day)
    reader = _SplitReader(config, template)
    wanted, given = requested_samples(config), portions(config.data)
    samples = {split: each for split in wanted if split in given and (each := reader.samples(split, given[split]))}
    if config.sft.train_epochs is not None and "train" in wanted:
        if "train" not in samples or config.user_code.dataset:
            raise UserError(
                "--train-epochs counts passes over the training conversations that the data flags name. "
                "Name some, or give --train-iters for an extension's dataset."
            )
        epochs = Fraction(str(config.sft.train_epochs))  # As it was typed. In floats, 1.1 times 50 is above 55.
        config = _with_length(config, math.ceil(epochs * samples["train"].length), consumed)
    sets = len(samples["valid"].shares) if config.eval.multiple_validation_sets and "valid" in samples else 1
    requests, lines = requested_samples(config), []
    for split, each in samples.items():
        is_whole = split == "valid" and config.eval.full_validation
        request = each.length if is_whole else requests[split] * (sets if split == "valid" else 1)
        lines.append(_describe(split, each, request, config.data.seq_length))
    if unread := [split for split in given if split not in wanted]:
        lines.append(f"{' and '.join(unread)} not read")
    return config, Prepared(samples, lines, reader.warnings, sets, {_DATE: day.isoformat()} if template.day else {})


def _with_length(config: Config, samples: int, consumed: int) -> Config:
    """The last batch is filled from the next epoch, so that no conversation goes unseen."""
    if samples > MAX_SAMPLES:
        raise UserError(f"--train-epochs comes to over the limit of {MAX_SAMPLES:,} samples. Shorten the run.")
    batches = BatchSchedule.of(config.replace(train_samples=samples))
    steps = batches.steps_within(max(samples - consumed, 0), consumed)
    if batches.samples_after(steps, consumed) < samples:
        steps += 1
    return config.replace(train_samples=batches.samples_after(steps, consumed))


class _SplitReader:
    """Tokenizes each data path once, however many splits use it, and gathers the warnings."""

    def __init__(self, config: Config, template: ChatTemplate) -> None:
        self._config = config
        self._template = template
        self._stores: dict[str, Store] = {}
        self.warnings: list[Note] = []
        named = config.sft.sft_tokenizer_prompt_format
        if named is None and config.tokenizer.tokenizer_type == "SFTTokenizer":
            named = "nemotron-h-aligned"  # Megatron's default.
        if named not in (None, "default") and not config.sft.template:
            self.warnings.append(Note("format", f"the tokenizer's own chat template stands in for {named}"))

    def samples(self, split: str, portion: Portion) -> ConversationSamples | None:
        """None for an empty split that no flag asked for."""
        config, shares, weights = self._config, [], []
        for each in portion.listed:
            if each.weight == 0:
                self.warnings.append(Note("weight 0", f"{each.prefix} has the weight 0 and is not read"))
                continue
            share = Share(each.prefix, self._store(each.prefix), portion.low, portion.high, config)
            self._note_lengths(split, share)
            if share.conversations:
                shares.append(share)
                weights.append(each.weight or 0.0)
            else:
                self._note_empty(split, share, is_whole=(portion.low, portion.high) == (0, 1))
        is_weighted = all(weights) and not (split == "valid" and config.eval.full_validation)
        if split == "valid" and config.eval.multiple_validation_sets and not config.eval.full_validation:
            is_weighted, weights = True, [1.0] * len(shares)
        return ConversationSamples(shares, weights if is_weighted else None, config) if shares else None

    def _store(self, word: str) -> Store:
        if word in self._stores:
            return self._stores[word]
        config = self._config
        options = Options(config.sft.sft_skip_bad_lines, config.tokenizer.tokenizer_type == "SFTTokenizer")
        store = self._stores[word] = stored(word, self._template, options, config.data.data_cache_path)
        bad, unanswered, decomposed = store.tally.bad, store.tally.unanswered, store.tally.decomposed
        notes = [Note("files", note) for note in store.notes]
        if bad.count:
            notes.append(Note("bad", f"skipped {bad.count:,} bad conversations, first {bad.first}"))
        if unanswered.count:
            text = f"dropped {unanswered.count:,} conversations without an answer, first {unanswered.first}"
            notes.append(Note("unanswered", text))
        if decomposed.count:
            text = f"{decomposed.count:,} conversations are not in Unicode's NFC, and may get other ids than typed text"
            notes.append(Note("decomposed", f"{text}, first {decomposed.first}"))
        if (incomplete := store.tally.incomplete).count:
            text = (
                f"in {incomplete.count:,} conversations the chat template leaves out tools, reasoning or another part "
                f"of an answer, or leaves <think> open, first {incomplete.first}; see megafp8 samples --decode"
            )
            notes.append(Note("incomplete", text))
        if not len(store.entries):
            raise UserError(" ".join([f"{word} holds no conversation with an answer.", *(each.text for each in notes)]))
        self.warnings += notes
        return store

    def _note_lengths(self, split: str, share: Share) -> None:
        if share.cut or share.dropped:
            text = (
                f"{share.name}, {split}: {share.cut:,} conversations are cut at --seq-length "
                f"{self._config.data.seq_length}, and {share.dropped:,} dropped since no answer starts within it"
            )
            self.warnings.append(Note("long", text))

    def _note_empty(self, split: str, share: Share, is_whole: bool) -> None:
        data = self._config.data
        if share.dropped:
            fact = f"no answer in the {split} split of {share.name} starts within --seq-length {data.seq_length}"
            fix = "Raise it"
        else:
            fact = f"the {split} split of {share.name} has no conversation"
            fix = "Change --split; a share of 0 leaves a split out"
        if split == "train" or is_whole or data.split is not None:
            raise UserError(f"{fact[0].upper()}{fact[1:]}. {fix}.")
        self.warnings.append(Note(f"no {split}", f"{fact}, so it is left out"))


def _describe(split: str, samples: ConversationSamples, request: int, seq_length: int) -> str:
    names = [share.name for share in samples.shares]
    name = names[0] if len(names) == 1 else f"{len(names):,} datasets"
    conversations = sum(share.conversations for share in samples.shares)
    tokens = sum(share.tokens for share in samples.shares)
    fill = tokens / (samples.length * (seq_length + 1))
    return (
        f"{name}: {split} {conversations:,} conversations, {tokens:,} tokens in {samples.length:,} samples, "
        f"{fill:.1%} full, {epochs_text(names, samples.epochs(request))}"
    )
