"""How the memory meter, the planner and the statistics look into a step."""

from torch import UntypedStorage

from megafp8.kernels.arguments import Kernel
from megafp8.kernels.attention.definition import Attention
from megafp8.model import Stage
from megafp8.optim.rule import SegmentUpdate


class Observer:
    """Give one to `Engine.observed_by`. As it stands it sees nothing and changes nothing."""

    unseen_microbatches = 0  # The step counts as having had this many more, before those that are run.

    def after_forward(self) -> None:
        """A microbatch has passed forwards through one of this rank's stages."""

    def after_gradients(self, grad_scale: float) -> None:
        """The optimizer holds the step's gradients, which `grad_scale` turns into the true ones."""

    def resized(self, storage: UntypedStorage) -> None:
        """An offloaded activation has given up its memory, or got some back."""

    def kernel(self, name: str, kernel: Kernel) -> Kernel:
        """What to call in place of a kernel."""
        return kernel

    def attention(self, attention: Attention) -> Attention:
        """What to call in place of the attention backend."""
        return attention

    def stage(self, stage: Stage) -> Stage:
        """What the pipeline is to run in place of a stage, in one step."""
        return stage

    def update(self, update: SegmentUpdate) -> SegmentUpdate:
        """What to call in place of the function that updates some weights."""
        return update
