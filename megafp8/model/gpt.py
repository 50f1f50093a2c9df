"""The model: the pipeline stages that one rank holds, and full recomputation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from megafp8.config import ComputeConfig, Config
from megafp8.fp8 import Amaxes, Fp8State
from megafp8.model.block import Adapter, BlockBuilder, block_specs, linear_names
from megafp8.model.embedding import Embedding, vocabulary_matrix
from megafp8.model.inputs import Inputs
from megafp8.model.layer import Layer, Residual
from megafp8.model.loss import Head
from megafp8.model.parameter import Parameter
from megafp8.model.rope import rope_table
from megafp8.model.runtime import Gradient, Runtime, Tape, unwind


@dataclass(frozen=True)
class Stage:
    embedding: Embedding | None
    segments: Sequence[tuple[Sequence[Layer], bool]]  # Runs of layers, and whether each is recomputed whole.
    head: Head | None

    @property
    def parameters(self) -> list[Parameter]:
        """In the order of their use."""
        parts = [self.embedding, *(layer for layers, _ in self.segments for layer in layers), self.head]
        return [parameter for part in parts if part for parameter in part.parameters]

    def forward(self, x: Tensor | None, inputs: Inputs, tape: Tape | None) -> Tensor:
        """From the previous stage's `[own tokens, hidden]`, or from the tokens, up to but not through the head."""
        if self.embedding:
            x = self.embedding.forward(inputs, tape)
        assert x is not None
        for layers, recomputed in self.segments:
            if recomputed and tape is not None:
                tape.append(functools.partial(_recompute, layers, x, inputs))
            x = _through(layers, x, inputs, None if recomputed else tape, replay=False)
        return x


def _through(layers: Sequence[Layer], x: Tensor, inputs: Inputs, tape: Tape | None, replay: bool) -> Tensor:
    stream, amaxes = Residual(x), Amaxes(2 * len(layers), x.device)  # One for each linear layer, in each pass.
    for layer in layers:
        stream = layer.forward(stream, inputs, amaxes, tape, replay)
    return stream.summed()


def _recompute(layers: Sequence[Layer], x: Tensor, inputs: Inputs, grad: Gradient) -> Gradient:
    tape: Tape = []
    _through(layers, x, inputs, tape, replay=True)
    return unwind(tape, grad)


class GPT:
    """This rank's part of a GPT or Llama model. Its parameters have no storage until a caller gives them some."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        model, grid = config.model, runtime.grid
        blocks_by_stage = config.parallel.stage_layers(model.num_layers)
        own_stages = range(grid.pp.rank, len(blocks_by_stage), grid.pp.size)
        specs = {block: block_specs(block, config) for stage in own_stages for block in blocks_by_stage[stage]}
        linears = {block: linear_names(layers) for block, layers in specs.items()}
        self.fp8 = Fp8State(config, linears, runtime.kernels, runtime.device)

        @functools.lru_cache(maxsize=1)
        def rope(stretch: int) -> Tensor:
            return rope_table(model, range(grid.cp.rank * stretch, (grid.cp.rank + 1) * stretch), runtime.device)

        self.stages: list[Stage] = []
        self.adapters: list[Adapter] = []  # Around the users' modules.
        for stage in own_stages:
            embedding = Embedding(config, runtime) if stage == 0 else None
            blocks = []
            for block in blocks_by_stage[stage]:
                builder = BlockBuilder(block, config, runtime, self.fp8, rope)
                blocks.append(builder.build(specs[block]))
                self.adapters += builder.adapters
            head = None
            if stage == len(blocks_by_stage) - 1:
                if model.tied and embedding:
                    weight, embedding.words.uses = embedding.words, 2
                else:
                    weight = vocabulary_matrix("embedding.weight" if model.tied else "output.weight", config, grid)
                head = Head(weight, config, runtime)
            self.stages.append(Stage(embedding, _segments(blocks, config.compute), head))
        self.parameters = list(dict.fromkeys(parameter for stage in self.stages for parameter in stage.parameters))


def _segments(blocks: Sequence[Sequence[Layer]], config: ComputeConfig) -> list[tuple[list[Layer], bool]]:
    """Join the blocks into runs of layers, and say of each whether it is recomputed whole."""
    count = config.recompute_num_layers
    groups: list[tuple[Sequence[Sequence[Layer]], bool]]
    if config.recompute_granularity != "full":
        groups = [(blocks, False)]
    elif config.recompute_method == "block":  # The first few, each by itself.
        groups = [([block], True) for block in blocks[:count]]
        groups.append((blocks[count:], False))
    else:
        groups = [(blocks[start : start + count], True) for start in range(0, len(blocks), count)]
    return [([layer for block in group for layer in block], recomputed) for group, recomputed in groups if group]
