"""Hold an attention backend to the definition, at the shape and with the kind of mask that a run will give it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.kernels.attention.definition import Attention, Mask

# Relative, in the L2 norm. A fused kernel rounds weights and outputs to the input's type, and NVIDIA's containers
# turn the definition's FP32 products into TF32. A mask that is wrong by one token is off by more than 0.1.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 5e-3}
FREE_LENGTH = 200  # Checked when the caller has no one length. It fills no kernel's last tile.
LONGEST_WINDOW = 12  # In a longer one, a token too many would hide in the rounding.
LEAST_DROPOUT = 0.125  # Likewise. Every library that has dropout takes this rate.
RESULTS = ("output", "gradient of Q", "gradient of K", "gradient of V")


class Needs(NamedTuple):
    """What one rank will ask of its attention."""

    dtype: torch.dtype
    batch: int
    length: int | None  # None if it will vary, as in generation.
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    documents: bool = False
    dropout: float = 0.0
    deterministic: bool = False
    also_without_window: bool = False  # Only some layers have it.

    @classmethod
    def of(cls, config: Config, dtype: torch.dtype) -> "Needs":
        model, data, tp, cp = config.model, config.data, config.parallel.tp, config.parallel.cp
        return cls(
            dtype=dtype,
            batch=max(1, config.batch.micro_batch_size),
            length=data.seq_length or None,
            heads=model.num_attention_heads // (tp * cp),
            kv_heads=math.lcm(max(1, model.kv_heads // tp), cp) // cp,
            head_size=model.head_size,
            window=model.window,
            documents=data.masks_documents,
            dropout=config.random.attention_dropout,
            deterministic=config.compute.deterministic_mode,
            also_without_window=len(set(model.windows)) > 1,
        )


class Trial:
    """Random inputs, laid out as the model's are."""

    def __init__(self, needs: Needs, device: torch.device) -> None:
        self.needs = needs
        self.counts = [needs.heads, needs.kv_heads, needs.kv_heads]  # Of Q, K and V.
        length = needs.length or FREE_LENGTH
        generator = torch.Generator(device).manual_seed(0)

        def normal(heads: int) -> Tensor:
            shape = needs.batch, length, heads, needs.head_size
            return torch.randn(shape, generator=generator, dtype=needs.dtype, device=device)

        self.qkv, self.grad = normal(sum(self.counts)), normal(needs.heads)
        self.mask = self._mask(needs.batch)

    def run(self, attention: Attention, dropout: float = 0.0, key: int = 0) -> list[Tensor]:
        """The output, and the gradients of Q, K and V."""
        return _passes(attention, self.qkv, self.grad, self.counts, self.mask, dropout, key)

    def mismatch(self, attention: Attention, definition: Attention) -> str:
        """Empty if they agree. The definition is slow, so it takes only the last sample's last two K and V heads."""
        needs = self.needs
        groups = min(2, needs.kv_heads)
        heads = needs.heads // needs.kv_heads * groups
        counts = [heads, groups, groups]
        parts = zip(self.qkv.split(self.counts, dim=2), counts, strict=True)
        qkv = torch.cat([x[-1:, :, -count:] for x, count in parts], dim=2).float()
        grad = self.grad[-1:, :, -heads:].float()
        wanted = _passes(definition, qkv, grad, counts, self._mask(batch=1), dropout=0.0, key=0)
        found = self.run(attention)
        for name, ours, theirs in zip(RESULTS, found, wanted, strict=True):
            # V's gradient stands in for the size of one that is all zeros, as when a token sees only itself.
            size = max(float(theirs.norm()), 0.2 * float(wanted[3].norm()))
            error = float((ours[-1:, :, -theirs.shape[2] :] - theirs).norm()) / size
            if not (error < TOLERANCES[needs.dtype] and ours.isfinite().all()):
                return f"its {name} differs from the definition's by {error:.2g}"
        if needs.deterministic and not all(map(torch.equal, found, self.run(attention))):
            return "its results differ from one call to the next"
        if needs.dropout and (problem := self._dropout_mismatch(attention, found[0])):
            return problem
        if needs.also_without_window:
            unwindowed = Trial(needs._replace(window=None, also_without_window=False), self.qkv.device)
            return unwindowed.mismatch(attention, definition)
        return ""

    def _dropout_mismatch(self, attention: Attention, undropped: Tensor) -> str:
        """Every backend draws its own masks, so only their laws can be checked."""
        rate = max(self.needs.dropout, LEAST_DROPOUT)
        q, k, v = self.qkv.split(self.counts, dim=2)
        out, backward = attention(q, k, v, self.mask, rate, key=1, training=True)
        again, other = (attention(q, k, v, self.mask, rate, key, training=True)[0] for key in (1, 2))
        if not torch.equal(out, again):
            return "its dropout does not follow from the key"
        if torch.equal(out, other) and out[..., 0].numel() >= FREE_LENGTH:  # Fewer rows may agree by chance.
            return "its dropout is the same for every key"
        # The output is linear in V, so <grad, out> = <V's gradient, V> if both passes drop the same weights.
        # This gradient is all but orthogonal to the output under any other mask.
        grad = out - undropped
        gradients = backward(grad)
        gap = (grad.float() * out).sum() - (gradients[2].float() * v).sum()
        if not gap.abs() < 0.25 * grad.float().square().sum():
            return "its backward pass drops other weights than its forward pass"
        return ""

    def _mask(self, batch: int) -> Mask:
        needs, length = self.needs, self.qkv.shape[1]
        window = None if needs.window is None else min(needs.window, LONGEST_WINDOW)
        if not needs.documents:
            return Mask(window)
        cuts = sorted({0, min(1, length - 1), length // 5, length * 2 // 3})
        starts = torch.tensor([*(row * length + cut for row in range(batch) for cut in cuts), batch * length])
        return Mask(window, starts.to(self.qkv.device, torch.int32), int(starts.diff().max()))


def _passes(
    attention: Attention, qkv: Tensor, grad: Tensor, counts: list[int], mask: Mask, dropout: float, key: int
) -> list[Tensor]:
    q, k, v = qkv.split(counts, dim=2)
    out, backward = attention(q, k, v, mask, dropout, key, training=True)
    return [out, *backward(grad)]
