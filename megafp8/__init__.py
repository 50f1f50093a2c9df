"""Megatron-style pretraining of GPT and Llama models in FP8.

The names in `__all__` are the public Python interface. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megafp8.config import Config
from megafp8.extension.callback import Callback, RunView
from megafp8.extension.definition import Extension, ParameterInfo, Rule, Sample, TokenLogits
from megafp8.extension.site import Site
from megafp8.version import VERSION

if TYPE_CHECKING:
    from megafp8.inference.model import load_model
    from megafp8.training.job import train

__version__ = VERSION
__all__ = [
    "Callback",
    "Config",
    "Extension",
    "ParameterInfo",
    "Rule",
    "RunView",
    "Sample",
    "Site",
    "TokenLogits",
    "load_model",
    "train",
]

# Imported on first use, so that the data tools and `--help` do not wait for torch.
_LAZY = {"train": "megafp8.training.job", "load_model": "megafp8.inference.model"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'megafp8' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
