"""Run a kernel and its definition on copies of the same arguments, and say how they differ.

Some operations must match bit for bit. The others may be off by a small `error`, relative to the output's amax. Where
the output has 16 or 8 bits, so small an error can still tip a rounding the other way. So a few values may be further
off, but by no more than the distance to their neighbour in that type.
"""

import torch
from torch import Tensor

from megafp8.kernels.arguments import Arguments, Kernel, map_tensors, tensors_in
from megafp8.kernels.definitions.state import join_master

# These round exactly as their definitions do. The others sum in another order, or have their own exponential.
EXACT = {"amax", "quantize", "transpose", "quantize_blocks", "dequantize", "rope", "dropout"}
EXACT |= {"qkv_gradient", "sum_shards", "add_stochastically", "sort_pairs", "permute", "gather_rows", "combine"}
EXACT |= {"amax_stacked", "quantize_stacked", "quantize_blocks_stacked", "transpose_stacked"}
# These round their result to the type of the argument at this place, before they take its amax or its groups' scales.
ROUNDED_LIKE = {"norm_forward": 2, "norm_backward": 0, "activation_forward": 0, "activation_backward": 0}
FP32_ERROR = 4e-6  # Relative to a tensor's amax.
MAX_TIPPED = 0.02  # The share of values that such an error may tip to a neighbour. Truncation would tip half.


def copied(arguments: Arguments, device: torch.device) -> Arguments:
    """A copy on `device` with the same strides, offsets and sharing, and with whatever lies between the rows."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(x: Tensor) -> Tensor:
        source = x.untyped_storage()
        if source.data_ptr() not in storages:
            storages[source.data_ptr()] = _whole(x).view(torch.uint8).to(device, copy=True).untyped_storage()
        empty = torch.empty(0, dtype=x.dtype, device=device)
        return empty.set_(storages[source.data_ptr()], x.storage_offset(), x.shape, x.stride())

    return map_tensors(copy, arguments)


def mismatch(
    kernel: Kernel, definition: Kernel, arguments: Arguments, device: torch.device, error: float = FP32_ERROR
) -> str:
    """Empty if they agree. The definition runs on the CPU, so that it shares no fault with the device."""
    name = definition.__name__
    cpu = torch.device("cpu")
    got, want = copied(arguments, device), copied(arguments, cpu)
    kernel(*got)
    definition(*want)
    got = got if device == cpu else copied(got, cpu)
    if name == "adam":  # A remainder means nothing without its weight.
        got, want = _with_masters(got), _with_masters(want)
    for index, (found, wanted) in enumerate(zip(tensors_in(got), tensors_in(want), strict=True)):
        # Whole storages, so that a stray write beside a view shows too.
        pair = _whole(found), _whole(wanted)
        if torch.equal(*(x.view(torch.uint8) for x in pair)):
            continue
        is_amax = wanted.dtype == torch.float32 and (wanted.shape == (1,) or wanted.dim() == 2)
        precision = arguments[ROUNDED_LIKE[name]].dtype if name in ROUNDED_LIKE and is_amax else wanted.dtype
        is_exact = name in EXACT or wanted.dtype == torch.int32  # Indices and counts have no neighbours.
        if wrong := _count_wrong(*pair, precision, 0.0 if is_exact else error):
            return f"{wrong} values differ in tensor {index + 1} of the call, {found.dtype} {list(found.shape)}"
    return ""


def _with_masters(arguments: Arguments) -> Arguments:
    """The arguments of `adam`, with the FP32 masters in place of `extra`."""
    weights, extra, *rest = arguments
    return weights, join_master(weights, extra), *rest


def _count_wrong(found: Tensor, wanted: Tensor, precision: torch.dtype, error: float) -> int:
    found, wanted = found.double(), wanted.double()
    if not error:
        return int(((found != wanted) & ~(found.isnan() & wanted.isnan())).sum())
    size = wanted.nan_to_num(0, 0, 0).abs()
    # Where neither is finite they agree: the step's guard treats infinity and NaN alike.
    distance = (found - wanted).abs().nan_to_num(torch.inf).where(found.isfinite() | wanted.isfinite(), 0)
    excess = distance - error * size.max()
    if precision.is_floating_point:
        neighbour = size.clamp(min=torch.finfo(precision).tiny) * torch.finfo(precision).eps
    else:
        neighbour = torch.ones_like(size)
    tipped = int((excess > 0).sum())
    if tipped > MAX_TIPPED * len(size) + 2:
        return tipped
    return int((excess > neighbour).sum())


def _whole(x: Tensor) -> Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
