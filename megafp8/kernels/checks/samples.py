"""Calls that exercise every variant of every operation, for the start-up check and the tests."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from megafp8.arithmetic import round_up
from megafp8.kernels.arguments import Arguments
from megafp8.kernels.checks.grouped_samples import GroupedSamples
from megafp8.kernels.definitions import casts, state
from megafp8.kernels.definitions.adam import AdamStep
from megafp8.kernels.definitions.prologues import ACTIVATIONS
from megafp8.kernels.definitions.sinks import Sink
from megafp8.kernels.fp8_tensor import E4M3, E5M2, GROUP, Fp8Tensor

FP32, BF16 = torch.float32, torch.bfloat16
CPU = torch.device("cpu")
KEY = 0x6A09E667F3BCC908
EPS = 1e-5  # Of the norms.
Calls = Iterator[Arguments]


class SampleCalls(GroupedSamples):
    """Each method yields arguments, on the CPU, for the operation of its name.

    Matrices are about `rows` by `columns`. With a `margin`, each lies that many elements inside a wider one.
    """

    def __init__(self, dtype: torch.dtype, rows: int, columns: int, margin: int = 0) -> None:
        self.dtype, self.rows, self.columns, self.margin = dtype, rows, columns, margin
        self.generator = torch.Generator().manual_seed(rows * columns)

    def normal(self, *shape: int, dtype: torch.dtype | None = None, spread: float = 1.0) -> Tensor:
        wider = torch.randn(*shape[:-1], shape[-1] + 2 * self.margin, generator=self.generator, dtype=FP32) * spread
        return wider.to(dtype or self.dtype)[..., self.margin : self.margin + shape[-1]]

    def matrix(self, dtype: torch.dtype | None = None, spread: float = 1.0) -> Tensor:
        return self.normal(self.rows, self.columns, dtype=dtype, spread=spread)

    def uneven(self, rows: int, columns: int) -> Tensor:
        """A matrix whose blocks differ in size, so that a scale read from the wrong place shows."""
        x = self.normal(rows, columns)
        x *= 1 + torch.arange(rows).unsqueeze(1) % 5 + torch.arange(rows).unsqueeze(1) // GROUP * 3
        return x.mul_(1 + torch.arange(columns) // GROUP % 3)

    def fp8(self, rows: int, columns: int, format: torch.dtype, block_rows: int) -> Fp8Tensor:
        x = self.uneven(rows, columns)
        if block_rows:
            cast = Fp8Tensor.empty(rows, columns, block_rows, CPU)
            casts.quantize_blocks(x, cast, transposed=None)
            return cast
        cast = Fp8Tensor(torch.empty(rows, columns, dtype=format), _number(0))
        casts.quantize(x, _number(50), cast.scales, cast.data, transposed=None, amax_out=None)
        return cast

    def room(self, rows: int, columns: int, block_rows: int = 1) -> Fp8Tensor:
        scales = Fp8Tensor.empty(rows, columns, block_rows, CPU).scales.zero_()
        return Fp8Tensor(self.normal(rows, columns, dtype=E4M3), scales, block_rows)

    def sinks(self, columns: int) -> list[Sink]:
        """Stored and measured; one cast with one scale; both with one scale; and the same two with groups."""
        rows = self.rows

        def one_scale(rows: int, columns: int, format: torch.dtype) -> Fp8Tensor:
            return Fp8Tensor(self.normal(rows, columns, dtype=format), _number(0))

        return [
            Sink(out=self.normal(rows, columns), amax_out=_number(0.5)),
            Sink(amax_out=_number(0), amax=_number(3), cast=one_scale(rows, columns, E4M3)),
            Sink(
                amax_out=_number(0),
                amax=_number(3),
                cast=one_scale(rows, columns, E5M2),
                transposed=one_scale(columns, rows, E5M2),
            ),
            Sink(cast=self.room(rows, columns)),
            Sink(out=self.normal(rows, columns), cast=self.room(rows, columns), transposed=self.room(columns, rows)),
        ]

    def saved(self, x: Tensor) -> Fp8Tensor:
        """`x` as the forward pass saves it."""
        room = self.room(len(x), x.shape[1])
        casts.quantize_blocks(x, room, transposed=None)
        return room

    def amax(self) -> Calls:
        yield self.matrix(), _number(0)

    def quantize(self) -> Calls:
        for format, plain, turned in (E4M3, True, False), (E5M2, True, True), (E4M3, False, True):
            data = self.matrix(format) if plain else None
            transposed = self.normal(self.columns, self.rows, dtype=format) if turned else None
            amax, scale = _number(2.5), _number(0)
            amax_out = _number(0) if plain else None
            yield self.matrix(), amax, scale, data, transposed, amax_out

    def transpose(self) -> Calls:
        yield self.matrix(E4M3), self.normal(self.columns, self.rows, dtype=E4M3)

    def quantize_blocks(self) -> Calls:
        for plain, turned in (1, 0), (0, 1), (GROUP, GROUP), (1, 1):
            out = self.room(self.rows, self.columns, plain) if plain else None
            transposed = self.room(self.columns, self.rows, turned) if turned else None
            yield self.uneven(self.rows, self.columns), out, transposed

    def dequantize(self) -> Calls:
        for format, block_rows in (E5M2, 0), (E4M3, 1), (E4M3, GROUP):
            yield self.fp8(self.rows, self.columns, format, block_rows), self.matrix()

    def gemm(self) -> Calls:
        """As a layer's three products: the output with a bias, the input's gradient, and the weight's, accumulated."""
        m, n, k = self.rows, self.rows + 8, self.columns
        yield self.matrix(), self.normal(n, k), self.normal(m, n).contiguous(), self.normal(n), False
        yield self.matrix(), self.normal(k, n).t(), self.normal(m, n).contiguous(), None, False
        for dtype in FP32, BF16:
            yield self.normal(k, m).t(), self.normal(k, n).t(), self.normal(m, n, dtype=dtype).contiguous(), None, True

    def gemm_fp8(self, blocks: bool = False) -> Calls:
        """A forward product, with a bias where the type allows one, and a weight's gradient, accumulated."""
        m, k = round_up(self.rows, 16), round_up(self.columns, 16)
        n = m + GROUP
        activation_blocks = 1 if blocks else 0
        weight_blocks = GROUP if blocks else 0
        a, b = self.fp8(m, k, E4M3, activation_blocks), self.fp8(n, k, E4M3, weight_blocks)
        bias = None if self.dtype == FP32 else self.normal(n, spread=300).clone()
        accumulate, fast = False, not blocks
        yield a, b, self.normal(m, n).contiguous(), bias, accumulate, fast
        a, b = self.fp8(m, k, E5M2, activation_blocks), self.fp8(n, k, E4M3, activation_blocks)
        bias, accumulate, fast = None, True, False
        yield a, b, self.normal(m, n, spread=300).contiguous(), bias, accumulate, fast

    def gemm_fp8_blocks(self) -> Calls:
        return self.gemm_fp8(blocks=True)

    def norm_forward(self) -> Calls:
        """In turn: alone, with the residual addition and the saved copy, and from such a copy."""
        turns = itertools.cycle(["alone", "fused", "from saved"])
        for centred in False, True:
            for sink, turn in zip(self.sinks(self.columns), turns, strict=False):
                x = self.uneven(self.rows, self.columns).add_(0.5)
                gain = self.normal(self.columns)
                bias = self.normal(self.columns) if centred else None
                branch = self.matrix() if turn == "fused" else None
                saved = self.room(self.rows, self.columns) if turn == "fused" else None
                source = self.saved(x) if turn == "from saved" else x
                gain_offset = 1.0 if centred else 0.0
                yield source, branch, gain, bias, gain_offset, EPS, sink, saved

    def norm_backward(self) -> Calls:
        for centred, from_saved in itertools.product([False, True], repeat=2):
            grad = self.matrix()
            gain = self.normal(self.columns)
            residual_grad = None if centred else self.matrix()
            gain_grad = self.normal(self.columns, dtype=FP32)
            bias_grad = self.normal(self.columns, dtype=FP32) if centred else None
            x = self.matrix().add_(0.5)
            x_grad = self.matrix() if centred else grad
            source = self.saved(x) if from_saved else x
            amax_out = _number(0) if from_saved else None
            gain_offset = 1.0 if centred else 0.0
            yield grad, source, gain, gain_offset, EPS, residual_grad, x_grad, gain_grad, bias_grad, amax_out

    def activation_input(self, kind: str, width: int, sink: Sink) -> Tensor:
        """Far in GELU's tail even the definition keeps no digit, and a short group there would scale that noise up."""
        by_groups = sink.cast is not None and sink.amax is None
        return self.normal(self.rows, width * (2 if kind == "swiglu" else 1), spread=1 if by_groups else 2)

    def activation_cases(self) -> Iterator[tuple[str, int, int]]:
        """A kind, the activation's width, and an index of `sinks`. SwiGLU meets every sink, and the rest share them."""
        whole_groups = round_up(self.columns, GROUP)
        for index in range(5):
            yield "swiglu", self.columns if index < 3 else whole_groups, index
        ungated = itertools.cycle(kind for kind in ACTIVATIONS if kind != "swiglu")
        for index, kind in zip([0, 1, 2, 3, 4, 0], ungated, strict=False):
            yield kind, self.columns, index

    def activation_forward(self) -> Calls:
        for kind, width, index in self.activation_cases():
            sink = self.sinks(width)[index]
            x = self.activation_input(kind, width, sink)
            saves = index > 0 and (kind != "swiglu" or width % GROUP == 0)
            yield x, kind, sink, self.room(len(x), x.shape[1]) if saves else None

    def activation_backward(self) -> Calls:
        for kind, width, index in self.activation_cases():
            activated, grad = self.sinks(width)[index], self.normal(self.rows, width)
            x = self.activation_input(kind, width, activated)
            sink = self.sinks(x.shape[1])[index]
            if index == 0:
                yield grad, x, kind, sink._replace(out=x), activated
            else:
                activated = Sink(amax=activated.amax, transposed=activated.transposed) if index % 2 == 0 else Sink()
                yield grad, self.saved(x), kind, sink, activated

    def rope_settings(self, head_size: int) -> list[tuple[Tensor, int, bool]]:
        """A table, the head's size and whether pairs are neighbours: for whole heads, and for half of each."""
        half = max(2, head_size // 4 * 2)
        cases = (False, head_size), (True, head_size), (False, half), (True, half)
        return [(self.normal(max(1, self.rows // 3), turned, dtype=FP32), head_size, each) for each, turned in cases]

    def rope(self) -> Calls:
        head_size = self.columns + self.columns % 2
        for settings in self.rope_settings(head_size):
            yield self.normal(self.rows, 2 * head_size), *settings

    def qkv_gradient(self) -> Calls:
        head_size = min(96, self.columns + self.columns % 2)  # Which tiles of 128 cut through.
        widths = [heads * head_size * max(1, self.columns // 384) for heads in (2, 1, 1)]
        cases = [*self.rope_settings(head_size), (None, head_size, False)]
        for settings, sink in zip(cases, reversed(self.sinks(sum(widths))), strict=True):
            yield *(self.normal(self.rows, width) for width in widths), *settings, sink

    def dropout(self) -> Calls:
        x = self.matrix()
        token_ids = torch.randint(-(2**62), 2**62, (self.rows,), generator=self.generator)
        yield self.matrix(), self.normal(self.columns), self.matrix(), 0.1, KEY, token_ids, self.matrix()
        yield x, None, None, 0.7, KEY, token_ids, x
        yield x, None, self.matrix(), 0.0, KEY, token_ids, x

    def column_sums(self) -> Calls:
        yield self.matrix(), self.normal(self.columns, dtype=FP32)

    def indices(self, *shape: int, count: int) -> Tensor:
        """Into so many things. About one in five stands for nothing, from either side."""
        margin = 1 + count // 8
        return torch.randint(-margin, count + margin, shape, generator=self.generator, dtype=torch.int32)

    def logits(self, experts: int) -> Tensor:
        """In eighths, so that many are tied, and the rest too far apart for a score's last bit to change a choice."""
        return self.normal(self.rows, experts, dtype=FP32, spread=12).round_().div_(8)

    def route(self) -> Calls:
        """Each score; a bias and groups; more experts than a warp has lanes; and logits that are not finite."""
        for score, experts, k, groups, kept, by_scores, normalised in (
            ("softmax", 8, 2, 1, 1, False, True),
            ("softmax", 70, 7, 7, 3, False, False),
            ("sigmoid", 160, 8, 8, 4, True, True),
            ("sqrtsoftplus", 5, 1, 1, 1, True, False),
            ("sigmoid", 3, 3, 1, 1, False, True),
        ):
            logits, bias = self.logits(experts), self.normal(experts, dtype=FP32, spread=0.3) if by_scores else None
            if experts == 3:
                logits[::3, 0], logits[::2, 1], logits[::5, 2] = torch.nan, torch.inf, -torch.inf
            chosen, weights = self.indices(self.rows, k, count=9), self.normal(self.rows, k, dtype=FP32)
            counts = self.indices(experts, count=9), self.indices(self.rows // 5 + 2, experts, count=9)
            rule = score, by_scores, groups, kept, normalised, 2.5
            yield logits, bias, *rule, 3, 5, chosen, weights, *(counts if k > 1 else (None, None))

    def route_backward(self) -> Calls:
        for score, experts, k, normalised, losses in (
            ("softmax", 8, 2, True, 1),
            ("softmax", 70, 7, False, None),
            ("sigmoid", 160, 8, True, 3),
            ("sqrtsoftplus", 5, 2, True, 2),
            ("sqrtsoftplus", 5, 1, False, 0),
        ):
            logits, weights_grad = self.logits(experts), self.normal(self.rows, k, dtype=FP32)
            chosen = self.logits(experts).topk(k).indices.int()
            prices = self.normal(self.rows // 5 + 2, losses * experts, dtype=FP32).abs_() if losses else None
            factors = terms = None
            if losses is not None:
                factors, terms = self.normal(losses + 1, dtype=FP32), self.normal(self.rows, losses + 1, dtype=FP32)
            grad = self.normal(self.rows, experts)
            yield logits, chosen, weights_grad, score, normalised, 2.5, 3, 5, prices, factors, grad, terms

    def sinkhorn(self) -> Calls:
        """Some experts are far more wanted than others, so that the bias is large beside its rounding errors."""
        for experts in (4, 70) if self.rows else ():
            logits = self.normal(self.rows, experts, dtype=FP32).add_(torch.linspace(0, 3, experts))
            yield logits, self.normal(experts, dtype=FP32)

    def sort_pairs(self) -> Calls:
        """With and without padding; more experts than pairs; one expert that gets all; and pairs for many blocks."""
        cases = (3, 5, 16, False), (2, 300, 0, False), (1, 4, GROUP, True), (40, 37, 16, False)
        for k, experts, alignment, favoured in cases:
            chosen = self.indices(self.rows, k, count=experts)
            if favoured:
                chosen.fill_(2)
            rows = round_up(chosen.numel() + experts * alignment + 3, max(1, alignment))
            outputs = [self.indices(*shape, count=9) for shape in ([experts], [experts], [self.rows, k], [rows])]
            if self.rows:
                yield chosen, alignment, *outputs

    def permute(self) -> Calls:
        tokens = self.rows // 2 + 1
        for sink, k in zip(self.sinks(self.columns), (3, 1, 2, 8, 3), strict=True):
            weights = self.normal(tokens * k, dtype=FP32) if sink.transposed else None
            yield self.uneven(tokens, self.columns), self.indices(self.rows, count=tokens * k), k, weights, sink

    def gather_rows(self) -> Calls:
        for dtype in self.dtype, E4M3:
            x = self.normal(self.rows + 2, self.columns, dtype=dtype)
            yield x, self.indices(self.rows, count=len(x)), self.matrix(dtype)

    def combine(self) -> Calls:
        x, base = self.normal(self.rows + 2, self.columns), self.matrix()
        weights = self.normal(self.rows, 3, dtype=FP32)
        yield x, self.indices(self.rows, 3, count=len(x)), weights, None, self.matrix()
        yield x, self.indices(self.rows, 10, count=len(x)), None, base, base
        yield x, self.indices(self.rows, 3, count=len(x)), weights, self.matrix(), self.matrix()

    def combine_backward(self) -> Calls:
        x = self.uneven(self.rows, self.columns)
        for source, k in (x, 3), (self.saved(x), 10):
            places = self.indices(self.rows, k, count=len(x))
            yield self.matrix(), source, places, self.normal(self.rows, k, dtype=FP32)

    def targets(self) -> Tensor:
        return torch.randint(-3, self.columns + 3, (self.rows,), generator=self.generator)

    def loss_statistics(self) -> Calls:
        yield self.matrix(spread=4), self.targets(), self.normal(3, self.rows, dtype=FP32)

    def loss_gradient(self) -> Calls:
        logits = self.matrix(spread=4)
        maxima, sums = logits.float().amax(dim=1), self.normal(self.rows, dtype=FP32).abs() + 2
        yield logits, self.targets(), maxima, sums, self.normal(self.rows, dtype=FP32)

    def sum_squares(self) -> Calls:
        yield self.normal(self.rows * self.columns), torch.ones(1, dtype=torch.float64)

    def sum_shards(self) -> Calls:
        for dtype in dict.fromkeys([BF16, self.dtype]):
            yield self.normal(5, self.rows * self.columns, dtype=dtype), self.normal(self.rows * self.columns)

    def add_stochastically(self) -> Calls:
        yield self.normal(self.rows * self.columns, dtype=FP32), self.normal(self.rows * self.columns, dtype=BF16), KEY

    def moment(self, count: int, dtype: torch.dtype) -> state.Moment:
        scales = torch.zeros(count // GROUP, 2) if dtype.itemsize == 1 else None
        return state.Moment(self.normal(count, dtype=dtype), scales)

    def adam(self) -> Calls:
        count = round_up(self.rows * self.columns, GROUP)
        step = AdamStep(
            grad_scale=0.7, beta1=0.9, beta2=0.95, eps=1e-8, step_size=0.01, root_correction=1.3, decay=0.999
        )
        for grad_type, first_type, second_type in (FP32, FP32, FP32), (BF16, BF16, BF16), (BF16, E4M3, torch.uint8):
            weights = self.normal(count)
            extra = None
            if self.dtype != FP32:
                extra = self.normal(count, dtype=torch.int16 if self.dtype == BF16 else FP32)
            state.split_master(self.normal(count, dtype=FP32), weights, extra)
            first, second = self.moment(count, first_type), self.moment(count, second_type)
            grads = self.normal(count, dtype=grad_type)
            # Like signs, since a sum that cancels would make a group's range, and so all its codes, ill-conditioned.
            state.encode_first_moment(self.normal(count, dtype=FP32).copysign(grads.float()), first)
            state.encode_second_moment(self.normal(count, dtype=FP32).square(), second, key=0, offset=0)
            yield weights, extra, grads, first, second, step, KEY, 5 * GROUP


def _number(value: float) -> Tensor:
    return torch.full((1,), value, dtype=FP32)
