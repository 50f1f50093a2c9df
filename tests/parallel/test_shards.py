"""A flat range of a piece, as boxes of its logical tensor."""

import itertools

import pytest
import torch

from megafp8.parallel import Box, Piece


@pytest.mark.parametrize("size", [(7,), (3, 4), (4, 1), (2, 3, 2), (2, 1, 2, 3)], ids=str)
def test_the_boxes_of_any_range_hold_its_elements_in_order(size):
    shape = tuple(length + 2 for length in size)
    whole, box = torch.arange(torch.Size(shape).numel()).view(shape), Box((1,) * len(size), size)
    piece = Piece("name", shape, box, offset=3)
    flat = torch.cat([torch.full((3,), -1), whole[box.slices()].flatten(), torch.full((2,), -1)])
    for start, stop in itertools.combinations(range(len(flat) + 1), 2):
        views = list(piece.views(flat[start:stop], start))
        assert all(torch.equal(whole[part.slices()], view) for part, view in views) and len(views) < 2 * len(size)
        assert [value for _, view in views for value in view.flatten().tolist()] == [
            v for v in flat[start:stop] if v >= 0
        ]
