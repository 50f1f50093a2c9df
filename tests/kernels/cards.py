"""The CUDA backend on CPU tensors: the shipped kernels on the simulator, and stand-ins for PyTorch's GPU-only GEMMs."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from megafp8.kernels import _native
from megafp8.kernels.backends import discovery
from tests.kernels.toolchain import PLAIN, counter, simulator

CPU, aten = torch.device("cpu"), torch.ops.aten
HOPPER, ADA, AMPERE = (9, 0), (8, 9), (8, 0)


class GpuProducts(TorchDispatchMode):
    """The products that PyTorch has only on CUDA, with the layouts that it demands there."""

    def __init__(self, adds_in_place=True):
        super().__init__()
        self.adds_in_place = adds_in_place

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (aten.mm.dtype, aten.mm.dtype_out, aten.addmm.dtype_out):
            *start, a, b, dtype = args
            assert a.dtype == b.dtype and dtype == torch.float32
            if start and not self.adds_in_place:
                raise RuntimeError("self and mat2 must have the same dtype")
            product = sum(start, a.float() @ b.float())
            return kwargs["out"].copy_(product) if "out" in kwargs else product
        if function == aten._scaled_mm_v2.default:
            a, b, [scale_a], [kind_a], _, [scale_b], [kind_b], _, bias, dtype, *_ = args
            product = _decoded(a, scale_a, kind_a) @ _decoded(b.t(), scale_b, kind_b).t()
            assert bias is None or bias.dtype == dtype != torch.float32
            return (product if bias is None else product + bias).to(dtype)
        if function in (aten._grouped_mm.default, aten._scaled_grouped_mm.default):
            return _grouped(function, args, kwargs)
        return function(*args, **kwargs)


def _grouped(function, args, kwargs):
    """PyTorch's own checks run on `meta`. The asserts here are those of its kernel, and its places for the scales."""
    out = function(*[x.to("meta") if isinstance(x, torch.Tensor) else x for x in args], **kwargs)
    out = torch.empty_like(out, device=CPU)
    a, b, *scales, ends = args[:5] if function == aten._scaled_grouped_mm.default else args[:3]
    assert not (a.data_ptr() % 16 or b.data_ptr() % 16) and len(ends) < 1024
    for index, (start, stop) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if b.dim() == 3:
            scale_a, scale_b = (scales[0][start:stop, None], scales[1][index]) if scales else (1, 1)
            out[start:stop] = a[start:stop].float() @ b[index].float() * scale_a * scale_b
            continue
        assert stop > start and (stop - start) * a.itemsize % 16 == 0
        scale_a, scale_b = (x.chunk(len(ends))[index] for x in scales) if scales else (torch.ones(1), 1)
        out[index] = a[:, start:stop].float() @ b[start:stop].float() * scale_a[:, None] * scale_b
    return out


def _decoded(data, scales, kind):
    (rows, depth), blocks = data.shape, -(-data.shape[1] // 128)
    assert data.is_contiguous() and scales.stride() == (1, len(scales))
    if kind == F.ScalingType.BlockWise128x128.value:
        assert scales.shape == (-(-blocks // 4) * 4, -(-rows // 128))
        scales = scales.t().repeat_interleave(128, dim=0)[:rows, :blocks]
    assert scales.shape == (rows, blocks)
    return data.float() * scales.repeat_interleave(128, dim=1)[:, :depth]


@contextmanager
def card(capability=HOPPER, cuda="13.0"):
    """PyTorch describes the CPU as this card."""
    with (
        patch("torch.cuda.get_device_capability", return_value=capability),
        patch("torch.cuda.get_device_name", return_value="simulated"),
        patch("torch.version.cuda", cuda),
        patch.object(discovery, "has_fp8_gemm", lambda _, real=discovery.has_fp8_gemm: real(torch.device("cuda"))),
    ):
        yield


def extension(flags=PLAIN, reverse=False):
    """The native module, with the simulator as its CUDA part. In reverse, the card is also small."""
    library = simulator(flags)
    counter(library, "reversed_order").value = reverse
    counter(library, "multiprocessor_count").value = 2 if reverse else 132
    return SimpleNamespace(**{**vars(_native), "cuda": library.megafp8_cuda_kernels()})


def on_stand_ins(offer, adds_in_place=True):
    def run(*arguments):
        with GpuProducts(adds_in_place):
            offer.kernel(*arguments)

    return offer._replace(kernel=run)


def grouped_offers(capability=HOPPER):
    with card(capability):
        return [on_stand_ins(offer) for offer in discovery.grouped_offers(torch.device("cuda"))]


def gpu_backend(native, norm_backend="native", adds_in_place=True):
    """What the backend offers on the current `card`."""
    room = discovery.WORKSPACE_BYTES
    workspace = torch.empty(room + 512, dtype=torch.uint8)
    workspace = workspace[-workspace.data_ptr() % 512 :][:room]  # As PyTorch aligns a GPU's memory.
    with GpuProducts(adds_in_place), patch.object(discovery, "new_workspace", return_value=workspace):
        backend = discovery.on_gpu(CPU, native, "" if native else discovery.NOT_BUILT, norm_backend)
    ours = ("native", "cuBLASLt")
    return backend._replace(offers=[o if o.source in ours else on_stand_ins(o, adds_in_place) for o in backend.offers])
