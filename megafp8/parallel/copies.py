"""Small copies between the host and a device, such as token ids and counts, that leave its queue of work running."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from megafp8.parallel.group import Pending, Traffic

HOST_READ = "host", "read"  # The route by which a dry run knows a copy that the host itself waits for.


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    host = torch.from_numpy(array)
    # From pinned memory the copy joins the stream; from any other it would wait for the stream to empty.
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True, copy=True)


def to_host(x: Tensor, traffic: Traffic) -> Pending:
    """A copy whose `wait` holds the host until a GPU has made it, but not for the work that is queued after it."""
    if not x.is_cuda:
        return Pending(x, [SimpleNamespace(wait=traffic.observe(HOST_READ, x.nbytes))] if traffic.observe else [])
    host = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True)
    copied = torch.cuda.current_stream(x.device).record_event()
    return Pending(host, [SimpleNamespace(wait=copied.synchronize)], traffic=traffic)
