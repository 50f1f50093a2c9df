"""Continue prompts, a token at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megafp8.inference.cache import KvCache
from megafp8.inference.network import Network, padded
from megafp8.tokenizer.tokenizers import Tokenizer

# Not cuDNN, which makes a new plan for each length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0  # 0 for all.
    top_p: float = 1.0

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        """From one sample's logits. The draw is made on the host, so a seed means the same on any device."""
        if not self.temperature:
            return int(logits.argmax())
        best, candidates = logits.float().cpu().topk(min(self.top_k or len(logits), len(logits)))
        weights = ((best - best[0]) / self.temperature).softmax(dim=0)
        if self.top_p < 1:
            weights[1:] *= weights.cumsum(dim=0)[:-1] < self.top_p
        return int(candidates[torch.multinomial(weights, 1, generator=generator)])


class Decoder:
    """A batch of growing samples, each of which sees its last `context` tokens. Call `logits` and `append` in turns.

    Once a sample is longer than that, its first token changes at every step, and every kept key with it. From then on
    each step is a whole pass.
    """

    def __init__(self, network: Network, prompts: Sequence[Sequence[int]], context: int) -> None:
        self._network = network
        self._samples = [list(prompt) for prompt in prompts]
        self._context = context
        self._cache: KvCache | None = None

    def logits(self) -> Tensor:
        """`[samples, vocabulary]`, for each one's next token."""
        network, samples = self._network, self._samples
        fits = max(map(len, samples)) <= self._context
        if self._cache and fits:
            positions = self._cache.place([len(sample) - 1 for sample in samples])
            with sdpa_kernel(_BACKENDS):
                states = network.states(torch.tensor([sample[-1:] for sample in samples]), self._cache, positions)
            return network.logits(states)
        contexts = [sample[-self._context :] for sample in samples]
        self._cache = None
        if fits and network.can_cache:
            self._cache = KvCache(network.architecture, network.device, list(map(len, contexts)))
        tokens = padded(contexts)
        last = [row * tokens.shape[1] + len(context) - 1 for row, context in enumerate(contexts)]
        return network.logits(network.states(tokens, self._cache)[last])

    def append(self, tokens: Sequence[int]) -> None:
        for sample, token in zip(self._samples, tokens, strict=True):
            sample.append(token)

    def keep(self, rows: list[int]) -> None:
        """Go on with these samples alone."""
        self._samples = [self._samples[row] for row in rows]
        if self._cache:
            self._cache.keep(rows)


class Prompt(NamedTuple):
    tokens: list[int]
    max_new_tokens: int
    stops: tuple[str, ...] = ()  # Texts that end the answer, as the end of a document does.
    sampler: Sampler = Sampler()
    seed: int = 0


def answers(
    network: Network,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    context: int,
    batch_size: int,
    advance: Callable[[int], None],
) -> list[list[int]]:
    """Each prompt's new tokens, with those that stopped it. `advance` is told how many prompts were finished."""
    found: list[list[int]] = [[] for _ in prompts]
    order = [number for number, prompt in enumerate(prompts) if prompt.max_new_tokens > 0]
    order.sort(key=lambda number: -len(prompts[number].tokens))
    ended = functools.partial(_ended, tokenizer=tokenizer, stop_ids=tokenizer.stop_ids)
    for start in range(0, len(order), batch_size):
        running = order[start : start + batch_size]
        decoder = Decoder(network, [prompts[number].tokens for number in running], context)
        generators = {number: torch.Generator().manual_seed(prompts[number].seed) for number in running}
        while running:
            logits = decoder.logits()[:, : tokenizer.vocab_size].cpu()  # The one read of the device in a step.
            for number, row in zip(running, logits, strict=True):
                found[number].append(prompts[number].sampler.choose(row, generators[number]))
            decoder.append([found[number][-1] for number in running])
            rows = [row for row, number in enumerate(running) if not ended(prompts[number], found[number])]
            advance(len(running) - len(rows))
            if 0 < len(rows) < len(running):
                decoder.keep(rows)
            running = [running[row] for row in rows]
    return found


def _ended(prompt: Prompt, answer: list[int], tokenizer: Tokenizer, stop_ids: frozenset[int]) -> bool:
    if len(answer) >= prompt.max_new_tokens or answer[-1] in stop_ids:
        return True
    text = tokenizer.decode(answer)
    return any(stop in text for stop in prompt.stops)
