"""One audit from start to end: join the ranks, read the input, load the weights, run the trials, and advise."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megafp8.checkpoint.interface import Checkpoint
from megafp8.config import Config, PrecisionConfig, TokenizerConfig
from megafp8.config.flags import build
from megafp8.console import remark
from megafp8.engine.runtime import make_runtime
from megafp8.errors import UserError
from megafp8.extension.definition import NO_EXTENSION, Extension
from megafp8.formats.detect import no_tokenizer
from megafp8.formats.megatron.export_flags import recorded_flags
from megafp8.fp8.state import fp8_layers
from megafp8.inference.audit.advice import Adviser
from megafp8.inference.audit.samples import microbatches
from megafp8.inference.audit.trials import Trial, Trials
from megafp8.inference.corpus import Cutter, require_files
from megafp8.inference.flags import DEFAULT_SEQ_LENGTH, RECIPES, AuditConfig, Casting
from megafp8.inference.model import LanguageModel
from megafp8.inference.opening import Opened, checked_length, opened, usual_length
from megafp8.model.outline import bf16_linears, linear_layers
from megafp8.parallel.control import Control
from megafp8.parallel.launch import pick_device
from megafp8.preprocess.documents import DocumentReader, InputConfig


@dataclass(frozen=True)
class Audit:
    source: str
    options: AuditConfig
    text: InputConfig
    tokenizer: TokenizerConfig
    given: Mapping[str, Any]  # The flags that were given, by field.
    extension: Extension

    def run(self) -> dict[str, Any] | None:
        """What `--json` prints, on rank 0, and None elsewhere."""
        device = pick_device(self.options.device)
        with opened(self.source, self.options.ckpt_step, device, self.tokenizer, self.given) as found:
            checkpoint, control = found.checkpoint, found.control
            start = build(Casting, _as_trained(checkpoint) | dict(self.given))
            with control.agreed():
                batches = self._microbatches(found)
                trials = self._trials(checkpoint, start, batches, device, control)
            results = _results(trials, start)
        if control.rank:
            return None
        _, batch, length = batches[0].shape
        sizes = dict(microbatches=len(batches), micro_batch_size=batch, seq_length=length)
        return {"checkpoint": str(checkpoint.path), **sizes, **results}

    def _microbatches(self, found: Opened) -> list[np.ndarray]:
        """Every rank has them all. Only as much of the input is read as they take."""
        options, (checkpoint, tokenizer, control) = self.options, found
        usual = min(usual_length(checkpoint), DEFAULT_SEQ_LENGTH)
        length = checked_length(options.seq_length or usual, checkpoint, control)
        tokens = options.microbatches * options.micro_batch_size * length
        # No document is empty of tokens, so as many documents are enough.
        cutter = Cutter(length, checkpoint.model.vocabulary, tokens + 1, Control(), enough=tokens)
        if control.size > 1 and not options.data_path:
            require_files(DocumentReader(self.text))
        if options.data_path:
            corpus = cutter.token_file(options.data_path, tokenizer=None)
        elif tokenizer:
            corpus = cutter.text(self.text, tokenizer)
        else:
            raise no_tokenizer(checkpoint)
        if corpus.tokens < tokens:
            corpus.notes.append(f"The input has only {corpus.tokens:,} of the {tokens:,} tokens that were asked for.")
        for note in corpus.notes if control.rank == 0 else ():
            remark(note)
        return microbatches(corpus.windows, length, options.micro_batch_size, options.microbatches)

    def _trials(
        self, checkpoint: Checkpoint, start: Casting, batches: list[np.ndarray], device: torch.device, control: Control
    ) -> Trials:
        _, batch, length = batches[0].shape
        config = Config.of_model(checkpoint.model, self.extension).replace(
            bf16=True,
            device=device.type,
            micro_batch_size=batch,
            seq_length=length,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            make_vocab_size_divisible_by=1,
        )
        if len(bf16_linears(config.replace(bf16_layers=start.bf16_layers))) == len(linear_layers(config)):
            raise UserError(
                "None of the model's linear layers would be in FP8. Give a narrower --bf16-layers, or none."
            )
        runtime = make_runtime(config, device, Control())
        if not runtime.kernels.has_fp8_gemm:
            raise UserError("This GPU has no FP8 GEMMs to audit. Give --device cpu, which emulates them.")
        model = LanguageModel(checkpoint, torch.bfloat16, self.extension).to(device)
        return Trials(config, runtime, [each.data for each in model.network().parameters], batches, control)


def _as_trained(checkpoint: Checkpoint) -> dict[str, Any]:
    """The fields of `Casting` that its run had, if that was in FP8."""
    precision = build(PrecisionConfig, recorded_flags(checkpoint))
    if not precision.fp8_format:
        return {}
    layers = tuple(precision.bf16_layers)
    in_fp8 = fp8_layers(Config.of_model(checkpoint.model, NO_EXTENSION).replace(precision=precision))
    if outer := [str(block) for block in range(checkpoint.model.num_layers) if block not in in_fp8]:
        layers += (rf"^layers\.({'|'.join(outer)})\.",)
    recipe = precision.recipe if precision.recipe in RECIPES else "tensorwise"
    return dict(
        fp8_format=precision.fp8_format,
        fp8_recipe=recipe,
        bf16_layers=layers,
        fp8_activations=precision.fp8_activations,
        fp8_wgrad=not precision.no_fp8_wgrad,
        fp8_margin=precision.fp8_margin,
    )


def _results(trials: Trials, start: Casting) -> dict[str, Any]:
    if not math.isfinite(bf16_loss := trials.take_in_bf16()):
        raise UserError("The loss is not finite even in BF16, so the weights have diverged. Audit an earlier step.")
    by_recipe = {recipe: trials.of(dataclasses.replace(start, fp8_recipe=recipe)) for recipe in RECIPES}
    adviser = Adviser(trials, start)
    best = adviser.best()
    return {
        "bf16_loss": bf16_loss,
        **_fields(trials.of(start)),
        "recipes": {recipe: _fields(trial) for recipe, trial in by_recipe.items()},
        "layers": {name: blame._asdict() for name, blame in adviser.blames(start).items()},
        "blamed": adviser.blamed(start),
        "advised": None if best.casting == start else _fields(best),
        "advice": [] if best.casting == start else best.casting.words(),
    }


def _fields(trial: Trial) -> dict[str, Any]:
    return dict(flags=trial.casting.words(), loss_gap=trial.loss_gap, error=trial.error, errors=trial.errors)
