"""Run a user's module apart from the model, on random inputs, and see that a call leaves no trace in it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from megafp8.errors import UserError
from megafp8.model.user.blame import blamed
from megafp8.model.user.module import Call, Output, T, UserModule, all_tensors


class Trial:
    """Its weights have noise added, since a layer that starts at zero would hide everything."""

    def __init__(
        self, module: UserModule, call: Callable[..., Call], shapes: Sequence[tuple[int, ...]], split_axis: int = 0
    ) -> None:
        """`call` is given inputs of these `shapes`, or a core's share of them along `split_axis`."""
        self.module = module
        self.kind = f"the extension's {module.name.split('.', 2)[2]}"  # Without the block, so that all share one note.
        self._call = call
        self._shapes = shapes
        self._split_axis = split_axis
        self._tensors = self._noisy(seed=0)

    def inputs(self, whole: bool = False) -> list[Tensor]:
        """The same at each call."""
        device, width = self.module.runtime.device, self.module.width
        generator = torch.Generator(device).manual_seed(0)
        xs = [torch.randn(shape, generator=generator, device=device) for shape in self._shapes]
        return [self.module.placed(width.share(x, self._split_axis) if width and not whole else x) for x in xs]

    def results(self, xs: Sequence[Tensor], training: bool = True, key: int = 0, whole: bool = False) -> list[Tensor]:
        """The output, then any losses."""
        module, tensors = self.module.local, self._tensors
        if whole:
            module, tensors = self.module.whole, self._noisy(seed=0, whole=True)
        return self._results(module, tensors, xs, training, key)

    def evaluated(self, xs: Sequence[Tensor]) -> list[Tensor]:
        return self.results(xs, training=False)

    def is_random(self, training: bool) -> bool:
        xs = self.inputs()
        return not close(self.results(xs, training, key=0), self.results(xs, training, key=1))

    def require_repeatable(self) -> None:
        """A first call may fill a cache of constants. Nothing else of a call, or of its weights, may last."""
        module, xs = self.module, self.inputs()
        self._results(module.local, self._noisy(seed=1), xs)
        numbers = _plain_numbers(module.local)
        found = self.results(xs)
        for name, value in _plain_numbers(module.local).items():
            if numbers.get(name, value) != value:
                raise _keeps_state(module, f"its attribute {name}")
        count = module.width.total // module.width.parts if module.width else None
        if not close(found, self._results(module.built(module.seed, count), self._tensors, xs)):
            raise UserError(
                f"The extension's module {module.name} gives two results for one input, and the backward pass must "
                "repeat it. Let it cache nothing that depends on its input, its weights or its device, and draw "
                "random numbers only from torch's default generator."
            )

    def check_gradients(self) -> list[str]:
        """Gradients must reach the weights that stand in for its parameters, and never the parameters themselves."""
        module = self.module
        originals = {key: each for key, each in module.local.named_parameters() if each.requires_grad}
        stand_ins = {key: self._tensors[key].clone().requires_grad_() for key in originals}

        def reached(out: Output) -> Sequence[Tensor | None]:
            total = sum(each.float().sum() for each in (out.x, *out.losses.values()))
            if not (isinstance(total, Tensor) and total.requires_grad):
                return [None] * (2 * len(originals))
            return torch.autograd.grad(total, [*originals.values(), *stand_ins.values()], allow_unused=True)

        if not originals:
            return []
        with torch.enable_grad():
            gradients = self._run(module.local, self._tensors | stand_ins, self.inputs(), True, 0, reached)
        for key, gradient in zip(originals, gradients, strict=False):
            if gradient is not None:
                raise UserError(
                    f"The extension's module {module.name} uses its parameter {key} through a list, a closure or "
                    "another reference of its own, where it would never train. Reach it as an attribute in forward."
                )
        unused = [key for key, each in zip(originals, gradients[len(originals) :], strict=True) if each is None]
        return [f"warning: {self.kind} gives no gradient to {', '.join(unused)}"] if unused else []

    def _noisy(self, seed: int, whole: bool = False) -> dict[str, Tensor]:
        module, generator, tensors = self.module, torch.Generator().manual_seed(seed), {}
        for key, tensor in all_tensors(module.whole).items():
            if isinstance(tensor, nn.Parameter):
                spread = 0.5 / tensor.shape[-1] ** 0.5 if tensor.dim() > 1 else 0.1
                tensor = tensor.detach() + spread * torch.randn(tensor.shape, generator=generator, device="cpu")
            tensors[key] = module.placed(tensor if whole else module.share(key, tensor))
        return tensors

    def _results(
        self, module: nn.Module, tensors: dict[str, Tensor], xs: Sequence[Tensor], training: bool = True, key: int = 0
    ) -> list[Tensor]:
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        with torch.no_grad():
            results = self._run(module, copies, xs, training, key, lambda out: [out.x, *out.losses.values()])
        for name, tensor in tensors.items():
            if not identical(copies[name], tensor):
                kind = "parameter" if name in dict(module.named_parameters()) else "buffer"
                raise _keeps_state(self.module, f"its {kind} {name}")
        return results

    def _run(
        self,
        module: nn.Module,
        tensors: dict[str, Tensor],
        xs: Sequence[Tensor],
        training: bool,
        key: int,
        then: Callable[[Output], T],
    ) -> T:
        user, width = self.module, self.module.width
        advice = f"A core gets only this rank's {width.unit}." if width and width.parts > 1 else ""
        with blamed(user.title, user.runtime.device, trial=True, advice=advice):
            call = self._call(*(x.clone() for x in xs))
            return user.holding(module, tensors, training, key, lambda: then(user.checked_call(module, call)))


def close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """But for rounding, which another shape or order of sums may change."""
    if any(tensor.is_meta for tensor in (*found, *expected)):  # From a cache that was filled in the run on `meta`.
        return False
    precision = max(torch.finfo(tensor.dtype).eps for tensor in expected if tensor.is_floating_point())
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (tensor.float().nan_to_num(0, 0, 0) for tensor in (ours, theirs))
        if (ours - theirs).abs().max() > max(2e-4, 4 * precision) * theirs.abs().max():
            return False
    return True


def identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _plain_numbers(module: nn.Module) -> dict[str, object]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float) and value == value
    }


def _keeps_state(module: UserModule, what: str) -> UserError:
    return UserError(
        f"The extension's module {module.name} changes {what}. It runs twice for a microbatch, on some of the tokens, "
        "so it may keep no state. Only the optimizer changes its parameters."
    )
