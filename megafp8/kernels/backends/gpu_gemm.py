"""Matrix products on a GPU through PyTorch: the 16-bit ones, and the FP8 ones wherever our own cuBLASLt call is not."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.kernels.arguments import Kernel, misalignment
from megafp8.kernels.fp8_tensor import Fp8Tensor

FP32, BF16 = torch.float32, torch.bfloat16


class GpuGemm:
    def __init__(self, device: torch.device, dequantize: Kernel) -> None:
        self.dequantize = dequantize
        self.adds_in_place = _adds_in_place(device)

    def gemm(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
        """A 16-bit product reaches an FP32 `out` without being rounded to 16 bits."""
        if a.dtype == out.dtype and bias is None:
            out.addmm_(a, b.t(), beta=int(accumulate))
        elif a.dtype == out.dtype and bias is not None and not accumulate:
            torch.addmm(bias, a, b.t(), out=out)
        elif out.dtype == FP32 and bias is None and not accumulate:
            torch.mm(a, b.t(), FP32, out=out)
        elif out.dtype == FP32 and bias is None and self.adds_in_place:
            torch.addmm(out, a, b.t(), FP32, out=out)
        else:
            _finish(a @ b.t() if a.dtype == FP32 else torch.mm(a, b.t(), FP32), out, bias, accumulate)

    def decoded(
        self, a: Fp8Tensor, b: Fp8Tensor, out: Tensor, bias: Tensor | None, accumulate: bool, fast: bool
    ) -> None:
        """`gemm_fp8` in BF16, for scales that the card's tensor cores do not take."""
        left, right = (torch.empty_like(x.data, dtype=BF16) for x in (a, b))
        self.dequantize(a, left)
        self.dequantize(b, right)
        self.gemm(left, right, out, bias, accumulate)


def keep_sums_in_fp32() -> None:
    """By default PyTorch lets cuBLAS hold the parts of a split sum in a 16-bit output's type. This is process-wide."""
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


def scaled_mm(a: Fp8Tensor, b: Fp8Tensor, out: Tensor, bias: Tensor | None, accumulate: bool, fast: bool) -> None:
    """`gemm_fp8` with one scale each. PyTorch cannot accumulate, so that takes an FP32 temporary."""
    scale_a, scale_b = (x.scales.clone() if misalignment(x.scales) else x.scales for x in (a, b))
    operands = a.data, b.data.t(), scale_a, scale_b
    if accumulate:
        _finish(torch._scaled_mm(*operands, out_dtype=FP32, use_fast_accum=fast), out, bias, accumulate)
    else:
        torch._scaled_mm(*operands, bias=bias, out_dtype=out.dtype, use_fast_accum=fast, out=out)


def scaled_mm_blocks(
    a: Fp8Tensor, b: Fp8Tensor, out: Tensor, bias: Tensor | None, accumulate: bool, fast: bool
) -> None:
    """`gemm_fp8` with block scales. `torch._scaled_mm` would misread them unless K is a multiple of 512."""
    operands = a.data, b.data.t(), *_block_scales(a), *_block_scales(b)
    if accumulate:
        _finish(F.scaled_mm(*operands, output_dtype=FP32), out, bias, accumulate)
    else:
        out.copy_(F.scaled_mm(*operands, bias=bias, output_dtype=out.dtype))


def _block_scales(x: Fp8Tensor) -> tuple[Tensor, F.ScalingType]:
    """The same memory as the column-major matrix that PyTorch asks for, with its padding."""
    rows, columns = x.scales.shape
    if x.block_rows == 1:
        return x.scales.as_strided((rows, columns), (1, rows)), F.ScalingType.BlockWise1x128
    padded = round_up(columns, 4)
    return x.scales.as_strided((padded, rows), (1, padded)), F.ScalingType.BlockWise128x128


def _finish(product: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
    """Round the FP32 `product` into `out`, once."""
    if bias is not None:
        product += bias
    if accumulate:
        out.add_(product)
    else:
        out.copy_(product)


def _adds_in_place(device: torch.device) -> bool:
    """Some versions of PyTorch give a 16-bit product in FP32, but refuse to add it to an FP32 matrix."""
    x, total = torch.zeros(16, 16, dtype=BF16, device=device), torch.zeros(16, 16, dtype=FP32, device=device)
    try:
        torch.addmm(total, x, x, FP32, out=total)
    except RuntimeError:
        return False
    return True
