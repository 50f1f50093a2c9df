"""What the forkserver of `tests.ranks` does once, so that no rank has to. Nothing else imports this."""

import gc
import importlib

import torch

from megafp8.kernels import Kernels
from tests import repeats

# Operations on `meta`, and `torch.optim`, import the compiler. A rank also imports its test's module, with all of that.
for module in "torch._dynamo", "megafp8.training.job", "tests.engines", "pytest", "hypothesis.stateful", "transformers":
    importlib.import_module(module)

torch.set_num_threads(1)  # A fork would lack the other threads of a pool.
repeats.spare()
Kernels.select(torch.device("cpu"), "auto", experts=True)

gc.collect()
gc.freeze()  # A collection writes to each object that it visits, so a rank would have to copy all of their pages.
