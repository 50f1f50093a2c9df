"""One extension that goes through every door of the model, and the same model as equations."""

import torch
import torch.nn.functional as F
from torch import nn

import megafp8
from tests.reference import Variant, attention

FLAG = "--extension tests.extension.zoo:EVERYTHING"
RANDOM = "--extension tests.extension.zoo:WITH_DROPOUT"


class Gate(nn.Module):
    """With a loss, and with a parameter that does not train."""

    def __init__(self, hidden, dropout=0.0):
        super().__init__()
        self.down, self.up, self.dropout = nn.Linear(hidden, 8), nn.Linear(8, hidden), nn.Dropout(dropout)
        self.fixed = nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x):
        z = self.down(x)
        return self.up(self.dropout(z.tanh() * self.fixed)), {"gate_loss": 0.1 * z.square().mean(-1)}


class Convolution(nn.Module):
    """Causal, within documents, and with a weight of three axes."""

    def __init__(self, hidden):
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(3, 2, hidden))

    def forward(self, x, documents):
        out = 0
        for lag, (scale, shift) in enumerate(self.weight):
            same = F.pad(documents, (lag, -lag), value=-1) == documents
            out = out + same.unsqueeze(2) * (F.pad(x, (0, 0, lag, -lag)) * scale + shift).tanh()
        return out, {"conv_loss": 0.1 * out.square().mean(-1)}


class Channels(nn.Module):
    """A parameter and a buffer with an entry for each channel, and one parameter for all."""

    def __init__(self, width, gated):
        super().__init__()
        self.slopes, self.gain = nn.Parameter(torch.randn(2, width)), nn.Parameter(torch.ones(()))
        self.register_buffer("offsets", torch.linspace(-1, 1, width))
        self.gated = gated

    def forward(self, x):
        gate, up = x.chunk(2, dim=-1) if self.gated else (x, 1)
        return self.gain * torch.sin(gate * self.slopes[0] + self.slopes[1] + self.offsets) * up


class Heads(nn.Module):
    """ALiBi's slopes as a buffer, and a learned scale for each head."""

    def __init__(self, heads):
        super().__init__()
        self.scales = nn.Parameter(1 + 0.3 * torch.randn(heads, 1, 1))
        self.register_buffer("slopes", 2 ** -torch.arange(1.0, heads + 1).view(-1, 1, 1))

    def forward(self, q, k, v, mask):
        steps = torch.arange(q.shape[2])
        bias = (self.slopes * (steps - steps[:, None])).masked_fill(~mask, -torch.inf)
        return self.scales * F.scaled_dot_product_attention(q, k, v, bias)


def block(site, dropout=0.0):
    def channels(width):
        return nn.Sequential(Channels(width, site.gated), nn.Dropout(dropout))

    return [
        site.attention(core=Heads, after=lambda: nn.RMSNorm(site.hidden_size, eps=0.1)),
        site.per_token("gate", lambda: Gate(site.hidden_size, dropout)),
        *([site.per_sequence("conv", lambda: Convolution(site.hidden_size))] if site.layer % 2 else []),
        site.mlp(core=channels),
    ]


LOSSES = {
    "z_loss": lambda t: 0.01 * t.logsumexp.square(),
    "focal": lambda t: -(t.target - t.logsumexp).exp() * t.target,
}
EVERYTHING = megafp8.Extension(block=block, losses=LOSSES)
WITH_DROPOUT = megafp8.Extension(
    block=lambda site: block(site, 0.3),
    losses=LOSSES,
    optimizer=lambda p: megafp8.Rule(torch.optim.RMSprop, momentum=0.5) if p.kind in ("extension", "words") else None,
)


class Equations(Variant):
    def attend(self, weights, at, q, k, v, window, document_starts):
        length, heads = q.shape[1:3]
        distance = torch.arange(length)[:, None] - torch.arange(length)
        bias = torch.stack([-distance.double() / 2 ** (head + 1) for head in range(heads)])
        return attention(q, k, v, window, document_starts, bias) * weights[at + "attention_core.scales"][:, 0]

    def activate(self, weights, at, standard, gate, up=1):
        slope, shift = weights[at + "mlp_core.0.slopes"]
        offsets = torch.linspace(-1, 1, len(slope), dtype=torch.float64)
        return weights[at + "mlp_core.0.gain"] * (gate * slope + shift + offsets).sin() * up

    def after(self, weights, name, branch):
        if "attention" not in name:
            return branch
        return branch / (branch.square().mean(-1, keepdim=True) + 0.1).sqrt() * weights[name + ".weight"]

    def between(self, weights, at, x, microbatch, losses):
        z = x @ weights[at + "gate.down.weight"].T + weights[at + "gate.down.bias"]
        losses["gate_loss"] += 0.1 * z.square().mean(-1)
        x = (
            x
            + (z.tanh() * weights[at + "gate.fixed"]) @ weights[at + "gate.up.weight"].T
            + weights[at + "gate.up.bias"]
        )
        if (taps := weights.get(at + "conv.weight")) is None:
            return x
        batch, length, hidden = x.shape
        starts = range(0, batch * length, length) if microbatch.document_starts is None else microbatch.document_starts
        flat, rows = x.flatten(0, 1), []
        for token in range(batch * length):
            lags = range(min(3, token - max(start for start in starts if start <= token) + 1))
            rows.append(sum((flat[token - lag] * taps[lag, 0] + taps[lag, 1]).tanh() for lag in lags))
        out = torch.stack(rows).view(batch, length, hidden)
        losses["conv_loss"] += 0.1 * out.square().mean(-1)
        return x + out

    def on_logits(self, logits, labels, losses):
        losses["z_loss"] = 0.01 * logits.logsumexp(-1).square()
        losses["focal"] = -(logits.softmax(-1) * logits).gather(2, labels.unsqueeze(2)).squeeze(2)
