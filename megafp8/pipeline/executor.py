"""Run this rank's ticks of a schedule table."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megafp8.model import Gradient, Inputs, Runtime, Stage, Tape, unwind
from megafp8.parallel import Pending
from megafp8.pipeline.schedules import Action
from megafp8.pipeline.table import Transfer, build_table


class Pipeline:
    """Without pipeline parallelism this is plain gradient accumulation."""

    def __init__(self, boundary_shape: tuple[int, int], dtype: torch.dtype, runtime: Runtime) -> None:
        """`boundary_shape` and `dtype` are those of the activations between stages."""
        self._shape = boundary_shape
        self._dtype = dtype
        self._runtime = runtime
        self._group = runtime.grid.pp
        self._mail: dict[Action, Tensor] = {}  # By the pass that consumes it: waiting to be sent, or to be used.
        self._tapes: dict[tuple[int, int], Tape] = {}  # By the microbatch and the stage.
        self._evaluated: dict[int, Tensor] = {}

    def execute(
        self,
        stages: Sequence[Stage],
        microbatches: int,
        inputs: Callable[[int], Inputs],
        training: bool,
        after_forward: Callable[[], None],
    ) -> dict[int, Tensor]:
        """Pass every microbatch through this rank's stages, and back if `training`.

        Each tick of the table starts some transfers, waits for those that began up to an earlier tick, and then takes
        one pass. Outputs wait as mail until they are sent, and inputs until they are used.

        In an evaluation the last stage's rank gets, for each microbatch, what `Stage.evaluate` returned.
        """
        self._evaluated = {}
        in_flight: deque[tuple[int, Pending]] = deque()
        table = build_table(self._group.size, len(stages), microbatches, training)
        for index, (transfers, wait_through, action) in enumerate(table[self._group.rank]):
            in_flight.extend((index, self._group.exchange([self._buffer(transfer)])) for transfer in transfers)
            while in_flight and in_flight[0][0] <= wait_through:
                in_flight.popleft()[1].wait()
            if action is None:
                break
            if action.backward:
                self._backward(action)
            else:
                self._forward(stages[action.stage // self._group.size], action, inputs(action.microbatch), training)
                after_forward()
        return self._evaluated

    def _buffer(self, transfer: Transfer) -> tuple[bool, int, Tensor]:
        if transfer.is_send:  # From here on only the transfer holds the output.
            return True, transfer.peer, self._mail.pop(transfer.consumer)
        self._mail[transfer.consumer] = torch.empty(self._shape, dtype=self._dtype, device=self._runtime.device)
        return False, transfer.peer, self._mail[transfer.consumer]

    def _forward(self, stage: Stage, action: Action, inputs: Inputs, training: bool) -> None:
        tape = self._tapes.setdefault((action.microbatch, action.stage), []) if training else None
        out = stage.forward(self._mail.pop(action, None), inputs, tape)
        if stage.head is None:
            self._mail[action._replace(stage=action.stage + 1)] = out
        elif tape is None:
            self._evaluated[action.microbatch] = stage.evaluate(out, inputs)
        else:
            tape.append(lambda hidden: Gradient(stage.loss_gradient(hidden.x, inputs)))
            self._mail[action._replace(backward=True)] = out

    def _backward(self, action: Action) -> None:
        grad = unwind(self._tapes.pop((action.microbatch, action.stage)), Gradient(self._mail.pop(action))).x
        if action.stage:
            self._mail[action._replace(stage=action.stage - 1)] = grad
