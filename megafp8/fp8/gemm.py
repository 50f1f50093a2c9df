"""One entry to both GEMM kernels, which pads FP8 operands to the sizes that tensor cores take."""

import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.kernels import Fp8Tensor, Kernels

ALIGNMENT = 16
Matrix = Tensor | Fp8Tensor


def multiply(
    kernels: Kernels, a: Matrix, b: Matrix, out: Tensor, bias: Tensor | None, accumulate: bool, fast: bool = False
) -> None:
    """`out = a @ b.T + bias`, added to `out` if `accumulate`."""
    if not isinstance(a, Fp8Tensor):
        assert isinstance(b, Tensor)
        kernels.gemm(a, b, out, bias, accumulate)
        return
    assert isinstance(b, Fp8Tensor)
    fast = fast and not a.block_rows
    rows, columns = out.shape
    aligned = not (rows % ALIGNMENT or columns % ALIGNMENT or a.data.shape[1] % ALIGNMENT)
    if aligned and (bias is None or out.dtype != torch.float32):  # cuBLASLt takes only a 16-bit bias.
        kernels.gemm_fp8(a, b, out, bias, accumulate, fast)
        return
    # The padding is zeros, which add nothing. The bias and the old `out` are added afterwards, in FP32.
    padded = out.new_empty((round_up(rows, ALIGNMENT), round_up(columns, ALIGNMENT)), dtype=torch.float32)
    no_bias, no_accumulation = None, False
    kernels.gemm_fp8(_padded(a), _padded(b), padded, no_bias, no_accumulation, fast)
    result = padded[:rows, :columns]
    if bias is not None:
        result += bias
    if accumulate:
        result += out
    out.copy_(result)


def _padded(x: Fp8Tensor) -> Fp8Tensor:
    rows, columns = x.data.shape
    shape = round_up(rows, ALIGNMENT), round_up(columns, ALIGNMENT)
    if shape == (rows, columns):
        return x
    if x.block_rows:
        padded = Fp8Tensor.empty(*shape, x.block_rows, x.data.device)
        padded.scales.fill_(1)
        padded.scales[: len(x.scales)] = x.scales
    else:
        padded = Fp8Tensor(x.data.new_empty(shape), x.scales)
    padded_bytes = padded.data.view(torch.uint8).zero_()
    padded_bytes[:rows, :columns] = x.data.view(torch.uint8)
    return padded
