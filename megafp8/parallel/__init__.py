"""The rank grid, its collectives, and descriptions of how tensors are sharded over it."""

from megafp8.parallel.grid import Grid, Sharing
from megafp8.parallel.group import SOLO, Group, Pending, Traffic
from megafp8.parallel.host import HostLink
from megafp8.parallel.shards import Box, Piece
from megafp8.parallel.totals import Totals

__all__ = ["SOLO", "Box", "Grid", "Group", "HostLink", "Pending", "Piece", "Sharing", "Totals", "Traffic"]
