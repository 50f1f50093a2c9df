"""A user's `nn.Module`, run on the model's own weight buffers.

The model has a tape and no autograd. So the module runs without a graph in the forward pass, which keeps only its
input. The backward pass runs it again under autograd, adds its parameters' gradients to their buffers, and returns the
input's. Both runs draw the same random numbers.

The module that the user's function builds stays on the CPU with its initial weights. At each call they are swapped for
views of the current ones.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.extension.definition import check_loss_name
from megafp8.extension.site import Make
from megafp8.kernels.definitions.random import make_key
from megafp8.model.inputs import Inputs
from megafp8.model.parameter import Init, Parameter, replicated, split
from megafp8.model.runtime import Runtime
from megafp8.model.user.blame import blamed
from megafp8.model.user.surroundings import surroundings
from megafp8.parallel import SOLO, Group

CPU = torch.device("cpu")
T = TypeVar("T")


class Width(NamedTuple):
    """The channels or heads that a core works on. TP divides them, and CP may divide each rank's again."""

    total: int  # In the whole model.
    unit: str
    tp: Group
    cp: Group = SOLO

    @property
    def parts(self) -> int:
        return self.tp.size * self.cp.size

    def share(self, whole: Tensor, axis: int) -> Tensor:
        return whole.chunk(self.parts, axis)[self.tp.rank * self.cp.size + self.cp.rank]


class Call(NamedTuple):
    """What a module is given, and what it must give back."""

    tensors: Sequence[Tensor]  # They get gradients.
    keywords: dict[str, Tensor]
    shape: tuple[int, ...]  # Of the result.
    may_add_losses: bool = False  # Each would have the result's shape without its last axis.


class Output(NamedTuple):
    x: Tensor  # It may be a view of anything, even of the input.
    losses: dict[str, Tensor]


class UserModule:
    """Every tensor-parallel rank holds its parameters whole, but for a core's that have an entry for each channel."""

    def __init__(
        self,
        name: str,
        make: Make,
        config: Config,
        runtime: Runtime,
        sharers: Sequence[Group],
        width: Width | None = None,
    ) -> None:
        """The ranks of each group in `sharers` give the module different inputs, and so draw different numbers."""
        self.name = name
        self.title = f"the extension's module {name}"
        self.width = width
        self.runtime = runtime
        self._make = make
        self._draws = config.random.seed, name, *(group.rank for group in sharers)
        self.seed = config.random.seed
        self._deterministic = config.compute.deterministic_mode
        # Without sequence parallelism, the tensor-parallel ranks all find a module's whole gradient. But on a GPU their
        # roundings may differ, and their weights would drift apart. So there too they sum shares of it.
        self._gradient_share = 1.0 if width or runtime.grid.sp.size > 1 else 1 / runtime.grid.tp.size
        self.whole = self.local = self.built(self.seed)
        if width and width.parts > 1 and _takes_width(make):
            self.local = self.built(self.seed, width.total // width.parts)
        self._axes = self._split_axes()
        self._shapes = {key: tensor.shape for key, tensor in self.whole.named_parameters()}
        self._parameters = {key: self._described(key, tensor) for key, tensor in self.whole.named_parameters()}
        self.parameters = list(self._parameters.values())
        self._buffers = {key: self.placed(self.share(key, tensor)) for key, tensor in self.whole.named_buffers()}

    def built(self, seed: int, count: int | None = None) -> nn.Module:
        """A new instance, with initial weights that follow from the seed and the name."""
        arguments = [count or self.width.total] if self.width and _takes_width(self._make) else []
        with blamed(f"building {self.title}", CPU, trial=True), surroundings(make_key(seed, self.name), CPU):
            module = self._make(*arguments)
        if not isinstance(module, nn.Module):
            raise UserError(f"The function that builds {self.name} returned a {type(module).__name__}, not a module.")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise UserError(f"The extension's module {self.name} is lazy. Give its layers their sizes.")
        return module

    def takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.local.forward).parameters

    def share(self, key: str, whole: Tensor) -> Tensor:
        """What this rank's module takes of one of the whole module's tensors."""
        return self.width.share(whole, self._axes[key]) if self.width and key in self._axes else whole

    def placed(self, tensor: Tensor) -> Tensor:
        """A copy on the device and in the model's type, as `module.to` would make it."""
        dtype = self.runtime.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(self.runtime.device, dtype, copy=True)

    def forward(self, call: Call, inputs: Inputs) -> Output:
        weights = {key: parameter.read() for key, parameter in self._parameters.items()}
        with torch.no_grad(), self._running():
            return self._in_step(weights, inputs, lambda: self.checked_call(self.local, call))

    def backward(
        self, call: Call, inputs: Inputs, grad: Tensor, loss_weights: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the output again, and the gradients of the call's tensors. Those too may be views of anything."""
        weights = {key: each.read().detach().requires_grad_(each.trains) for key, each in self._parameters.items()}
        trained = {each: weights[key] for key, each in self._parameters.items() if each.trains}
        tensors = [tensor.detach().requires_grad_() for tensor in call.tensors]

        def both_ways() -> tuple[Tensor, list[Tensor]]:
            out = self.checked_call(self.local, call._replace(tensors=tensors))
            ends = [(out.x, grad)]
            if loss_weights is not None:
                ends += [(loss, loss_weights) for loss in out.losses.values()]
            return out.x.detach(), gradients_of(ends, [*tensors, *trained.values()])

        with torch.enable_grad(), self._running():
            out, gradients = self._in_step(weights, inputs, both_ways)
            for parameter, gradient in zip(trained, gradients[len(tensors) :], strict=True):
                parameter.grad_total().add_(gradient, alpha=self._gradient_share)
        for parameter in trained:
            parameter.grad_ready()
        return out, gradients[: len(tensors)]

    def holding(
        self, module: nn.Module, tensors: dict[str, Tensor], training: bool, key: int, work: Callable[[], T]
    ) -> T:
        """Do some work while `module` holds these parameters and buffers. One that it reassigns changes in `tensors`.

        The work includes autograd's part, where a custom function or a checkpointed call may read the weights again.
        """
        module.train(training)
        held = {f"module.{name}": tensor for name, tensor in tensors.items()}
        with surroundings(key, self.runtime.device, self._deterministic):
            result = torch.func.functional_call(_Holder(module), held, (work,))
        tensors.update({name: held[f"module.{name}"] for name in tensors})
        return result

    def checked_call(self, module: nn.Module, call: Call) -> Output:
        """Call the module, and hold what it returns to the call's shapes."""
        result = module(*call.tensors, **call.keywords)
        x, losses = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (isinstance(x, Tensor) and isinstance(losses, dict)):
            wanted = "a tensor, or a tensor and a dictionary of losses" if call.may_add_losses else "one tensor"
            raise UserError(f"The extension's module {self.name} returned a {type(result).__name__}. Return {wanted}.")
        if x.shape != call.shape or not x.is_floating_point():
            given = " and ".join(dict.fromkeys(str(list(tensor.shape)) for tensor in call.tensors))
            raise UserError(
                f"The extension's module {self.name} returned {x.dtype} {list(x.shape)} for an input of {given}. "
                f"It must return floats of shape {list(call.shape)}."
            )
        if losses and not call.may_add_losses:
            raise UserError(f"The extension's core {self.name} returned losses. Only a module on the stream may.")
        for name, loss in losses.items():
            check_loss_name(name)
            require_one_for_each_token(loss, call.shape[:-1], f"The loss {name} of {self.name}")
        return Output(x, losses)

    def _in_step(self, weights: dict[str, Tensor], inputs: Inputs, work: Callable[[], T]) -> T:
        tensors = dict(self._buffers)
        for key, weight in weights.items():
            if self.width and key in self._axes:  # The buffer holds the tensor-parallel rank's share.
                tensors[key] = weight.chunk(self.width.cp.size, self._axes[key])[self.width.cp.rank]
            else:
                tensors[key] = weight.view(self._shapes[key])
        return self.holding(self.local, tensors, inputs.training, make_key(*self._draws, inputs.first_sample), work)

    def _running(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(blamed(self.title, self.runtime.device))
        stack.enter_context(self.runtime.around_user_code())
        return stack

    def _split_axes(self) -> dict[str, int]:
        """A tensor has an entry for each channel if it shrinks along one axis when the module is built for fewer."""
        whole, local = (all_tensors(module) for module in (self.whole, self.local))
        axes = {}
        for key, tensor in whole.items():
            if self.width is None or (key in local and local[key].shape == tensor.shape):
                continue
            for axis in range(tensor.dim() if key in local else 0):
                if (
                    tensor.shape[axis] % self.width.parts == 0
                    and self.width.share(tensor, axis).shape == local[key].shape
                ):
                    axes[key] = axis
            if key not in axes:
                raise UserError(
                    f"The extension's core {self.name} cannot be split over {self.width.parts} ranks: built for fewer "
                    f"{self.width.unit}, its {key} of shape {list(tensor.shape)} does not shrink along just one axis. "
                    "Give it tensors of that kind, or run without tensor and context parallelism."
                )
        return axes

    def _described(self, key: str, tensor: nn.Parameter) -> Parameter:
        grid, name = self.runtime.grid, f"{self.name}.{key}"
        if not (tensor.is_floating_point() and tensor.numel()):
            raise UserError(f"The parameter {name} is {tensor.dtype} {list(tensor.shape)}. It must hold some floats.")
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise UserError(
                f"The parameter {name} has a hook, which would never run. Use an autograd.Function instead."
            )
        values = torch.atleast_1d(tensor.detach().float())
        if key in self._axes:
            piece = split(name, tuple(values.shape), self._axes[key], grid.tp)
        else:
            piece = replicated(name, tuple(values.shape), grid.tp, partial=True)
        parameter = Parameter(name, [piece], "extension", Init(given=values), grid.data, trains=tensor.requires_grad)
        parameter.decays = tensor.dim() > 1
        return parameter


class _Holder(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def all_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def gradients_of(ends: Sequence[tuple[Tensor, Tensor]], leaves: Sequence[Tensor]) -> list[Tensor]:
    """`ends` pairs each result with its gradient. A leaf that no result depends on gets zeros."""
    ends = [(result, grad.to(result.dtype)) for result, grad in ends if result.requires_grad]
    if not ends:
        return [torch.zeros_like(leaf) for leaf in leaves]
    results, grads = zip(*ends, strict=True)
    return list(torch.autograd.grad(results, leaves, grads, materialize_grads=True))


def fresh(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy. Our kernels overwrite their inputs, so they get nothing that a user's code may still hold."""
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def require_one_for_each_token(loss: Any, shape: Sequence[int], what: str) -> None:
    if not isinstance(loss, Tensor) or loss.shape != tuple(shape):
        found = f"has the shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
        raise UserError(
            f"{what} {found}. It must be a tensor of shape {list(shape)}, with a value for each token. "
            "Leave the mean over the tokens to megafp8, which knows their mask and their number."
        )


def _takes_width(make: Make) -> bool:
    parameters = inspect.signature(make).parameters.values()
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return any(each.kind in positional and each.default is each.empty for each in parameters)
