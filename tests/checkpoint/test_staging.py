"""The host memory of a background save holds exact copies, and is used again."""

import pytest
import torch

from megafp8.checkpoint import staging

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_copies_are_exact_and_take_the_same_memory_each_time(device, monkeypatch):
    monkeypatch.setattr(staging, "SLAB_BYTES", 1024)
    stage, addresses = staging.Staging(torch.device(device)), []
    for seed in (0, 1):
        values = torch.randn(40, 30, generator=torch.Generator().manual_seed(seed)).to(device)
        tensors = [values[0, :3].bfloat16(), values[:5, 7:18], values, values[1].to(torch.uint8), values[2]]
        expected = [tensor.cpu().clone() for tensor in tensors]
        copies = stage.copies(tensors)
        values.zero_()
        assert all(map(torch.equal, copies, expected))
        assert device == "cpu" or all(copy.is_pinned() for copy in copies)
        addresses.append([copy.data_ptr() for copy in copies])
    assert addresses[0] == addresses[1]
