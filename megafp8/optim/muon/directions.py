"""The passes that Muon takes ahead of the update."""

from collections.abc import Sequence

from torch import Tensor

from megafp8.config.muon import MuonConfig
from megafp8.model import Runtime
from megafp8.optim.bucket import Bucket, Flat
from megafp8.optim.muon.exchange import waves_of
from megafp8.optim.muon.matrices import matrices_of
from megafp8.optim.muon.newton_schulz import NewtonSchulz
from megafp8.optim.muon.rule import Muon
from megafp8.optim.portions import Portion, portions_of, visit_each


class Directions:
    def __init__(self, rule: Muon, buckets: Sequence[Bucket], config: MuonConfig, runtime: Runtime) -> None:
        """`buckets` are those of the rule's parameters, if it has any."""
        self._rule, self._link = rule, runtime.link
        self._iteration = NewtonSchulz(config)
        self.matrices = [matrix for bucket in buckets for matrix in matrices_of(bucket, config, runtime.grid)]
        self._waves = waves_of(self.matrices)
        self._portions = []
        for bucket in buckets:
            without_weights = bucket.held._replace(weights=runtime.link.room(0, runtime.dtype), extra=None)
            self._portions += portions_of(bucket, without_weights, runtime.link, _written)

    def replace_gradients(self, grad_scale: float) -> None:
        """With the updates that Muon makes at a rate of 1. `grad_scale` gives the true gradients, clipped."""

        def advance(portion: Portion) -> None:
            for segment in portion.segments():
                self._rule.advance(segment, grad_scale)

        visit_each(self._portions, advance)
        for wave in self._waves:
            wave.run(self._iteration, self._link)


def _written(flat: Flat) -> list[Tensor]:
    return [flat.grads, *flat.updated()]
