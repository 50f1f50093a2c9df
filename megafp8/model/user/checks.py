"""Try each of a user's modules on random values, for the mistakes that would give wrong numbers and no error.

A layout gives a module some of the tokens, samples or channels, so its results must not depend on which others are
there. And the backward pass runs it a second time, so it must repeat itself and keep no state.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.extension.definition import TokenLogits
from megafp8.kernels.attention.definition import Mask
from megafp8.model.block import Adapter
from megafp8.model.gpt import GPT
from megafp8.model.user.branches import SequenceBranch, TokenBranch
from megafp8.model.user.cores import UserActivation
from megafp8.model.user.losses import LogitLosses
from megafp8.model.user.module import UserModule, all_tensors
from megafp8.model.user.trial import Trial, close, identical

ROWS = 8  # Few, so that a mean over them depends strongly on each.
LONGEST_ATTENTION = 256  # All of the model's heads take part, and a core may form every score.
KEPT_VALUES = 4096  # Of each result, while the other modules are tried.
Function = Callable[[Sequence[Tensor]], list[Tensor]]  # From inputs to results: the output, then any losses.


def check_user_code(model: GPT, config: Config) -> list[str]:
    """Raises for a mistake. Returns notes on what may be one, for the start-up summary."""
    trials, notes = [], []
    for adapter in model.adapters:
        _check_building(adapter.module)
        trial = _trial_of(adapter, config)
        trial.require_repeatable()
        notes += trial.check_gradients()
        if isinstance(adapter, TokenBranch):
            notes += _check_rows(trial, advice="Use site.per_sequence for that.")
        elif isinstance(adapter, UserActivation):
            notes += _check_activation(trial, adapter)
        elif isinstance(adapter, SequenceBranch):
            notes += _check_sequence_branch(trial, adapter, config)
        else:
            notes += _check_attention(trial, config)
        trials.append(trial)
    _require_no_shared_state(trials)
    for stage in model.stages:
        if stage.head and stage.head.users_losses:
            _check_losses(stage.head.users_losses, stage.head.weight.data.device)
    return notes


def _trial_of(adapter: Adapter, config: Config) -> Trial:
    model, module, length = config.model, adapter.module, config.data.seq_length
    if isinstance(adapter, TokenBranch):
        return Trial(module, adapter.call, [(ROWS, model.hidden_size)])
    if isinstance(adapter, SequenceBranch):
        return Trial(module, functools.partial(adapter.call, mask=Mask()), [(2, length, model.hidden_size)])
    if isinstance(adapter, UserActivation):
        shape = ROWS, adapter.halves, model.ffn_size
        return Trial(module, lambda x: adapter.call(x.flatten(1)), [shape], split_axis=2)
    heads = 2, model.num_attention_heads, min(length, LONGEST_ATTENTION), model.head_size
    return Trial(module, functools.partial(adapter.call, mask=Mask()), [heads] * 3, split_axis=1)


def _check_building(module: UserModule) -> None:
    first, second = all_tensors(module.whole), all_tensors(module.built(module.seed))
    for key, tensor in first.items():
        if isinstance(tensor, torch.nn.Parameter) and second.get(key) is tensor:
            raise UserError(
                f"The function that builds {module.name} returns the same {key} each time. Weights cannot be shared "
                "between layers, so build a new module in each call."
            )
        if key not in second or not identical(second[key], tensor):
            raise UserError(
                f"{module.name}.{key} starts at other values each time that it is built, so the ranks would differ. "
                "Draw them from torch's default generator, which follows --seed."
            )
    if buffers := dict(module.whole.named_buffers()):
        for key, tensor in module.built(module.seed + 1).named_buffers():
            if not identical(tensor, buffers[key]):
                raise UserError(
                    f"The buffer {module.name}.{key} is random, and checkpoints hold no buffers. "
                    "Make it an nn.Parameter with requires_grad=False."
                )


def _check_activation(trial: Trial, adapter: UserActivation) -> list[str]:
    notes = _check_rows(trial, advice="An MLP's core may not.")
    _require_share_of_whole(
        trial, " A tensor for both halves needs the shape [2, width]." if adapter.halves > 1 else ""
    )
    return notes


def _check_sequence_branch(trial: Trial, adapter: SequenceBranch, config: Config) -> list[str]:
    notes = _check_sequences(trial, axis=1)
    if config.data.masks_documents and not adapter.takes_documents:
        notes.append(f"warning: {trial.kind} takes no `documents`, so it looks across their borders")
    return notes


def _check_attention(trial: Trial, config: Config) -> list[str]:
    notes = _check_sequences(trial, axis=2)
    _require_share_of_whole(trial)
    if config.random.attention_dropout:
        notes.append(f"--attention-dropout has no effect in {trial.kind}")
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


def _check_rows(trial: Trial, advice: str) -> list[str]:
    xs = trial.inputs()
    apart = not _mixes(trial.evaluated, xs)
    if apart and not trial.is_random(training=False):
        apart = _same_on_some_rows(trial.evaluated, xs)
    mixes_in_training = _mixes(trial.results, xs)
    if not apart or (mixes_in_training and not trial.is_random(training=True)):
        raise UserError(
            f"The extension's module {trial.module.name} mixes rows: a token's result depends on the other tokens or "
            f"on its place among them, and each rank has only some. {advice}"
        )
    # The other rows may only have shifted its random numbers.
    return [f"warning: {trial.kind} may mix rows in training"] if mixes_in_training else []


def _check_sequences(trial: Trial, axis: int) -> list[str]:
    """The samples are along axis 0, and their tokens along `axis`."""
    xs = trial.inputs()
    if _mixes(trial.evaluated if trial.is_random(training=True) else trial.results, xs):
        raise UserError(
            f"The extension's module {trial.module.name} mixes the samples of a microbatch, so its results would "
            "depend on the layout. Let each sample's result depend on that sample alone."
        )
    length = xs[0].shape[axis]
    for cut in {length // 2, length // 2 + 1, length - 1} - {0, length}:  # No blocks of tokens end at all of these.
        if _leaks(lambda xs: trial.evaluated(xs)[:1], xs, axis, altered=slice(cut, None), watched=slice(cut)):
            return [f"warning: {trial.kind} sees later tokens, so the model can read what it is to predict"]
    return []


def _require_share_of_whole(trial: Trial, advice: str = "") -> None:
    """On its share of the inputs, a core must give its share of what the undivided core gives."""
    width = trial.module.width
    if width is None or width.parts == 1 or trial.is_random(training=False):
        return
    (expected,) = trial.results(trial.inputs(whole=True), training=False, whole=True)
    if not close(trial.evaluated(trial.inputs()), [width.share(expected, axis=1)]):
        raise UserError(
            f"The extension's core {trial.module.name} mixes {width.unit}, or depends on their number, and this layout "
            f"splits them over {width.parts} ranks. Keep them apart, or run without tensor and context parallelism."
            f"{advice}"
        )


def _require_no_shared_state(trials: Sequence[Trial]) -> None:
    """Take the modules in order twice. The second time, each one's predecessors have last seen other inputs."""
    first = [_some_values(trial.results(trial.inputs())) for trial in trials]
    for trial, expected in zip(trials, first, strict=True):
        if not close(_some_values(trial.results(trial.inputs())), expected):
            raise UserError(
                f"The extension's module {trial.module.name} depends on what another module was given. No gradient "
                "flows that way, and layers may be on different ranks. Pass values only along the residual stream."
            )
        trial.results([_altered(x) for x in trial.inputs()])


def _some_values(results: Sequence[Tensor]) -> list[Tensor]:
    return [result.flatten()[-KEPT_VALUES:].clone() for result in results]


def _mixes(function: Function, xs: Sequence[Tensor]) -> bool:
    """Whether either half of the inputs, along the first axis, moves the other half of the results."""
    first, second = slice(len(xs[0]) // 2), slice(len(xs[0]) // 2, None)
    return _leaks(function, xs, 0, altered=first, watched=second) or _leaks(function, xs, 0, second, first)


def _leaks(function: Function, xs: Sequence[Tensor], axis: int, altered: slice, watched: slice) -> bool:
    others = [x.clone() for x in xs]
    for x in others:
        x.movedim(axis, 0)[altered] = _altered(x.movedim(axis, 0)[altered])
    before, after = ([result.movedim(axis, 0)[watched] for result in function(each)] for each in (xs, others))
    return not close(after, before)


def _altered(x: Tensor) -> Tensor:
    return 1 - 3 * x


def _same_on_some_rows(function: Function, xs: Sequence[Tensor]) -> bool:
    rows = slice(ROWS // 2 - 1, None)
    return close(function([x[rows] for x in xs]), [result[rows] for result in function(xs)])
