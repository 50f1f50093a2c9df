"""The audit's microbatches: the start of the input, packed into samples as in training."""

import numpy as np
import torch

from megafp8.inference.scoring import Window
from megafp8.kernels.attention.definition import Mask
from megafp8.model import Inputs


def microbatches(windows: list[Window], length: int, batch: int, count: int) -> list[np.ndarray]:
    """Up to `count`, each `[2, batch, length]`: the tokens, and their labels. A short input gives a smaller one."""
    wanted = count * batch * length
    pairs, found = [], 0
    for window in windows:
        pairs.append(np.stack([window.tokens[:-1], window.tokens[1:]]).astype(np.int64))
        if (found := found + window.scored) >= wanted:
            break
    stream = np.concatenate(pairs, axis=1)[:, :wanted]
    length = min(length, found)
    batch = min(batch, found // length)
    whole = stream.shape[1] // (batch * length)
    return list(stream[:, : whole * batch * length].reshape(2, whole, batch, length).swapaxes(0, 1))


def as_inputs(microbatch: np.ndarray, device: torch.device) -> Inputs:
    _, batch, length = microbatch.shape
    tokens, labels = torch.from_numpy(microbatch.reshape(2, -1).copy()).to(device).unbind()
    positions = torch.arange(length, device=device).repeat(batch)
    counted = torch.ones(batch * length, dtype=torch.float32, device=device)
    return Inputs(batch, tokens, positions, positions, Mask(), labels, counted, 1 / len(tokens), training=True)
