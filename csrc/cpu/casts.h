// Casts to and from FP8, and the transpose of their bytes.
#pragma once

#include "loops.h"

namespace megafp8::BACKEND {

typedef uint8_t Sixteen __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Sixteen{__VA_ARGS__})
#endif

// Interleaving each row with the one eight below it, four times over, transposes 16 rows of 16.
INLINE void transpose_square(const char* from, Index from_stride, char* to, Index to_stride) {
  Sixteen rows[16], next[16];
  for (int row = 0; row < 16; ++row) memcpy(&rows[row], from + row * from_stride, 16);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    for (int i = 0; i < 8; ++i) {
      next[2 * i] = SHUFFLE(rows[i], rows[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      next[2 * i + 1] = SHUFFLE(rows[i], rows[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    for (int row = 0; row < 16; ++row) rows[row] = next[row];
  }
  for (int row = 0; row < 16; ++row) memcpy(to + row * to_stride, &rows[row], 16);
}

// Up to 128 rows by 128 columns of a matrix.
struct Tile {
  Index top, left;
  int rows, columns;

  // Write the tile's bytes, which start at `from`, to their place in the transposed matrix `out`.
  __attribute__((noinline)) void transpose(const char* from, Index from_stride, const Tensor& out) const {
    char* to = out.row(left).data + top;
    const Index to_stride = out.row_bytes;
    const int whole_rows = rows & ~15, whole_columns = columns & ~15;
    for (int column = 0; column < whole_columns; column += 16)
      for (int row = 0; row < whole_rows; row += 16)
        transpose_square(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride);
    for (int column = 0; column < columns; ++column)
      for (int row = column < whole_columns ? whole_rows : 0; row < rows; ++row)
        to[column * to_stride + row] = from[row * from_stride + column];
  }

  // Call `function(row, span)`, both counted from the matrix's corner.
  template <class Function>
  INLINE void each(Function function) const {
    for (Index row = top; row < top + rows; ++row)
      each_span(left, left + columns, [&](Span span) { function(row, span); });
  }
};

template <class Function>
void each_tile(const Context& context, const Tensor& x, Function function) {
  const Index rows = x.rows, columns = x.columns, across = pieces(columns, GROUP);
  in_parallel(context, pieces(rows, GROUP) * across, GROUP * GROUP, [=](Index begin, Index end) {
    for (Index index = begin; index < end; ++index) {
      const Index top = index / across * GROUP, left = index % across * GROUP;
      function(Tile{top, left, int(lesser<Index>(GROUP, rows - top)), int(lesser<Index>(GROUP, columns - left))});
    }
  });
}

// A tile's FP8 data, on its way to being transposed.
struct Staged {
  alignas(64) char data[GROUP][GROUP];

  INLINE void put(const Tile& tile, Index row, Span span, Bytes x) {
    memcpy(&data[row - tile.top][span.start - tile.left], &x, LANES);
  }
};

void amax(const Context& context, Tensor x, Tensor amax_out) {
  in_parallel(context, x.rows, x.columns / 4, [=](Index begin, Index end) {
    RunningAmax found;
    for (Index row = begin; row < end; ++row)
      each_span(0, x.columns, [&](Span span) { found.add(load(x.row(row), span)); });
    found.raise(amax_out);
  });
}

void quantize(const Context& context, Tensor x, Tensor amax, Tensor scale, Tensor data, Tensor transposed,
              Tensor amax_out) {
  const Type format = data ? data.type : transposed.type;
  const float multiplier = start_cast(amax, scale, format);
  const auto cast = [=](Index row, Span span, RunningAmax& found) {
    const Real value = load(x.row(row), span);
    const Bytes result = to_fp8(value * multiplier, format);
    found.add(value);
    if (data) store_raw(data.row(row), span, result);
    return result;
  };
  if (!transposed) {
    return in_parallel(context, x.rows, x.columns, [=](Index begin, Index end) {
      RunningAmax found;
      for (Index row = begin; row < end; ++row) each_span(0, x.columns, [&](Span span) { cast(row, span, found); });
      found.raise(amax_out);
    });
  }
  each_tile(context, x, [=](Tile tile) {
    RunningAmax found;
    Staged staged;
    tile.each([&](Index row, Span span) { staged.put(tile, row, span, cast(row, span, found)); });
    tile.transpose(staged.data[0], GROUP, transposed);
    found.raise(amax_out);
  });
}

void transpose(const Context& context, Tensor data, Tensor out) {
  each_tile(context, data,
            [=](Tile tile) { tile.transpose(data.row(tile.top).data + tile.left, data.row_bytes, out); });
}

// Cast a block that has one scale. Here and below, `x(row, span)` gives the matrix's values.
template <class Matrix>
INLINE void quantize_block(Matrix x, const Fp8Tensor& out, const Tile& block) {
  RunningAmax found;
  block.each([&](Index row, Span span) { found.add(x(row, span)); });
  const Real multiplier = multiplier_for(as_real(group_maximum(found.seen)), Type::e4m3);
  out.scales.at<float>(out.block_rows == 1 ? block.top : block.top / GROUP, block.left / GROUP) = 1.0f / multiplier[0];
  block.each(
      [&](Index row, Span span) { store_raw(out.data.row(row), span, to_fp8(x(row, span) * multiplier, Type::e4m3)); });
}

template <class Matrix>
INLINE void quantize_transposed(Matrix x, const Fp8Tensor& out, const Tile& tile) {
  RunningAmax found[GROUP / LANES];
  const auto slot = [&](Span span) { return uint64_t(span.start - tile.left) / LANES; };
  tile.each([&](Index row, Span span) { found[slot(span)].add(x(row, span)); });
  RunningAmax whole;
  for (const RunningAmax& part : found) whole.add(as_real(part.seen));
  Real multipliers[GROUP / LANES];
  for (int i = 0; i < GROUP / LANES; ++i)
    multipliers[i] =
        multiplier_for(as_real(out.block_rows == 1 ? found[i].seen : group_maximum(whole.seen)), Type::e4m3);
  for (int i = 0; i < tile.columns; i += out.block_rows)
    out.scales.at<float>((tile.left + i) / out.block_rows, tile.top / GROUP) = 1.0f / multipliers[i / LANES][i % LANES];
  Staged staged;
  tile.each([&](Index row, Span span) {
    staged.put(tile, row, span, to_fp8(x(row, span) * multipliers[slot(span)], Type::e4m3));
  });
  tile.transpose(staged.data[0], GROUP, out.data);
}

INLINE auto values_in(const Tensor& x) {
  return [x](Index row, Span span) { return load(x.row(row), span); };
}

// Cast one row, with a scale for each of its groups.
INLINE void quantize_row(const Tensor& x, const Fp8Tensor& out, Index row) {
  for (Index left = 0; left < x.columns; left += GROUP)
    quantize_block(values_in(x), out, {row, left, 1, int(lesser<Index>(GROUP, x.columns - left))});
}

void quantize_blocks(const Context& context, Tensor x, Fp8Tensor out, Fp8Tensor transposed) {
  if (out.block_rows == 1) {
    in_parallel(context, x.rows, x.columns, [=](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) quantize_row(x, out, row);
    });
    if (!transposed) return;
  }
  each_tile(context, x, [=](Tile tile) {
    if (out.block_rows == GROUP) quantize_block(values_in(x), out, tile);
    if (transposed) quantize_transposed(values_in(x), transposed, tile);
  });
}

void dequantize(const Context& context, Fp8Tensor x, Tensor out) {
  const Index width = x.block_rows ? GROUP : out.columns;
  in_parallel(context, out.rows, out.columns, [=](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      for (Index left = 0; left < out.columns; left += width) {
        const float scale = x.scales.at<float>(x.block_rows == 1 ? row : x.block_rows ? row / GROUP : 0, left / GROUP);
        each_span(left, lesser(out.columns, left + width),
                  [&](Span span) { store(out.row(row), span, load_fp8(x.data.row(row), span) * scale); });
      }
    }
  });
}

}  // namespace megafp8::BACKEND
