"""Bring a matrix's singular values near 1, with nothing but products.

A step maps X to `a X + (b A + c A A) X`, where `A = X X'`. That keeps the singular vectors, and takes each singular
value s to `a s + b s^3 + c s^5`. The coefficients are chosen to raise small values quickly, and not to converge.
"""

import math

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from megafp8.config.muon import MuonConfig

Shape = tuple[int, int]
Polynomial = tuple[float, float, float]

LEAST_NORM = 1e-7
_SIMPLE = (3.4445, -4.7750, 2.0315)
COEFFICIENTS: dict[str, list[Polynomial]] = {
    "simple": [_SIMPLE],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "aol": [(4.0098, -7.0585, 2.4635), (3.4585, -5.5479, 2.5959), (2.7573, -3.2939, 1.4254), (2.7215, -3.0494, 1.3169)],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.875, -1.25, 0.375),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "deepseekv4": [*[_SIMPLE] * 8, *[(2.0, -1.5, 0.5)] * 2],
}
_STARTING_OVER = ("quintic", "aol")  # After their last step. The others repeat that one.


def step_flops(shape: Shape) -> int:
    short, long = sorted(shape)
    return 2 * short * short * (2 * long + short)


class NewtonSchulz:
    def __init__(self, config: MuonConfig) -> None:
        self._config = config
        self.dtype = torch.bfloat16 if config.muon_fp32_matmul_prec == "medium" else torch.float32
        table, steps = COEFFICIENTS[config.muon_coefficient_type], range(config.muon_num_ns_steps)
        if config.muon_coefficient_type in _STARTING_OVER:
            self.polynomials = [table[step % len(table)] for step in steps]
        else:
            self.polynomials = [table[min(step, len(table) - 1)] for step in steps]

    def __call__(self, matrices: Tensor, spare: Tensor, grams: Tensor) -> None:
        """Overwrite `[count, rows, columns]` with the updates that they make at a rate of 1.

        The others are flat scratch: `spare` as large as the matrices, and `grams` two squares of the short side each.
        """
        count, rows, columns = matrices.shape
        short, is_tall = min(rows, columns), rows > columns
        gram, polynomial = grams[: 2 * count * short * short].view(2, count, short, short).unbind()
        x, following = matrices, spare[: matrices.numel()].view_as(matrices)
        norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
        x.div_(norms.clamp_(min=LEAST_NORM))
        for step, (a, b, c) in enumerate(self.polynomials, 1):
            scale = self._scale(rows, columns) if step == len(self.polynomials) else 1.0
            # A tall matrix takes the transpose of the whole step, so that A has the short side.
            _product(gram, gram, *((x.mT, x) if is_tall else (x, x.mT)), beta=0.0, alpha=1.0)
            _product(polynomial, gram, gram, gram, beta=b, alpha=c)
            _product(following, x, *((x, polynomial) if is_tall else (polynomial, x)), beta=scale * a, alpha=scale)
            x, following = following, x
        if x is not matrices:
            matrices.copy_(x)

    def _scale(self, rows: int, columns: int) -> float:
        squares = {
            "spectral": max(rows, columns),
            "unit_rms_norm": rows / columns,
            "shape_scaling": max(1, rows / columns),
        }
        return self._config.muon_extra_scale_factor * math.sqrt(squares[self._config.muon_scale_mode])


def _product(out: Tensor, term: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> None:
    """`out = beta * term + alpha * left @ right`, rounded once. At a `beta` of 0, `term` may hold anything."""
    if not (out.is_cpu and out.dtype == torch.bfloat16):
        torch.baddbmm(term, left, right, beta=beta, alpha=alpha, out=out)
        return
    # Most CPUs multiply BF16 very slowly. The copies are a kernel's scratch, which a memory meter leaves out.
    with _disable_current_modes():
        out.copy_(torch.baddbmm(term.float(), left.float(), right.float(), beta=beta, alpha=alpha))
