"""Token and position embeddings, with the vocabulary split over the tensor-parallel ranks."""

import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div, round_up
from megafp8.config import Config
from megafp8.kernels.definitions.random import make_key
from megafp8.model.dropout import Dropout
from megafp8.model.inputs import Inputs
from megafp8.model.linear import reduce_tokens
from megafp8.model.parameter import Init, Parameter, replicated, split
from megafp8.model.runtime import Gradient, Runtime, Tape
from megafp8.model.stream import StreamType
from megafp8.parallel import Grid


def vocabulary_matrix(name: str, config: Config, grid: Grid) -> Parameter:
    """An even share of the rows, padded with zero rows so that the GEMMs on it are aligned."""
    model, random, multiple = config.model, config.random, config.parallel.make_vocab_size_divisible_by
    piece = split(name, (model.vocabulary, model.hidden_size), 0, grid.tp)
    rows = round_up(ceil_div(model.vocabulary, grid.tp.size), multiple)
    init = _table_init(config) if name == "embedding.weight" else Init(random.init_method_std, "normal")
    parameter = Parameter(name, [piece], "words", init, grid.data, rows=rows)
    if model.tied:
        parameter.tied = grid.ends
    return parameter


def _table_init(config: Config) -> Init:
    std = config.random.embedding_init_method_std
    return Init(config.random.init_method_std if std is None else std, "normal")


class Embedding:
    def __init__(self, config: Config, runtime: Runtime) -> None:
        model, self.grid = config.model, runtime.grid
        self.words = vocabulary_matrix("embedding.weight", config, self.grid)
        self.positions = None
        if model.position_embedding_type == "learned_absolute":
            shape = model.max_position_embeddings, model.hidden_size
            piece = replicated("positions.weight", shape, self.grid.tp, partial=self.grid.sp.size > 1)
            self.positions = Parameter(piece.name, [piece], "positions", _table_init(config), self.grid.data)
        self.parameters = [self.words, self.positions] if self.positions else [self.words]
        key = make_key(config.random.seed, "dropout", "embedding")
        self.dropout = Dropout(config.random.hidden_dropout, key, runtime.kernels)
        self._stream_type = StreamType.of(model, runtime)

    def forward(self, inputs: Inputs, tape: Tape | None) -> Tensor:
        rows, foreign = self._own_rows(inputs.tokens)
        x = self.words.read().index_select(0, rows)
        if foreign is not None:
            x = reduce_tokens(x.masked_fill_(foreign, 0), self.grid).wait()
        x = self._stream_type.widened(x)
        if self.positions:
            x += self.positions.read().index_select(0, inputs.positions)
        if tape is not None:
            tape.append(lambda grad: Gradient(self._backward(grad.x, inputs)))
        return self.dropout.forward(x, bias=None, residual=None, inputs=inputs).x

    def _backward(self, grad: Tensor, inputs: Inputs) -> Tensor:
        grad = self.dropout.backward(grad, inputs)
        gathered = self.grid.sp.all_gather(grad) if self.words.trains else None
        if self.positions and self.positions.trains:
            _add_rows(self.positions, inputs.positions, grad.float())
        if gathered is None:
            return grad
        rows, foreign = self._own_rows(inputs.tokens)
        whole = gathered.wait().float()
        # Adding minus zero changes no number, where plus zero would change minus zero.
        _add_rows(self.words, rows, whole if foreign is None else whole.masked_fill(foreign, -0.0))
        return grad

    def _own_rows(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each token's local row, and a `[tokens, 1]` mask of those that another rank holds.

        Those are most of the tokens. They get rows all over the table, since a GPU adds to one row a term at a time.
        """
        if self.grid.tp.size == 1:
            return tokens, None
        box = self.words.pieces[0].box
        shifted = tokens - box.start[0]
        rows = shifted.remainder(box.size[0])
        return rows, (rows != shifted).unsqueeze(1)


def _add_rows(table: Parameter, rows: Tensor, grad: Tensor) -> None:
    # Each device has one of the two in a form whose order of additions is fixed, which exact resume needs.
    if grad.device == torch.device("cpu"):
        table.grad_total().index_add_(0, rows, grad)
    else:
        table.grad_total().index_put_((rows,), grad, accumulate=True)
    table.grad_ready()
