"""GPT and Llama, with the backward pass written beside the forward one."""

from megafp8.model.gpt import GPT, Stage
from megafp8.model.inputs import Inputs
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Gradient, Runtime, Tape, unwind

__all__ = ["GPT", "Gradient", "Inputs", "Parameter", "Runtime", "Stage", "Tape", "unwind"]
