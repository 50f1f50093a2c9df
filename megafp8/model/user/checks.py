"""Try each of a user's modules on random values, for the mistakes that would give wrong numbers and no error.

A layout gives a module some of the tokens, samples or channels, so its results must not depend on which others are
there. And the backward pass runs it a second time, so it must repeat itself and keep no state. The trials add noise to
the weights, since a layer that starts at zero would hide everything.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.extension.definition import TokenLogits
from megafp8.kernels.attention.definition import Mask
from megafp8.model.gpt import GPT
from megafp8.model.user.blame import blamed
from megafp8.model.user.branches import SequenceBranch, TokenBranch
from megafp8.model.user.cores import UserActivation, UserAttention
from megafp8.model.user.losses import LogitLosses
from megafp8.model.user.module import Call, UserModule, all_tensors

ROWS = 8  # Few, so that a mean over them depends strongly on each.
LONGEST_ATTENTION = 256  # All of the model's heads take part, and a core may form every score.
Function = Callable[[Sequence[Tensor]], list[Tensor]]  # From inputs to results: the output, then any losses.


def check_user_code(model: GPT, config: Config) -> list[str]:
    """Raises for a mistake. Returns notes on what may be one, for the start-up summary."""
    notes: list[str] = []
    with torch.no_grad():
        for adapter in model.adapters:
            _check_building(adapter.module)
            if isinstance(adapter, TokenBranch):
                _check_token_branch(adapter, config)
            elif isinstance(adapter, SequenceBranch):
                notes += _check_sequence_branch(adapter, config)
            elif isinstance(adapter, UserActivation):
                _check_activation(adapter)
            else:
                notes += _check_attention(adapter, config)
        for stage in model.stages:
            if stage.head and stage.head.added:
                _check_losses(stage.head.added, stage.head.weight.data.device)
    return notes


class _Trial:
    """A module with noisy weights. `call` turns inputs into what the module is given."""

    def __init__(self, module: UserModule, call: Callable[..., Call]) -> None:
        self.module = module
        self._call = call
        self._generator = torch.Generator().manual_seed(0)
        self._whole = dict(module.whole.named_buffers())
        for key, weight in module.whole.named_parameters():
            spread = 0.5 / weight.shape[-1] ** 0.5 if weight.dim() > 1 else 0.1
            self._whole[key] = weight + spread * torch.randn(weight.shape, generator=self._generator, device="cpu")
        self._local = {key: module.placed(module.share(key, tensor)) for key, tensor in self._whole.items()}

    def random(self, *shape: int) -> Tensor:
        return self.module.placed(torch.randn(shape, generator=self._generator, device="cpu"))

    def results(self, xs: Sequence[Tensor], training: bool = True, key: int = 0, whole: bool = False) -> list[Tensor]:
        module = self.module
        tensors = {key: module.placed(tensor) for key, tensor in self._whole.items()} if whole else dict(self._local)
        before = {name: tensors[name].clone() for name, _ in module.whole.named_buffers()}
        advice = f"A core gets only this rank's {module.width.unit}." if module.width and module.width.parts > 1 else ""
        with blamed(module.title, module.runtime.device, trial=True, advice=advice):
            call = self._call(*(x.clone() for x in xs))
            out = module.call(module.whole if whole else module.local, tensors, call, training, key)
        for name, values in before.items():
            if not _identical(tensors[name], values):
                raise UserError(
                    f"The extension's module {module.name} changes its buffer {name}. It runs twice for a microbatch, "
                    "on some of the tokens, and checkpoints hold no buffers. So it may keep no state but parameters."
                )
        return [out.x, *out.losses.values()]

    def evaluated(self, xs: Sequence[Tensor], whole: bool = False) -> list[Tensor]:
        return self.results(xs, training=False, whole=whole)

    def is_random_in_evaluation(self, xs: Sequence[Tensor]) -> bool:
        return not _close(self.evaluated(xs), self.results(xs, training=False, key=1))

    def require_repeatable(self, xs: Sequence[Tensor]) -> None:
        if not _close(self.results(xs), self.results(xs)):
            raise UserError(
                f"The extension's module {self.module.name} gives two results for one input, and the backward pass "
                "must repeat it. Let it keep no state, and draw random numbers only from torch's default generator."
            )


def _check_building(module: UserModule) -> None:
    first, second = all_tensors(module.whole), all_tensors(module.built(module.seed))
    for key, tensor in first.items():
        if isinstance(tensor, torch.nn.Parameter) and second.get(key) is tensor:
            raise UserError(
                f"The function that builds {module.name} returns the same {key} each time. Weights cannot be shared "
                "between layers, so build a new module in each call."
            )
        if key not in second or not _identical(second[key], tensor):
            raise UserError(
                f"{module.name}.{key} starts at other values each time that it is built, so the ranks would differ. "
                "Draw them from torch's default generator, which follows --seed."
            )
    if buffers := dict(module.whole.named_buffers()):
        for key, tensor in module.built(module.seed + 1).named_buffers():
            if not _identical(tensor, buffers[key]):
                raise UserError(
                    f"The buffer {module.name}.{key} is random, and checkpoints hold no buffers. "
                    "Make it an nn.Parameter with requires_grad=False."
                )


def _check_token_branch(adapter: TokenBranch, config: Config) -> None:
    trial = _Trial(adapter.module, adapter.call)
    _require_rows_apart(trial, [trial.random(ROWS, config.model.hidden_size)], "Use site.per_sequence for that.")


def _check_activation(adapter: UserActivation) -> None:
    trial, width = _Trial(adapter.module, adapter.call), adapter.module.width
    assert width
    whole = trial.random(ROWS, adapter.halves, width.total)
    own = width.share(whole, axis=2).flatten(1)
    _require_rows_apart(trial, [own], "An MLP's core may not.")
    _require_share_of_whole(trial, [own], [whole.flatten(1)])


def _check_sequence_branch(adapter: SequenceBranch, config: Config) -> list[str]:
    trial = _Trial(adapter.module, functools.partial(adapter.call, mask=Mask()))
    notes = _check_sequences(trial, [trial.random(2, config.data.seq_length, config.model.hidden_size)], axis=1)
    if config.data.masks_documents and not adapter.takes_documents:
        notes.append(f"warning: {_kind(adapter.module)} takes no `documents`, so it looks across their borders")
    return notes


def _check_attention(adapter: UserAttention, config: Config) -> list[str]:
    trial, width = _Trial(adapter.module, functools.partial(adapter.call, mask=Mask())), adapter.module.width
    assert width
    length = min(config.data.seq_length, LONGEST_ATTENTION)
    whole = [trial.random(2, width.total, length, config.model.head_size) for _ in "qkv"]
    own = [width.share(x, axis=1) for x in whole]
    notes = _check_sequences(trial, own, axis=2)
    _require_share_of_whole(trial, own, whole)
    if config.random.attention_dropout:
        notes.append(f"--attention-dropout has no effect in {_kind(adapter.module)}")
    return notes


def _check_losses(losses: LogitLosses, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    target, gap = torch.randn(2, ROWS, generator=generator, device="cpu").to(device)
    xs = [target + gap.exp(), target]
    for name in losses.functions:

        def loss(xs: Sequence[Tensor], name: str = name) -> list[Tensor]:
            return [losses.values(TokenLogits(*xs), trial=True)[name]]

        if not _same_on_some_rows(loss, xs):
            raise UserError(
                f"The extension's loss {name} mixes tokens, and it is given only some at a time. "
                "Make each token's value depend on that token alone; megafp8 takes the mean."
            )


def _require_rows_apart(trial: _Trial, xs: Sequence[Tensor], advice: str) -> None:
    apart = not any(_leaks(trial.results, xs, 0, changed) for changed in (0, 1))
    trial.require_repeatable(xs)
    if apart and (trial.is_random_in_evaluation(xs) or _same_on_some_rows(trial.evaluated, xs)):
        return
    raise UserError(
        f"The extension's module {trial.module.name} mixes rows: a token's result depends on the other tokens or on "
        f"its place among them, and each rank has only some. {advice}"
    )


def _check_sequences(trial: _Trial, xs: Sequence[Tensor], axis: int) -> list[str]:
    """The samples are along axis 0, and their tokens along `axis`."""
    trial.require_repeatable(xs)
    if any(_leaks(trial.results, xs, 0, changed) for changed in (0, 1)):
        raise UserError(
            f"The extension's module {trial.module.name} mixes the samples of a microbatch, so its results would "
            "depend on the layout. Let each sample's result depend on that sample alone."
        )
    if xs[0].shape[axis] > 1 and _leaks(lambda xs: trial.results(xs)[:1], xs, axis, changed=1):
        return [f"warning: {_kind(trial.module)} sees later tokens, so the model can read what it is to predict"]
    return []


def _require_share_of_whole(trial: _Trial, own: Sequence[Tensor], whole: Sequence[Tensor]) -> None:
    """On its share of the inputs, a core must give its share of what the undivided core gives."""
    width = trial.module.width
    if width is None or width.parts == 1 or trial.is_random_in_evaluation(own):
        return
    (expected,) = trial.evaluated(whole, whole=True)
    if not _close(trial.evaluated(own), [width.share(expected, axis=1)]):
        raise UserError(
            f"The extension's core {trial.module.name} mixes {width.unit}, or depends on their number, and this layout "
            f"splits them over {width.parts} ranks. Keep them apart, or run without tensor and context parallelism."
        )


def _leaks(function: Function, xs: Sequence[Tensor], axis: int, changed: int) -> bool:
    """Whether altering half number `changed` of the inputs, along `axis`, moves the other half of the results."""
    altered = [x.clone() for x in xs]
    for x in altered:
        x.chunk(2, axis)[changed].mul_(-3).add_(1)
    before, after = ([result.chunk(2, axis)[1 - changed] for result in function(each)] for each in (xs, altered))
    return not _close(after, before)


def _same_on_some_rows(function: Function, xs: Sequence[Tensor]) -> bool:
    rows = slice(ROWS // 2 - 1, None)
    return _close(function([x[rows] for x in xs]), [result[rows] for result in function(xs)])


def _close(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """But for rounding, which another shape or order of sums may change."""
    precision = max(torch.finfo(tensor.dtype).eps for tensor in expected if tensor.is_floating_point())
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (tensor.float().nan_to_num(0, 0, 0) for tensor in (ours, theirs))
        if (ours - theirs).abs().max() > max(2e-4, 4 * precision) * theirs.abs().max():
            return False
    return True


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _kind(module: UserModule) -> str:
    """Its name without the block's number, so that all blocks share one note."""
    return f"the extension's {module.name.split('.', 2)[2]}"
