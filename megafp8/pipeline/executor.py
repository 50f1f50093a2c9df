"""Run this rank's rows of a schedule table."""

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

    def __init__(self, stages: Sequence[Stage], boundary_shape: tuple[int, int], runtime: Runtime) -> None:
        """`boundary_shape` is that of the activations between stages."""
        self._stages, self._shape, self._runtime, self._group = stages, boundary_shape, runtime, runtime.grid.pp
        self._mail: dict[Action, Tensor] = {}  # By the pass that consumes it: waiting to be sent, or to be used.
        self._tapes: dict[tuple[int, int], Tape] = {}
        self.after_forward: Callable[[], None] = lambda: None

    def execute(self, microbatches: int, inputs: Callable[[int], Inputs], loss: Tensor, training: bool) -> None:
        """Pass every microbatch through, and back if `training`. The last stage adds its tokens' losses to `loss`."""
        in_flight: deque[tuple[int, Pending]] = deque()
        table = build_table(self._group.size, len(self._stages), microbatches, training)
        for index, (transfers, wait_through, action) in enumerate(table[self._group.rank]):
            in_flight.extend((index, self._group.exchange([self._buffer(transfer)])) for transfer in transfers)
            while in_flight and in_flight[0][0] <= wait_through:
                in_flight.popleft()[1].wait()
            if action is None:
                break
            if action.backward:
                self._backward(action)
            else:
                self._forward(action, inputs(action.microbatch), loss, training)
                self.after_forward()

    def _buffer(self, transfer: Transfer) -> tuple[bool, int, Tensor]:
        if transfer.is_send:  # From here on only the transfer holds the output.
            return True, transfer.peer, self._mail.pop(transfer.consumer)
        self._mail[transfer.consumer] = torch.empty(self._shape, dtype=self._runtime.dtype, device=self._runtime.device)
        return False, transfer.peer, self._mail[transfer.consumer]

    def _forward(self, action: Action, inputs: Inputs, loss: Tensor, training: bool) -> None:
        stage = self._stages[action.stage // self._group.size]
        tape = self._tapes.setdefault(action[1:], []) if training else None
        out = stage.forward(self._mail.pop(action, None), inputs, tape)
        if (head := stage.head) is None:
            self._mail[action._replace(stage=action.stage + 1)] = out
        elif tape is None:
            head.evaluate(out, inputs, loss)
        else:  # The loss forms its gradient as it goes, so it opens the backward pass.
            tape.append(lambda hidden: Gradient(head.backward(hidden.x, inputs, loss)))
            self._mail[action._replace(backward=True)] = out

    def _backward(self, action: Action) -> None:
        grad = unwind(self._tapes.pop(action[1:]), Gradient(self._mail.pop(action))).x
        if action.stage:
            self._mail[action._replace(stage=action.stage - 1)] = grad
