"""Megatron-style pretraining of GPT and Llama models in FP8.

`Config`, `train` and `load_model` are the public Python interface. Every submodule is internal.
"""

import importlib
from typing import Any

from megafp8.config import Config

__version__ = "0.1.0"
__all__ = ["Config", "load_model", "train"]

# Imported on first use, so that the data tools and `--help` do not wait for torch.
_LAZY = {"train": "megafp8.training.job", "load_model": "megafp8.inference.model"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'megafp8' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
