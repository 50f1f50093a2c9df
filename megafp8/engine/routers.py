"""What a step does for the routers besides their two passes: it gives them a ledger, and moves their expert biases."""

from collections.abc import Sequence

from megafp8.config import Config
from megafp8.data.loader import Microbatch
from megafp8.errors import UserError
from megafp8.model import GPT, Runtime
from megafp8.model.experts.ledger import Balance, Ledger, columns_of
from megafp8.model.experts.router import EXPERT_BIAS
from megafp8.model.freezing import is_frozen
from megafp8.parallel.copies import to_device


class Routers:
    """A dense model has none, and then no ledger either."""

    def __init__(self, model: GPT, config: Config, runtime: Runtime, other_losses: Sequence[str]) -> None:
        if config.model.num_experts and (taken := [each for each in columns_of(config) if each in other_losses]):
            raise UserError(f"The extension has a loss called {taken[0]}, as the routers do. Give it another name.")
        self._config, self._runtime = config, runtime
        marks = enumerate(config.model.expert_layers)
        self._names = [f"layers.{block}.router" for block, has_experts in marks if has_experts]  # The whole model's.
        own, patterns = {parameter.name: parameter for parameter in model.parameters}, config.optimizer.freeze
        self._biases = {  # By row. A router that is frozen keeps its bias too.
            row: bias
            for row, name in enumerate(self._names)
            if (bias := own.get(f"{name}.{EXPERT_BIAS}"))
            if own[f"{name}.weight"].trains and not is_frozen(bias.name, patterns)
        }

    def new_ledger(self, microbatches: Sequence[Microbatch], loss_scale: float) -> Ledger | None:
        if not self._names:
            return None
        shape = len(microbatches), *microbatches[0].tokens.shape
        return Ledger(self._config, self._names, self._runtime.grid, self._runtime.device, shape, loss_scale)

    def move_biases(self, balance: Balance) -> None:
        """Every rank has the same counts, so each moves its whole copy, and nothing is sent."""
        if self._biases:
            rate = self._config.balancing.moe_router_bias_update_rate
            steps = to_device(balance.bias_steps(rate), self._runtime.device)
            for row, bias in self._biases.items():
                bias.read().add_(steps[row])
