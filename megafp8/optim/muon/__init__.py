"""Muon: momentum, whose matrices are orthogonalised before they update the weights.

Only the orthogonalisation needs whole matrices. So the momentum is flat, and is sharded, offloaded and saved as Adam's
moments are. A step has three passes, of which the first two leave their results where the gradients were:

1. `Muon.advance` adds each rank's shard of the gradients to its momentum, and leaves the direction.
2. A `Wave` sends each matrix's direction to one rank, orthogonalises it there, and sends it back.
3. `Muon.update` decays each rank's shard of the weights, and subtracts that.
"""

from megafp8.optim.muon.directions import Directions
from megafp8.optim.muon.rule import Muon

__all__ = ["Directions", "Muon"]
