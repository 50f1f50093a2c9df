"""From the QKV projection's output to the context: QK norm, RoPE, and attention over the whole sequence."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.fp8 import Source
from megafp8.kernels.attention.definition import AttentionBackward
from megafp8.kernels.definitions.random import make_key
from megafp8.model.core import CoreBackward, Following
from megafp8.model.inputs import Inputs
from megafp8.model.norm import Norm
from megafp8.model.operands import Operand
from megafp8.model.runtime import Runtime
from megafp8.model.user.cores import UserAttention


class AttentionCore:
    """A token's row holds this rank's Q heads, then its K heads, then its V heads."""

    def __init__(
        self,
        layer: int,
        prefix: str,
        dropout_key: tuple[object, ...],
        config: Config,
        runtime: Runtime,
        rope: Callable[[int], Tensor],
        replacement: UserAttention | None = None,
    ) -> None:
        """`rope` gives the table for a stretch of this many tokens. A `replacement` attends in the backend's place."""
        model, grid = config.model, runtime.grid
        self.runtime = runtime
        self.model = model
        self.rope = rope
        self.replacement = replacement
        self.heads = model.num_attention_heads // grid.tp.size
        self.kv_heads = max(1, model.kv_heads // grid.tp.size)
        self.window = model.windows[layer]
        self.dropout = config.random.attention_dropout
        self._dropout_key = *dropout_key, grid.tp.rank, grid.cp.rank
        self._counts = [self.heads, self.kv_heads, self.kv_heads]
        self._head_size = model.head_size
        q_width, kv_width = self.heads * model.head_size, self.kv_heads * model.head_size
        self._width = q_width + 2 * kv_width
        self._turned = (slice(None), slice(0, q_width + kv_width)) if model.rotary_layers[layer] else None
        self.norms = []
        if model.qk_layernorm:
            for name, columns in (("q", slice(0, q_width)), ("k", slice(q_width, q_width + kv_width))):
                norm = Norm(f"{prefix}{name}_norm", model.head_size, model, runtime, partial=True, on_stream=False)
                self.norms.append((norm, columns))
        self.parameters = [parameter for norm, _ in self.norms for parameter in norm.parameters]
        for parameter in self.parameters:
            parameter.decays = config.optimizer.apply_wd_to_qk_layernorm
        if replacement:
            self.parameters += replacement.module.parameters

    def forward(self, x: Tensor, inputs: Inputs, recorded: bool, compress: bool) -> tuple[Source, CoreBackward]:
        """Works in place on `x`, `[tokens, (heads + 2 * kv_heads) * d]`, so that it is held only once."""
        tokens, size, batch = x.shape[0], self._head_size, inputs.batch
        originals = self._normalised_in_place(x) if self.norms else []
        table = None
        if self._turned:
            table = inputs.past.angles if inputs.past and not inputs.past.is_empty else self.rope(tokens // batch)
            self.runtime.kernels.rope(x[self._turned], table, size, self.model.rotary_interleaved)
        qkv = x.view(batch, tokens // batch, -1, size)
        if self.runtime.grid.cp.size > 1:
            by_head, attend_backward = self._attend_across_ranks(qkv, inputs, recorded)
        else:
            by_head, attend_backward = self._attend(qkv, self._counts, inputs, recorded)
        context = Source.of(by_head.view(tokens, -1))  # Attention needs it anyway, and the projection shares that.
        if recorded:
            inputs.guide.note_saved(by_head, *originals)
        return context, functools.partial(self._backward, attend_backward, by_head.shape, context, table, originals)

    def _backward(
        self,
        attend_backward: AttentionBackward,
        shape: torch.Size,
        context: Source,
        table: Tensor | None,
        originals: Sequence[Tensor],
        grad: Tensor,
        after: Following,
        amax: Tensor | None,
    ) -> tuple[Source, Operand]:
        x_grad = self._joined(attend_backward(grad.view(*shape)), (context.shape[0], self._width), table)
        if self.norms:
            x_grad = self._through_norms(x_grad.stored(), originals)
        return x_grad, after.input_again(context, amax)

    def _joined(self, gradients: Sequence[Tensor], shape: tuple[int, int], table: Tensor | None) -> Source:
        """The gradients of Q, K and V side by side, from before RoPE."""
        q, k, v = [gradient.reshape(shape[0], -1) for gradient in gradients]
        kernel, size, interleaved = self.runtime.kernels.qkv_gradient, self._head_size, self.model.rotary_interleaved
        return Source(shape, q, functools.partial(kernel, q, k, v, table, size, interleaved))

    def _normalised_in_place(self, x: Tensor) -> list[Tensor]:
        """Normalise each Q and K head. Returns what each norm was given."""
        originals = [self._heads_as_rows(x[:, columns]) for _, columns in self.norms]
        for (norm, columns), original in zip(self.norms, originals, strict=True):
            x[:, columns] = norm.forward(original).stored().view(len(x), -1)
        return originals

    def _through_norms(self, grad: Tensor, originals: Sequence[Tensor]) -> Source:
        for (norm, columns), original in zip(self.norms, originals, strict=True):
            grad[:, columns] = norm.backward(self._heads_as_rows(grad[:, columns]), original).view(len(grad), -1)
        return Source.of(grad)

    def _heads_as_rows(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format).view(-1, self._head_size)

    def _attend(
        self, qkv: Tensor, counts: list[int], inputs: Inputs, recorded: bool
    ) -> tuple[Tensor, AttentionBackward]:
        """`qkv` is `[batch, seq, heads, d]`, with these `counts` of Q, K and V heads."""
        q, k, v = qkv.split_with_sizes(counts, 2)
        if inputs.past:
            if not inputs.past.is_empty:
                return inputs.past.attend(self, q, k, v), _no_backward
            inputs.past.start(self, k, v, self.window)
        mask = inputs.mask._replace(window=self.window)
        if self.replacement:
            out, backward = self.replacement.attend(q, k, v, mask, inputs)
        else:
            dropout = self.dropout if inputs.training else 0.0
            key = make_key(*self._dropout_key, inputs.first_sample) if dropout else 0
            out, backward = self.runtime.attention(q, k, v, mask, dropout, key, recorded)
        if recorded:
            inputs.guide.note_saved(qkv, out)
        return out, backward

    def _attend_across_ranks(self, qkv: Tensor, inputs: Inputs, recorded: bool) -> tuple[Tensor, AttentionBackward]:
        """Context parallelism: trade a stretch of every head for the whole sequence of some heads, and back."""
        ranks = self.runtime.grid.cp.size
        copies = ranks // math.gcd(ranks, self.kv_heads)  # Of each K and V head, so that they divide among the ranks.
        kv_heads = self.kv_heads * copies // ranks
        counts = [self.heads // ranks, kv_heads, kv_heads]
        q, k, v = qkv.split_with_sizes(self._counts, dim=2)
        if copies > 1:
            k, v = (x.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
        by_rank = torch.cat([x.unflatten(2, (ranks, -1)) for x in (q, k, v)], dim=3)
        out, attend_backward = self._attend(self._to_sequence(by_rank), counts, inputs, recorded)

        def backward(grad: Tensor) -> Sequence[Tensor]:
            whole = self._to_sequence(grad.unflatten(2, (ranks, -1)))
            by_rank = self._to_heads(torch.cat(list(attend_backward(whole)), dim=2))
            q, k, v = (x.flatten(2, 3) for x in by_rank.split_with_sizes(counts, dim=3))
            if copies > 1:
                k, v = (x.unflatten(2, (-1, copies)).sum(dim=3) for x in (k, v))
            return q, k, v

        return self._to_heads(out).flatten(2, 3).contiguous(), backward

    def _to_sequence(self, x: Tensor) -> Tensor:
        """`[batch, stretch, ranks, heads, d]` to `[batch, ranks * stretch, heads, d]`."""
        received = self.runtime.grid.cp.all_to_all(x.movedim(2, 0).contiguous()).wait()
        return received.movedim(0, 1).flatten(1, 2).contiguous()

    def _to_heads(self, x: Tensor) -> Tensor:
        """The inverse of `_to_sequence`."""
        group = self.runtime.grid.cp
        return group.all_to_all(x.unflatten(1, (group.size, -1)).movedim(1, 0).contiguous()).wait().movedim(0, 2)


def _no_backward(grad: Tensor) -> Sequence[Tensor]:
    raise AssertionError("A pass that attends over kept keys and values has no gradient.")
