// Matrix products of every stored type. Operands are decoded as they are packed, and results are rounded once.
#pragma once

#include "panels.h"

namespace megafp8::BACKEND {

constexpr Index SLAB = 96;          // Packed rows of `b`, which stay in the second-level cache while `a` streams past.
constexpr Index DEPTH_WORDS = 512;  // Of one pass. Later passes add to FP32 totals in the workspace.
constexpr Index BLOCK = 1152;       // Rows and columns of those totals. Each block packs its operands anew.

struct Product {
  Fp8Tensor a, b;  // Without scales, the data may be of any float type.
  Tensor out, bias;
  bool accumulate;
};

template <bool PAIRS>
struct GemmScratch {
  Panels<PAIRS> a, b;
  Tensor totals, row_scales, column_scales;

  GemmScratch(Arena& arena, Index block, Index pass)
      : a(arena.panels<PAIRS>(block, pass)),
        b(arena.panels<PAIRS>(SLAB, pass)),
        totals(arena.matrix(block / SLAB * block, SLAB)),
        row_scales(arena.matrix(1, block)),
        column_scales(arena.matrix(1, SLAB)) {}
};

// The scale of each of `count` rows from `first`, at `depth`.
inline void read_scales(const Fp8Tensor& x, Index first, Index count, Index depth, const Tensor& out) {
  for (Index row = 0; row < count; ++row)
    out.at<float>(0, row) = x.block_rows ? x.scales.at<float>((first + row) / x.block_rows, depth / GROUP)
                            : x.scales   ? x.scales.at<float>(0, 0)
                                         : 1.0f;
}

template <bool PAIRS>
LOOP void multiply_block(Product p, Index top, Index rows, Index left, Index columns, Index pass,
                         GemmScratch<PAIRS> scratch) {
  const Index whole_depth = p.a.data.columns;
  for (Index start = 0; start < whole_depth; start += pass) {
    const Index depth = lesser(pass, whole_depth - start);
    pack(part(p.a.data, top, rows, start, depth), scratch.a);
    read_scales(p.a, top, rows, start, scratch.row_scales);
    for (Index slab = 0; slab < columns; slab += SLAB) {
      const Index column = left + slab, width = lesser(SLAB, columns - slab);
      pack(part(p.b.data, column, width, start, depth), scratch.b);
      read_scales(p.b, column, width, start, scratch.column_scales);
      const Tensor totals = part(scratch.totals, slab / SLAB * rows, rows, 0, width);
      const Tensor out = part(p.out, top, rows, column, width);
      const float* row_scales = &scratch.row_scales.template at<float>(0, 0);
      const Row column_scales = floats_at(&scratch.column_scales.template at<float>(0, 0));
      const auto total_of = [=](Index row) { return Row{totals.row(row).data, Type::f32}; };
      const auto sum = [=](Index row, Span span, Real sums) {
        sums = sums * (row_scales[row] * load(column_scales, Span{span.start}));
        return start ? sums + load(total_of(row), Span{span.start}) : sums;
      };
      if (start + depth < whole_depth)
        multiply(scratch.a, scratch.b, depth, totals, [=](Index row, Span span, Real sums) {
          store(total_of(row), Span{span.start}, sum(row, span, sums));
        });
      else
        multiply(scratch.a, scratch.b, depth, out, [=](Index row, Span span, Real sums) {
          Real value = sum(row, span, sums);
          if (p.accumulate) value += load(out.row(row), span);
          if (p.bias) value += load(p.bias.row(), span + column);
          store(out.row(row), span, value);
        });
    }
  }
}

// Each thread takes a stretch of the output's longer side, and its own part of the workspace.
template <bool PAIRS>
void run_product(const Context& context, Product p) {
  const Index rows = p.out.rows, columns = p.out.columns, depth = p.a.data.columns;
  const Index pass = p.a.block_rows ? GROUP : DEPTH_WORDS * Panels<PAIRS>::PER_WORD;
  const auto bytes_for = [&](Index block) {
    Arena counter;
    GemmScratch<PAIRS>(counter, block, pass);
    return counter.used;
  };
  const Index work = rows * columns * depth / 16, units = pieces(greater(rows, columns), LANES);
  const Index most = lesser<Index>(context.threads, context.workspace_bytes / bytes_for(SLAB));
  const Index shares = greater<Index>(1, lesser(lesser(most, units), work / THREAD_ELEMENTS));
  Index block = BLOCK;
  while (shares * bytes_for(block) > context.workspace_bytes) block -= SLAB;
  in_parallel(context, shares, THREAD_ELEMENTS, [=, bytes = bytes_for(block)](Index first, Index last) {
    Arena arena{context.workspace + first * bytes};
    const GemmScratch<PAIRS> scratch(arena, block, pass);
    const Index begin = units * first / shares * LANES, end = units * last / shares * LANES;
    const bool by_rows = rows >= columns;
    const Index bottom = by_rows ? lesser(rows, end) : rows, right = by_rows ? columns : lesser(columns, end);
    for (Index top = by_rows ? begin : 0; top < bottom; top += block)
      for (Index left = by_rows ? 0 : begin; left < right; left += block)
        multiply_block(p, top, lesser(block, bottom - top), left, lesser(block, right - left), pass, scratch);
  });
}

void gemm_fp8(const Context& context, Fp8Tensor a, Fp8Tensor b, Tensor out, Tensor bias, bool accumulate, bool) {
  const Product product{a, b, out, bias, accumulate};
  takes_pairs(context, a.data.type) ? run_product<true>(context, product) : run_product<false>(context, product);
}

void gemm(const Context& context, Tensor a, Tensor b, Tensor out, Tensor bias, bool accumulate) {
  gemm_fp8(context, {a, {}}, {b, {}}, out, bias, accumulate, false);
}

}  // namespace megafp8::BACKEND
