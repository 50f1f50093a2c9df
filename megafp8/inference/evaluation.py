"""One evaluation from start to end: join the ranks, read the input, load the model, and score it."""

import importlib.util
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from megafp8.checkpoint.interface import Checkpoint
from megafp8.config import TokenizerConfig
from megafp8.console import remark
from megafp8.errors import UserError, needs_extra
from megafp8.extension.definition import Extension
from megafp8.formats.detect import no_tokenizer
from megafp8.inference.corpus import Cutter, measure
from megafp8.inference.flags import LoadingConfig, ScoringConfig, TaskConfig
from megafp8.inference.model import LanguageModel
from megafp8.inference.network import Network
from megafp8.inference.opening import checked_length, opened, usual_length
from megafp8.inference.team import Team
from megafp8.model.runtime import DTYPES
from megafp8.parallel.control import Control
from megafp8.parallel.launch import pick_device
from megafp8.preprocess.documents import InputConfig
from megafp8.tokenizer.tokenizers import Tokenizer


@dataclass(frozen=True)
class Evaluation:
    source: str
    loading: LoadingConfig
    scoring: ScoringConfig
    text: InputConfig
    tasks: TaskConfig
    tokenizer: TokenizerConfig
    given: Collection[str]  # The fields whose flags were given.
    extension: Extension

    def run(self) -> dict[str, Any] | None:
        """The results on rank 0, and None elsewhere."""
        if self.tasks.tasks and not importlib.util.find_spec("lm_eval"):
            raise UserError(needs_extra("--tasks", "lm-eval", "eval"))
        device = pick_device(self.loading.device)
        with opened(self.source, self.loading.ckpt_step, device, self.tokenizer, self.given) as found:
            checkpoint, tokenizer, control = found
            seq_length = self._seq_length(checkpoint, control)
            if self.tasks.tasks:
                results = self._on_tasks(checkpoint, tokenizer, seq_length, control)
            else:
                results = self._loss(checkpoint, tokenizer, seq_length, control)
        if control.rank:
            return None
        return {**results, "seq_length": seq_length, "checkpoint": str(checkpoint.path)}

    def _loss(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, seq_length: int, control: Control
    ) -> dict[str, Any]:
        cutter = Cutter(seq_length, checkpoint.model.vocabulary, self.scoring.limit, control)
        if self.scoring.data_path:
            corpus = cutter.token_file(self.scoring.data_path, tokenizer)
        elif tokenizer:
            corpus = cutter.text(self.text, tokenizer)
        else:
            raise no_tokenizer(checkpoint)
        if control.rank == 0:
            for note in corpus.notes:
                remark(note)
        return measure(self._network(checkpoint), corpus, self.scoring.batch_size, control)

    def _on_tasks(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, seq_length: int, control: Control
    ) -> dict[str, Any]:
        if not tokenizer:
            raise no_tokenizer(checkpoint)
        with control.agreed():
            if control.rank == 0:
                from megafp8.inference.tasks import Tasks

                tasks = Tasks(self.tasks)
        team = Team(self._network(checkpoint), tokenizer, seq_length, self.scoring.batch_size, control)
        if control.rank:
            team.serve()
            return {}
        results = tasks.run(team, self.scoring.limit, with_samples=self.tasks.log_samples)
        team.dismiss()
        return results

    def _network(self, checkpoint: Checkpoint) -> Network:
        device = pick_device(self.loading.device)
        dtype = DTYPES[self.loading.dtype_on(device.type)]
        return LanguageModel(checkpoint, dtype, self.extension).to(device).network()

    def _seq_length(self, checkpoint: Checkpoint, control: Control) -> int:
        if self.scoring.seq_length:
            return checked_length(self.scoring.seq_length, checkpoint, control)
        return checkpoint.model.max_position_embeddings if self.tasks.tasks else usual_length(checkpoint)
