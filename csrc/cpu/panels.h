// The inner part of a matrix product: operands packed into panels, and the register tile that multiplies them.
//
// A panel holds LANES rows, as one vector of words for each step along the summed axis. A word is one FP32 or, with
// PAIRS, two BF16s that one instruction multiplies and adds. Sums are FP32 either way, and their order depends only on
// the position along that axis, so neither the thread count nor a tensor-parallel split of the output changes a bit.
#pragma once

#include "loops.h"

#define LOOP __attribute__((noinline, flatten))  // Compiled once, with every lambda inlined.
#define UNROLLED _Pragma("GCC unroll 16")

namespace megafp8::BACKEND {

constexpr int TILE_ROWS = greater(4, LANES / 2), TILE_VECTORS = 3;  // Three quarters of the registers hold sums.

template <bool PAIRS>
struct Panels {
  static constexpr int PER_WORD = PAIRS ? 2 : 1, STEP = LANES * PER_WORD;  // Depths are padded with zeros to STEP.

  Bits* data;
  Index stride;

  static Index words(Index depth) { return pieces(depth, STEP) * LANES; }
  // `row` is a multiple of LANES, and `depth` of STEP.
  Panels from(Index row, Index depth) const { return {data + row / LANES * stride + depth / PER_WORD, stride}; }
};

INLINE bool takes_pairs(const Context& context, Type type) {
  return context.pairs && type != Type::f32 && type != Type::f16;
}

// Hands out parts of the workspace. Without one it only counts.
struct Arena {
  char* data = nullptr;
  Index used = 0;

  char* bytes(Index count) {
    char* start = data ? data + used : nullptr;
    used += pieces(count, 64) * 64;
    return start;
  }

  // Strides are padded, so that rows and panels do not all fall into the same sets of the cache.
  Tensor matrix(Index rows, Index columns) {
    const Index row_bytes = (pieces(columns, 16) | 1) * 64;
    return {bytes(rows * row_bytes), Type::f32, rows, columns, row_bytes, 4};
  }

  template <bool PAIRS>
  Panels<PAIRS> panels(Index rows, Index depth) {
    const Index stride = Panels<PAIRS>::words(depth) + 4;
    return {reinterpret_cast<Bits*>(bytes(pieces(rows, LANES) * stride * sizeof(Bits))), stride};
  }
};

INLINE Tensor part(Tensor x, Index row, Index rows, Index column, Index columns) {
  return {&x.at<char>(row, column), x.type, rows, columns, x.row_bytes, x.column_bytes};
}

INLINE Tensor turned(Tensor x) { return {x.data, x.type, x.columns, x.rows, x.column_bytes, x.row_bytes}; }

template <int distance = LANES / 2>
INLINE void turn(Bits (&square)[LANES]) {
  const auto upper = (lane_numbers() & distance) != 0;
  UNROLLED for (int line = 0; line < LANES; ++line) {
    if (line & distance) continue;
    const Bits first = square[line], second = square[line + distance];
    square[line] = upper ? swapped_lanes<distance>(second) : first;
    square[line + distance] = upper ? second : swapped_lanes<distance>(first);
  }
  if constexpr (distance > 1) turn<distance / 2>(square);
}

template <Type TYPE>
struct Reader {
  static constexpr bool FP8 = TYPE == Type::e4m3 || TYPE == Type::e5m2;
  static constexpr int BYTES = FP8 ? 1 : TYPE == Type::f32 ? 4 : 2;

  static INLINE Bits whole(char* data) {
    return as_bits(FP8 ? load_fp8({data, TYPE}, Span{0}) : load({data, TYPE}, Span{0}));
  }

  // Zero beyond the edges, and with any strides.
  static LOOP Bits ragged(const Tensor& x, Index line, Index start) {
    char gathered[sizeof(Real)] = {};
    for (Index lane = 0; line < x.rows && lane < lesser<Index>(LANES, x.columns - start); ++lane)
      memcpy(gathered + lane * BYTES, &x.at<char>(line, start + lane), BYTES);
    return whole(gathered);
  }

  // FP8 and BF16 values are exact in a word's halves. FP32 ones, which only attention has here, are rounded.
  static INLINE Bits paired(Bits low, Bits high) {
    if (TYPE == Type::f32) return (low + 0x8000u) >> 16 | ((high + 0x8000u) & 0xFFFF0000u);
    return low >> 16 | high;
  }
};

// `x` is read along its rows, which run along the summed axis if ALONG, and else across it.
template <bool PAIRS, Type TYPE, bool ALONG>
LOOP void pack_squares(Tensor x, Panels<PAIRS> out) {
  using Read = Reader<TYPE>;
  constexpr int STEP = Panels<PAIRS>::STEP, HEIGHT = ALONG ? LANES : STEP, BREADTH = ALONG ? STEP : LANES;
  for (Index top = 0; top < x.rows; top += HEIGHT)
    for (Index left = 0; left < x.columns; left += BREADTH) {
      Bits square[LANES];
      const auto fill = [&](auto read) {
        UNROLLED for (int line = 0; line < LANES; ++line) {
          square[line] = read(top + line, left);
          if (PAIRS)
            square[line] = Read::paired(square[line], read(top + line + HEIGHT - LANES, left + BREADTH - LANES));
        }
      };
      if (top + HEIGHT <= x.rows && left + BREADTH <= x.columns && x.column_bytes == Read::BYTES)
        fill([&](Index line, Index start) {
          char* data = x.row(line).data + start * Read::BYTES;
          __builtin_prefetch(data + HEIGHT * x.row_bytes);
          return Read::whole(data);
        });
      else fill([x](Index line, Index start) { return Read::ragged(x, line, start); });
      if (ALONG) turn(square);
      Bits* words = (ALONG ? out.from(top, left) : out.from(left, top)).data;
      UNROLLED for (int line = 0; line < LANES; ++line) words[line] = square[line];
    }
}

template <Type TYPE, bool PAIRS>
void pack_as(Tensor x, Panels<PAIRS> out) {
  if (x.column_bytes == Reader<TYPE>::BYTES) pack_squares<PAIRS, TYPE, true>(x, out);
  else pack_squares<PAIRS, TYPE, false>(turned(x), out);
}

// `x` is [rows, depth]. FP8 data is taken without its scales.
template <bool PAIRS>
LOOP void pack(Tensor x, Panels<PAIRS> out) {
  if (x.type == Type::bf16) pack_as<Type::bf16>(x, out);
  else if (x.type == Type::e4m3) pack_as<Type::e4m3>(x, out);
  else if (x.type == Type::e5m2) pack_as<Type::e5m2>(x, out);
  else if (x.type == Type::f32) pack_as<Type::f32>(x, out);
  else if constexpr (!PAIRS) pack_as<Type::f16>(x, out);
}

// `spelled_out` does what the instruction does without it, so that every machine can test the packing of pairs.
enum class Arithmetic { fp32, instruction, spelled_out };

template <Arithmetic HOW>
INLINE Real multiply_add(Bits a, Bits b, Real sum) {
  if (HOW == Arithmetic::fp32) return fused(as_real(a), as_real(b), sum);
#if WIDTH == 512
  if (HOW == Arithmetic::instruction) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // The intrinsic would need another build of this file.
    return sum;
  }
#endif
  return fused(as_real(a << 16), as_real(b << 16), fused(as_real(a & 0xFFFF0000u), as_real(b & 0xFFFF0000u), sum));
}

using Sums = Real[TILE_ROWS][TILE_VECTORS];

template <Arithmetic HOW, int VECTORS>
LOOP void sum_tile(const uint32_t* a, const Bits* b, Index stride, Index words, Sums& tile) {
  Real sums[TILE_ROWS][VECTORS] = {};
  _Pragma("GCC unroll 4") for (Index word = 0; word < words; ++word) {
    Bits right[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; ++j) right[j] = b[j * stride + word];
    UNROLLED for (int i = 0; i < TILE_ROWS; ++i) {
      const Bits left = bits(a[word * LANES + i]);
      UNROLLED for (int j = 0; j < VECTORS; ++j) sums[i][j] = multiply_add<HOW>(left, right[j], sums[i][j]);
    }
  }
  UNROLLED for (int i = 0; i < TILE_ROWS; ++i) UNROLLED for (int j = 0; j < VECTORS; ++j) tile[i][j] = sums[i][j];
}

template <bool PAIRS, int VECTORS>
INLINE void multiply_tile(const uint32_t* a, Panels<PAIRS> b, Index words, Sums& tile) {
#if WIDTH == 512
  if (PAIRS && __builtin_cpu_supports("avx512bf16"))
    return sum_tile<Arithmetic::instruction, VECTORS>(a, b.data, b.stride, words, tile);
#endif
  sum_tile<PAIRS ? Arithmetic::spelled_out : Arithmetic::fp32, VECTORS>(a, b.data, b.stride, words, tile);
}

// Call `finish(row, span, sums)` for all of `a @ b.T`, which has the shape of `target`. That is only prefetched.
template <bool PAIRS, class Finish>
INLINE void multiply(Panels<PAIRS> a, Panels<PAIRS> b, Index depth, Tensor target, Finish finish) {
  const Index words = Panels<PAIRS>::words(depth);
  for (Index top = 0; top < target.rows; top += TILE_ROWS) {
    const uint32_t* strip = reinterpret_cast<const uint32_t*>(a.from(top, 0).data) + top % LANES;
    const Index height = lesser<Index>(TILE_ROWS, target.rows - top);
    for (Index left = 0, right; left < target.columns; left = right) {
      const Index rest = pieces(target.columns - left, LANES);
      const Index vectors = rest == 4 ? 2 : lesser<Index>(rest, 3);  // A tile of one vector runs at half the speed.
      right = lesser(target.columns, left + vectors * LANES);
      for (Index row = top; row < top + height; ++row)
        for (char* data = &target.at<char>(row, left); data < &target.at<char>(row, right) + 63; data += 64)
          __builtin_prefetch(data);
      Sums tile;
      if (vectors == 3) multiply_tile<PAIRS, 3>(strip, b.from(left, 0), words, tile);
      else if (vectors == 2) multiply_tile<PAIRS, 2>(strip, b.from(left, 0), words, tile);
      else multiply_tile<PAIRS, 1>(strip, b.from(left, 0), words, tile);
      for (Index i = 0; i < height; ++i) {
        const Real* sums = tile[i];
        each_span(left, right, [&](Span span) { finish(top + i, span, *sums++); });
      }
    }
  }
}

}  // namespace megafp8::BACKEND
