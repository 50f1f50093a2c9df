"""Small mixtures of experts, and weights that load them unevenly."""

import torch

from tests import engines
from tests.runs import GPT, LLAMA

EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 24"
BIASED = f"{GPT} {EXPERTS}"  # Its experts and its router have biases.
SHARED = f"{LLAMA} {EXPERTS} --moe-shared-expert-intermediate-size 40"
GATED = f"{SHARED} --moe-shared-expert-gate --moe-router-pre-softmax"
LOADS = {  # Flags, and what to add to the router's bias.
    "any": ("", [0, 0, 0, 0]),
    "one expert idle": ("", [0, -30, 0, 0]),
    "half idle": ("", [-30, -30, 0, 0]),
    "one gets all": ("--moe-router-topk 1 --moe-router-score-function sigmoid", [-40, -40, 0, -40]),
}


def experts(ep=1, etp=1):
    return f"--expert-model-parallel-size {ep} --expert-tensor-parallel-size {etp}"


def loaded_run(flags, load="any", extension=None):
    """A run and its weights, which BF16 holds exactly."""
    more, tilt = LOADS[load]
    run = engines.build(flags, more, extension=extension)
    weights = engines.random_weights(run)
    for name in weights:
        if name.endswith("router.bias"):
            weights[name] += torch.tensor(tilt)
    weights = {name: tensor.bfloat16().float() for name, tensor in weights.items()}
    engines.set_weights(run, weights)
    return run, weights


def loss_and_gradients(flags, load="any", extension=None):
    run, _ = loaded_run(flags, load, extension)
    outcome = engines.step(run, apply=False)
    return outcome.loss, engines.gradients(run, outcome)
