"""Our model as lm-eval asks for one. It encodes, truncates and stops as the harness's `hf` model does."""

import itertools
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows

from megafp8.console import warn_alone
from megafp8.errors import UserError
from megafp8.inference.generation import Prompt, Sampler
from megafp8.inference.scoring import Window
from megafp8.inference.team import Team
from megafp8.tokenizer import huggingface
from megafp8.tokenizer.tokenizers import Tokenizer

_HONOURED = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}  # Of a task's generation_kwargs.


class HarnessModel(TemplateLM):
    def __init__(self, team: Team, seed: int) -> None:
        super().__init__()
        self._team = team
        self._tokenizer = team.tokenizer
        self._seeds = itertools.count(seed)  # One for each prompt, so that its draws depend on no batch or rank.
        self._special = _special_ids(team.tokenizer)
        added = team.tokenizer.encode("")  # What the tokenizer puts around every text.
        self._leading = int(added[:1] == [team.tokenizer.bos])
        self._trailing = len(added) - self._leading

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eod

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.eod if self._tokenizer.bos is None else self._tokenizer.bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        ids = self._tokenizer.encode(string)
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._tokenizer.decode([self.prefix_token_id]))
        return ids if add_special_tokens else ids[self._leading : len(ids) - self._trailing]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **options: Any
    ) -> list[tuple[float, bool]]:
        length, windows, truncated = self._team.seq_length, [], 0
        for _, context, continuation in requests:
            if len(continuation) > length:
                raise UserError(
                    f"A task asks for the likelihood of {len(continuation):,} tokens at once, but the model sees "
                    f"{length:,}. Raise --seq-length, or leave the task out."
                )
            tokens = [*(context or [self.prefix_token_id]), *continuation]
            truncated += len(tokens) > length + 1
            windows.append(Window(np.array(tokens[-length - 1 :], np.int32), len(continuation), asks_greedy=True))
        self._note_truncated(truncated)
        return [(score.log_probability, score.greedy) for score in self._team.score(windows)]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows, counts = [], []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            pairs = list(get_rolling_token_windows(tokens, self.prefix_token_id, self._team.seq_length, context_len=1))
            windows += [Window(np.array([*read, scored[-1]], np.int32), len(scored)) for read, scored in pairs]
            counts.append(len(pairs))
        found = iter(self._team.score(windows))
        return [sum((score.log_probability for score in itertools.islice(found, count)), 0.0) for count in counts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, truncated, ignored = [], 0, set()
        for request in requests:
            tokens = self.tok_encode(request.args[0]) or [self.prefix_token_id]
            options = normalize_gen_kwargs(request.args[1])
            ignored |= options.keys() - _HONOURED
            room = self._team.seq_length - options["max_gen_toks"]
            if room <= 0:  # The answer alone may fill the context, which then slides.
                room = self._team.seq_length
            truncated += len(tokens) > room
            stops = tuple(stop for stop in options["until"] if stop)
            prompts.append(Prompt(tokens[-room:], options["max_gen_toks"], stops, _sampler(options), next(self._seeds)))
        self._note_truncated(truncated)
        if ignored:
            warn_alone(f"These generation_kwargs of a task have no effect here: {', '.join(sorted(ignored))}.")
        texts = []
        for prompt, answer in zip(prompts, self._team.answer(prompts), strict=True):
            text = self._tokenizer.decode([token for token in answer if token not in self._special])
            texts.append(postprocess_generated_text(text, list(prompt.stops), think_end_token=None))
        return texts

    def _note_truncated(self, count: int) -> None:
        if count:
            warn_alone(f"{count:,} requests lost their first tokens, to fit --seq-length {self._team.seq_length}.")


def _sampler(options: Any) -> Sampler:
    if not options["do_sample"]:
        return Sampler()
    top_k = max(0, options.get("top_k") or 0)  # Tasks that were written for vLLM say -1 for all.
    return Sampler(float(options.get("temperature", 1.0)), top_k, options.get("top_p") or 1.0)


def _special_ids(tokenizer: Tokenizer) -> set[int | None]:
    """The tokens that are left out of an answer's text."""
    special = {tokenizer.bos, tokenizer.eod, tokenizer.pad}
    if "tokenizer.json" in (files := tokenizer.files()):
        added = huggingface.load(files)[0].get_added_tokens_decoder()
        special |= {token for token, entry in added.items() if entry.special}
    return special
