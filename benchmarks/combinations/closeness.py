"""Hold a run at some layout to one process: its gradients, tensor by tensor, and its updates.

The first moments after one step are that step's gradients, scaled. Adam and Muon would hide a wrong scale from the loss
and from the weights, and clipping hides it from the moments, so the gradient norms are compared too.

Two roundings of a gradient differ about as much as each does from the exact one. So a run in narrow types is held to
one process in FP32, and may be `FACTOR` times as far from that as one process in the same types is. A gradient that is
doubled or halved is off by 1 or by 0.5.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.combinations.runs import FIRST, LeftOut, Run, Runs

FP32_LIMIT = 2e-5  # For the order of sums.
DRIFT = 50  # That is multiplied by this after more steps, and in an update, which is a small difference of two weights.
FACTOR = 2  # A layout rounds each sum over ranks once more, and the error of a small tensor scatters.
SMALL = 256  # In narrow types, the error of fewer values scatters more than that. The run in FP32 has each on its own.
# In narrow types a token whose best experts are nearly level may go to another one, which takes its whole gradient
# along. The smallest step has 64 tokens, and two such move a layer's gradient by the root of 2 * 2 / 64.
TIPPED_TOKENS = 0.25
# In FP32 that happens in one run of a hundred. Under a capacity the token also takes another's place, and frees one.
ONE_TIE = 3


def differences(runs: Runs, ours: Run, step: int) -> Iterator[str]:
    """In the optimizer's state, the update and the rows of this step."""
    peer = runs.alone if ours.rounded else runs.exact
    floor = FP32_LIMIT * (1 if step == FIRST else DRIFT)
    tipped = _tipped_tokens(runs, ours, peer, step)
    if tipped and ours.rounded:
        floor += TIPPED_TOKENS
    elif 0 < tipped <= ONE_TIE:
        raise LeftOut("a tie between two experts fell the other way")
    exact, alone, found = (_quantities(run, step, ours.rounded) for run in (runs.exact, peer, ours))
    if found.keys() != exact.keys():
        yield f"the tensors differ: {sorted(found.keys() ^ exact.keys())}"
        return
    errors, usual = _errors(found, exact), _errors(alone, exact)
    # An error that one process happens not to make in some tensor is still to be expected in it.
    typical = statistics.median(error for name, error in usual.items() if exact[name].any())
    for name, error in errors.items():
        limit = FACTOR * max(usual[name], typical) + floor
        if not error <= limit:
            yield f"step {step}: {name} is off by {error:.2g}, and the limit is {limit:.2g}"
    for kind in "train", "valid":
        for row, expected in zip(ours.rows(kind, step), runs.exact.rows(kind, step), strict=True):
            for name in (name for name in expected if name.endswith(("loss", "grad_norm"))):
                # No norm changes by more than its vector does.
                if not abs(row[name] - expected[name]) <= (FACTOR * typical + floor) * abs(expected[name]):
                    yield f"step {step}: the {kind} row has {name} {row[name]:.7g}, and {expected[name]:.7g} in FP32"


def _tipped_tokens(runs: Runs, ours: Run, peer: Run, last_step: int) -> int:
    """Those that other experts took than in `peer`, in the first step that has any."""
    by_step = defaultdict(set)
    for (sample, router, token), experts in ours.choices.items():
        step = sample // runs.combination.global_batch + 1
        if step <= last_step and experts != peer.choices[sample, router, token]:
            by_step[step].add(token)
    return len(by_step[min(by_step)]) if by_step else 0


def _quantities(run: Run, step: int, rounded: bool) -> dict[str, Tensor]:
    """The optimizer's state, and after the first step also the update. Noisy tensors are joined with their kin."""
    state = run.state(step)
    found = {name: tensor for name, tensor in state.items() if "/" in name}
    if step != FIRST:
        before = run.state(step - 1)
        found |= {f"update/{name}": tensor - before[name] for name, tensor in state.items() if "/" not in name}
    joined = defaultdict(list)
    for name, tensor in sorted(found.items()):
        # The noise of a square is that of its few largest values, and one token can turn the sign of a bias's step.
        if not (rounded and re.search(r"^exp_(avg_sq|inf)/|expert_bias$", name)):
            joined[_kin(name, rounded and tensor.numel() < SMALL)].append(tensor.double().flatten())
    return {name: torch.cat(tensors) for name, tensors in joined.items()}


def _kin(name: str, is_small: bool) -> str:
    """An expert may have a handful of tokens. A bias on every key has no gradient but rounding noise."""
    if is_small:
        return f"{name.partition('/')[0]}/the small tensors"
    return re.sub(r"experts\.\d+\.", "experts.", name).replace(".k.bias", ".v.bias").replace(".k_norm.b", ".q_norm.b")


def _errors(ours: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    distances = {name: float((ours[name] - exact[name]).norm()) for name in exact}
    return {
        name: distance and distance / float(exact[name].norm().clamp(min=1e-30)) for name, distance in distances.items()
    }
