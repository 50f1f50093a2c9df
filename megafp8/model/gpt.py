"""The model: the pipeline stages that one rank holds, and full recomputation."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megafp8.config import ComputeConfig, Config
from megafp8.fp8 import Amaxes, Fp8State
from megafp8.model.block import Adapter, BlockBuilder, block_specs
from megafp8.model.embedding import Embedding, vocabulary_matrix
from megafp8.model.experts.grouped import GroupedLinear
from megafp8.model.freezing import is_frozen
from megafp8.model.guide import STAY, Guide, Stop
from megafp8.model.inputs import Inputs
from megafp8.model.layer import Layer, Residual
from megafp8.model.linear import Linear
from megafp8.model.linear_names import fp8_linears
from megafp8.model.loss import Head
from megafp8.model.parameter import Parameter
from megafp8.model.rope import rope_table
from megafp8.model.runtime import Gradient, Runtime, Tape, unwind
from megafp8.model.stream import stream_dtype


class Block(NamedTuple):
    number: int  # In the whole model.
    layers: Sequence[Layer]

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for layer in self.layers for parameter in layer.parameters]


class Span(NamedTuple):
    """Consecutive blocks. Within it, each layer's norm adds the branch of the layer before."""

    blocks: Sequence[Block]
    recomputed: bool  # Whole, from its input.


@dataclass(frozen=True)
class Stage:
    embedding: Embedding | None
    spans: Sequence[Span]
    head: Head | None
    guide: Guide = STAY

    @property
    def parameters_by_part(self) -> list[Sequence[Parameter]]:
        """Of the embedding, each block and the head, in the order of their use."""
        parts = [self.embedding, *(block for span in self.spans for block in span.blocks), self.head]
        return [part.parameters for part in parts if part]

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for part in self.parameters_by_part for parameter in part]

    @property
    def stops(self) -> list[Stop]:
        """What `forward` passes through, as it counts them for the guide."""
        stops = [Stop(self.embedding.parameters, None)] if self.embedding else []
        for blocks, recomputed in self.spans:
            for together in [blocks] if recomputed else [[block] for block in blocks]:
                stops.append(Stop([each for block in together for each in block.parameters], together[0].number))
        return stops

    def forward(self, x: Tensor | None, inputs: Inputs, tape: Tape | None) -> Tensor:
        """From the previous stage's `[own tokens, hidden]`, or from the tokens, up to but not through the head."""
        if inputs.guide is not self.guide:
            inputs = dataclasses.replace(inputs, guide=self.guide)
        places = itertools.count()

        def cross() -> None:
            self.guide.cross(next(places), tape)

        if self.embedding:
            cross()
            x = self.embedding.forward(inputs, tape)
        assert x is not None
        for blocks, recomputed in self.spans:
            if not recomputed:
                x = _through(blocks, x, inputs, tape, before_block=cross)
                continue
            cross()
            if tape is not None:
                self.guide.note_saved(x)
                tape.append(functools.partial(_recompute, blocks, x, inputs))
            x = _through(blocks, x, inputs, tape=None)
        cross()
        return x

    def evaluate(self, x: Tensor, inputs: Inputs) -> Tensor:
        """Take the last stage's output through the head, for its losses alone. See `Head.evaluate`."""
        assert self.head
        self.guide.enter_head(training=False)
        losses = self.head.evaluate(x, inputs)
        self.guide.leave_head()
        return losses

    def loss_gradient(self, x: Tensor, inputs: Inputs) -> Tensor:
        """The loss forms its gradient as it goes, so the head opens the backward pass. The tape follows at once."""
        assert self.head
        self.guide.enter_head(training=True)
        return self.head.backward(x, inputs)


def _through(
    blocks: Sequence[Block],
    x: Tensor,
    inputs: Inputs,
    tape: Tape | None,
    replay: bool = False,
    before_block: Callable[[], None] = lambda: None,
) -> Tensor:
    linears = 2 * sum(len(block.layers) for block in blocks)
    stream, amaxes = Residual(x), Amaxes(linears, x.device)  # One for each linear layer, in each pass.
    for block in blocks:
        before_block()
        for layer in block.layers:
            stream = layer.forward(stream, inputs, amaxes, tape, replay)
    return stream.summed()


def _recompute(blocks: Sequence[Block], x: Tensor, inputs: Inputs, grad: Gradient) -> Gradient:
    tape: Tape = []
    _through(blocks, x, inputs, tape, replay=True)
    return unwind(tape, grad)


class GPT:
    """This rank's part of a GPT or Llama model. Its parameters have no storage until a caller gives them some."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        model, grid = config.model, runtime.grid
        self.stream_dtype = stream_dtype(model, runtime.dtype)  # Of what passes between stages.
        blocks_by_stage = config.parallel.stage_layers(model.num_layers)
        own_stages = range(grid.pp.rank, len(blocks_by_stage), grid.pp.size)
        specs = {block: block_specs(block, config) for stage in own_stages for block in blocks_by_stage[stage]}
        linears = {block: fp8_linears(block, layers, config) for block, layers in specs.items()}
        self.fp8 = Fp8State(config, linears, runtime.kernels, runtime.device)

        @functools.lru_cache(maxsize=1)
        def rope(stretch: int) -> Tensor:
            return rope_table(model, range(grid.cp.rank * stretch, (grid.cp.rank + 1) * stretch), runtime.device)

        self.stages: list[Stage] = []
        self.adapters: list[Adapter] = []  # Around the users' modules.
        self.linears: dict[str, Linear | GroupedLinear] = {}  # The blocks', by name.
        for stage in own_stages:
            embedding = Embedding(config, runtime) if stage == 0 else None
            blocks = []
            for block in blocks_by_stage[stage]:
                builder = BlockBuilder(block, config, runtime, self.fp8, rope)
                blocks.append(Block(block, builder.build(specs[block])))
                self.adapters += builder.adapters
                self.linears |= builder.linears
            head = None
            if stage == len(blocks_by_stage) - 1:
                if model.tied and embedding:
                    weight, embedding.words.uses = embedding.words, 2
                else:
                    weight = vocabulary_matrix("embedding.weight" if model.tied else "output.weight", config, grid)
                head = Head(weight, config, runtime)
            self.stages.append(Stage(embedding, _spans(blocks, config.compute), head))
        self.parameters = list(dict.fromkeys(parameter for stage in self.stages for parameter in stage.parameters))
        for parameter in self.parameters:
            parameter.trains &= not is_frozen(parameter.pieces[0].name, config.optimizer.freeze)


def _spans(blocks: Sequence[Block], config: ComputeConfig) -> list[Span]:
    count = config.recompute_num_layers
    if config.recompute_granularity != "full":
        spans = [Span(blocks, recomputed=False)]
    elif config.recompute_method == "block":  # The first few, each by itself.
        spans = [*(Span([block], recomputed=True) for block in blocks[:count]), Span(blocks[count:], recomputed=False)]
    else:
        spans = [Span(blocks[start : start + count], recomputed=True) for start in range(0, len(blocks), count)]
    spans = [span._replace(blocks=[block for block in span.blocks if block.layers]) for span in spans]
    return [span for span in spans if span.blocks]
