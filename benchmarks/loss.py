"""The fused output projection and loss beside plain cross entropy: peak memory for each logit, and time.

python -m benchmarks.loss [--rounds N]
"""

import argparse
import dataclasses
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.peers import FASTEST
from benchmarks.steppers import LLAMA, Step, settings
from benchmarks.turns import Contestant, spread, take_turns
from megafp8.engine.runtime import make_runtime
from megafp8.kernels.attention.definition import Mask
from megafp8.model import Inputs
from megafp8.model.embedding import vocabulary_matrix
from megafp8.model.loss import Head
from megafp8.model.outline import loss_names
from megafp8.model.runtime import DTYPES
from megafp8.parallel import Totals
from megafp8.parallel.control import Control

TOKENS, VOCABULARY, HIDDEN = 4096, 128256, 512


def operands(tokens: int, device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    torch.manual_seed(0)
    weight, hidden = (torch.empty(rows, HIDDEN, dtype=torch.bfloat16) for rows in (VOCABULARY, tokens))
    labels = torch.randint(VOCABULARY, (tokens,)).to(device)
    return hidden.normal_().to(device, dtype), weight.normal_(0, 0.02).to(device, dtype), labels


def fused(tokens: int, flags: str, device: torch.device) -> Step:
    sizes = f"--num-layers 1 --hidden-size {HIDDEN} --num-attention-heads 8 --vocab-size {VOCABULARY} --seq-length 64"
    config = settings(f"{LLAMA} {sizes} --bf16 {flags}", device)
    runtime = make_runtime(config, device, Control())
    head = Head(vocabulary_matrix("output.weight", config, runtime.grid), config, runtime)
    hidden, head.weight.data, labels = operands(tokens, device, torch.bfloat16)
    head.weight.grad = torch.empty_like(head.weight.data, dtype=torch.float32)
    inputs = Inputs(1, labels, labels, labels, Mask(), labels, torch.ones(tokens, device=device), 1 / tokens, 0, True)

    def step() -> float:
        totals = Totals(loss_names(config), device)
        head.weight.begin_step(1, None)
        head.cross_entropy(hidden, dataclasses.replace(inputs, totals=totals), torch.empty_like(hidden))
        return totals["lm_loss"].item() / tokens

    return step


def plain(dtype: torch.dtype, device: torch.device) -> Step:
    hidden, weight, labels = operands(TOKENS, device, dtype)

    def step() -> float:
        hidden.grad = weight.grad = None
        loss = F.cross_entropy(F.linear(hidden.requires_grad_(), weight.requires_grad_()).float(), labels)
        loss.backward()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    dtype = DTYPES[FASTEST]
    field = {
        "fused": Contestant(partial(fused, TOKENS, "")),
        "fused, with a z-loss": Contestant(partial(fused, TOKENS, "--z-loss-coeff 1e-4")),
        "plain": Contestant(partial(plain, dtype)),
    }
    results = take_turns(field, rounds, 2, warmups=1)
    results |= take_turns({"fused, twice the tokens": Contestant(partial(fused, 2 * TOKENS, ""))}, 1, 2, warmups=1)
    for name, result in results.items():
        tokens, size = TOKENS * (1 + ("twice" in name)), dtype.itemsize if name == "plain" else 2
        # The inputs, and a weight gradient in FP32 or, for the peer, in the weight's type.
        held = (tokens + VOCABULARY) * HIDDEN * size + VOCABULARY * HIDDEN * (size if name == "plain" else 4)
        extra = result.peak_bytes - held
        figures = f"{extra / 2**20:,.0f} MiB, {extra / (tokens * VOCABULARY):.2f} bytes a logit"
        print(f"{name}: loss {result.loss:.4f}, {figures}, seconds {spread(result.seconds)}")
    for name in "fused", "fused, with a z-loss":
        print(
            f"Speed of {name} over plain cross entropy in {dtype}: {spread(results[name].speed_over(results['plain']))}"
        )


if __name__ == "__main__":
    main()
