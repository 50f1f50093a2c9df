"""A user's module on the residual stream, a token at a time or a sequence at a time."""

from functools import partial

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.errors import OwnError
from megafp8.extension.site import Make
from megafp8.fp8 import Amaxes
from megafp8.kernels.attention.definition import Mask
from megafp8.model.inputs import Inputs
from megafp8.model.layer import Residual
from megafp8.model.runtime import Gradient, Runtime, Tape
from megafp8.model.stream import StreamType
from megafp8.model.user.module import Call, UserModule, fresh
from megafp8.parallel import Grid


class TokenBranch:
    """Rows do not mix, so each rank gives the module whichever tokens it holds."""

    def __init__(self, name: str, make: Make, config: Config, runtime: Runtime) -> None:
        self._grid = runtime.grid
        self.module = UserModule(name, make, config, runtime, sharers=(self._grid.cp, self._grid.sp))

    def call(self, x: Tensor) -> Call:
        return Call([x], {}, tuple(x.shape), may_add_losses=True)

    def forward(self, x: Tensor, inputs: Inputs, replay: bool) -> Tensor:
        out = self.module.forward(self.call(x), inputs)
        if not replay:
            _add_to_totals(out.losses, inputs, self._grid)
        return fresh(out.x, x.dtype)

    def backward(self, x: Tensor, grad: Tensor, inputs: Inputs) -> Tensor:
        loss_weights = _own_mask(inputs, self._grid) * inputs.loss_weight
        _, (x_grad,) = self.module.backward(self.call(x), inputs, grad, loss_weights)
        return fresh(x_grad, x.dtype)


class SequenceBranch:
    """Every rank gathers the whole sequences, runs the module on them, and keeps its own rows of the result.

    The backward pass gathers again, and gives a gradient only to those rows. So each rank finds a share of every
    gradient, and the shares are summed: the input's here, and the parameters' with all the others.
    """

    def __init__(self, name: str, make: Make, config: Config, runtime: Runtime) -> None:
        self._grid = runtime.grid
        self.module = UserModule(name, make, config, runtime, sharers=())
        self.takes_documents = self.module.takes("documents")

    def call(self, x: Tensor, mask: Mask) -> Call:
        """`x` is `[batch, seq, hidden]`."""
        keywords = {"documents": documents(mask, len(x), x.shape[1], x.device)} if self.takes_documents else {}
        return Call([x], keywords, tuple(x.shape), may_add_losses=True)

    def forward(self, x: Tensor, inputs: Inputs, replay: bool) -> Tensor:
        out = self.module.forward(self.call(self._gathered(x, inputs.batch), inputs.mask), inputs)
        if not replay:
            _add_to_totals({name: self._own_rows(loss) for name, loss in out.losses.items()}, inputs, self._grid)
        return fresh(self._own_rows(out.x), x.dtype)

    def backward(self, x: Tensor, grad: Tensor, inputs: Inputs) -> Tensor:
        cp, sp, batch = self._grid.cp, self._grid.sp, inputs.batch
        call = self.call(self._gathered(x, batch), inputs.mask)
        loss_weights = self._among_zeros(_own_mask(inputs, self._grid) * inputs.loss_weight, batch)
        _, (whole,) = self.module.backward(call, inputs, self._among_zeros(grad, batch), loss_weights)
        by_stretch = fresh(whole.unflatten(1, (cp.size, -1)).transpose(0, 1), x.dtype).view(-1, x.shape[1])
        return sp.reduce_scatter(cp.reduce_scatter(by_stretch).wait()).wait()

    def _gathered(self, x: Tensor, batch: int) -> Tensor:
        """From this rank's `[own, hidden]` to `[batch, seq, hidden]`."""
        cp, sp = self._grid.cp, self._grid.sp
        return self._by_sample(cp.all_gather(sp.all_gather(x).wait()).wait(), batch)

    def _among_zeros(self, own: Tensor, batch: int) -> Tensor:
        """As `_gathered`, if every other rank held zeros."""
        cp, sp = self._grid.cp, self._grid.sp
        if cp.size * sp.size == 1:
            return self._by_sample(own, batch)
        by_rank = own.new_zeros(cp.size, sp.size, *own.shape)
        by_rank[cp.rank, sp.rank] = own
        return self._by_sample(by_rank.flatten(0, 2), batch)

    def _by_sample(self, rows: Tensor, batch: int) -> Tensor:
        """`rows` has one context-parallel rank's stretch of every sample, then the next rank's."""
        return rows.unflatten(0, (self._grid.cp.size, batch, -1)).transpose(0, 1).flatten(1, 2)

    def _own_rows(self, whole: Tensor) -> Tensor:
        stretch = whole[:, self._grid.cp.share(whole.shape[1])].flatten(0, 1)
        return stretch[self._grid.sp.share(len(stretch))]


class UserLayer:
    """`x + module(x)`. It saves only `x`. The module computes in the model's type, whatever the stream's."""

    def __init__(self, branch: TokenBranch | SequenceBranch, stream_type: StreamType) -> None:
        self._branch = branch
        self._type = stream_type
        self.parameters = branch.module.parameters

    def forward(self, stream: Residual, inputs: Inputs, amaxes: Amaxes, tape: Tape | None, replay: bool) -> Residual:
        x = stream.summed()
        if tape is not None:
            tape.append(partial(self._backward, x, inputs))
            inputs.guide.note_saved(x)
        return Residual(x, self._type.widened(self._branch.forward(self._type.narrowed(x), inputs, replay)))

    def _backward(self, x: Tensor, inputs: Inputs, gradient: Gradient) -> Gradient:
        assert gradient.postponed is None
        x_grad = self._branch.backward(self._type.narrowed(x), self._type.narrowed(gradient.x), inputs)
        return Gradient(self._type.widened(x_grad).add_(gradient.x))


def documents(mask: Mask, batch: int, length: int, device: torch.device) -> Tensor:
    """Int64 `[batch, seq]`: the number of each token's document within its sample."""
    if mask.starts is None:
        return torch.zeros(batch, length, dtype=torch.int64, device=device)
    tokens = torch.arange(batch * length, dtype=mask.starts.dtype, device=device)
    numbers = torch.searchsorted(mask.starts, tokens, right=True).view(batch, length)
    return numbers - numbers[:, :1]


def _own_mask(inputs: Inputs, grid: Grid) -> Tensor:
    return inputs.loss_mask[grid.sp.share(len(inputs.loss_mask))]


def _add_to_totals(losses: dict[str, Tensor], inputs: Inputs, grid: Grid) -> None:
    """Without sequence parallelism the tensor-parallel ranks all hold the same tokens, so one speaks for them."""
    if inputs.totals is None:
        return
    for name, loss in losses.items():
        if name not in inputs.totals:
            raise OwnError(f"A module returned the loss {name}, which it did not return at start-up. Always return it.")
        if grid.sp.size > 1 or grid.tp.rank == 0:
            inputs.totals[name].add_((loss * _own_mask(inputs, grid)).sum(dtype=torch.float64))
