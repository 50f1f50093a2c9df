"""Initial weights as a function of (seed, name, position), so that every layout starts from the same model."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div
from megafp8.config import Config
from megafp8.kernels.definitions.random import make_key
from megafp8.model.parameter import BoxReader, Init, Parameter
from megafp8.parallel import Box

# Each tile of a matrix has its own seed, so a rank draws little more than it keeps. In a larger one, CUDA's numbers
# would depend on the card's count of multiprocessors.
TILE = (128, 512)


def initial_weights(parameters: Sequence[Parameter], seed: int, device: torch.device) -> BoxReader:
    described = {piece.name: (piece.shape, p.init) for p in parameters for piece in p.pieces}

    def read(name: str, box: Box) -> Tensor:
        shape, init = described[name]
        if init.given is not None:
            return init.given[box.slices()]
        if init.kind == "constant":
            return torch.full(box.size, init.value, device=device)
        if len(shape) == 1:
            return drawn(name, init, (1, *shape), Box((0, *box.start), (1, *box.size)))[0]
        return drawn(name, init, shape, box)

    def drawn(name: str, init: Init, shape: tuple[int, ...], box: Box) -> Tensor:
        out, key, generator = torch.empty(box.size, device=device), make_key(seed, name), torch.Generator(device)
        spans = [
            range(low // step, ceil_div(high, step)) for low, high, step in zip(box.start, box.stop, TILE, strict=True)
        ]
        for row, column in itertools.product(*spans):
            tile = Box((row * TILE[0], column * TILE[1]), TILE).overlap(Box.whole(shape))
            part = tile and tile.overlap(box)
            assert tile and part
            generator.manual_seed(key + row * ceil_div(shape[1], TILE[1]) + column)
            values = torch.empty(tile.size, device=device)
            if init.kind == "normal":
                values.normal_(0, init.value, generator=generator)
            else:
                values.uniform_(-init.value * 3**0.5, init.value * 3**0.5, generator=generator)
            out[part.slices(box)] = values[part.slices(tile)]
        return out

    return read


def matrix_init(config: Config, rows: int, columns: int, branches: int) -> Init:
    """Matrices that write to the residual stream are scaled down by the root of the number of such branches."""
    if config.random.init_method_xavier_uniform:
        return Init((2 / (rows + columns)) ** 0.5, "uniform")
    return Init(config.random.init_method_std / branches**0.5, "normal")
