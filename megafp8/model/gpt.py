"""The model: the pipeline stages that one rank holds, and full recomputation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from megafp8.config import ComputeConfig, Config
from megafp8.fp8 import Amaxes, Fp8State
from megafp8.model.block import build_block
from megafp8.model.embedding import Embedding, vocabulary_matrix
from megafp8.model.inputs import Inputs
from megafp8.model.loss import Head
from megafp8.model.parameter import Parameter
from megafp8.model.rope import rope_table
from megafp8.model.runtime import Gradient, Runtime, Tape, unwind
from megafp8.model.sublayer import Residual, Sublayer


@dataclass(frozen=True)
class Stage:
    embedding: Embedding | None
    segments: Sequence[tuple[Sequence[Sublayer], bool]]  # Runs of sublayers, and whether each is recomputed whole.
    head: Head | None

    @property
    def parameters(self) -> list[Parameter]:
        """In the order of their use."""
        parts = [self.embedding, *(sublayer for sublayers, _ in self.segments for sublayer in sublayers), self.head]
        return [parameter for part in parts if part for parameter in part.parameters]

    def forward(self, x: Tensor | None, inputs: Inputs, tape: Tape | None) -> Tensor:
        """From the previous stage's `[own tokens, hidden]`, or from the tokens, up to but not through the head."""
        if self.embedding:
            x = self.embedding.forward(inputs, tape)
        assert x is not None
        for sublayers, recomputed in self.segments:
            if recomputed and tape is not None:
                tape.append(functools.partial(_recompute, sublayers, x, inputs))
            x = _through(sublayers, x, inputs, None if recomputed else tape, replay=False)
        return x


def _through(sublayers: Sequence[Sublayer], x: Tensor, inputs: Inputs, tape: Tape | None, replay: bool) -> Tensor:
    stream, amaxes = Residual(x), Amaxes(2 * len(sublayers), x.device)  # One for each linear layer, in each pass.
    for sublayer in sublayers:
        stream = sublayer.forward(stream, inputs, amaxes, tape, replay)
    return stream.summed()


def _recompute(sublayers: Sequence[Sublayer], x: Tensor, inputs: Inputs, grad: Gradient) -> Gradient:
    tape: Tape = []
    _through(sublayers, x, inputs, tape, replay=True)
    return unwind(tape, grad)


class GPT:
    """This rank's part of a GPT or Llama model. Its parameters have no storage until a caller gives them some."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        model, grid = config.model, runtime.grid
        layers = config.parallel.stage_layers(model.num_layers)
        own = range(grid.pp.rank, len(layers), grid.pp.size)
        self.fp8 = Fp8State(
            config, [layer for stage in own for layer in layers[stage]], runtime.kernels, runtime.device
        )

        @functools.lru_cache(maxsize=1)
        def rope(stretch: int) -> Tensor:
            return rope_table(model, range(grid.cp.rank * stretch, (grid.cp.rank + 1) * stretch), runtime.device)

        self.stages: list[Stage] = []
        for stage in own:
            embedding = Embedding(config, runtime) if stage == 0 else None
            blocks = [build_block(layer, config, runtime, self.fp8, rope) for layer in layers[stage]]
            head = None
            if stage == len(layers) - 1:
                if model.tied and embedding:
                    weight, embedding.words.uses = embedding.words, 2
                else:
                    weight = vocabulary_matrix("embedding.weight" if model.tied else "output.weight", config, grid)
                head = Head(weight, config, runtime)
            self.stages.append(Stage(embedding, _segments(blocks, config.compute), head))
        self.parameters = list(dict.fromkeys(parameter for stage in self.stages for parameter in stage.parameters))


def _segments(blocks: Sequence[Sequence[Sublayer]], config: ComputeConfig) -> list[tuple[list[Sublayer], bool]]:
    count = config.recompute_num_layers
    if config.recompute_granularity != "full":
        runs = [(blocks, False)]
    elif config.recompute_method == "block":
        runs = [*(([block], True) for block in blocks[:count]), (blocks[count:], False)]
    else:
        runs = [(blocks[start : start + count], True) for start in range(0, len(blocks), count)]
    return [([sublayer for block in run for sublayer in block], recomputed) for run, recomputed in runs if run]
