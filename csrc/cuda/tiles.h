// Kernels that work on tiles of 128 by 128, and so can write a result in both FP8 forms from one read.
//
// A block takes a tile, and each of its threads a square of 8 by 8, which it holds in registers as eight packs. Half a
// warp spans the tile's width, so it holds one group of each of its rows. The transposed form goes through shared
// memory. Every function here that takes a square's packs must be called by the whole block, with zeros beyond the
// matrix's edges.
#pragma once

#include "sinks.h"

namespace megafp8::gpu {

template <class A>
using Packs = typename A::Stored[PACK];

// Blocks that share a multiprocessor. The slower variants get all its registers, so that none of them spills.
template <class A, int WANTED = 2>
constexpr int TILE_BLOCKS = A::WHOLE && A::BYTES == 2 ? WANTED : 1;

struct Tiling {
  Index rows, columns;

  Index blocks() const { return pieces(rows, GROUP) * pieces(columns, GROUP); }
};

// A thread's square in one matrix. The 64-bit arithmetic that finds its corner is done once, for all eight rows.
template <int BYTES, bool WHOLE>
struct Strip {
  char* corner;
  Index row_bytes;
  int rows, count;  // Inside the matrix.

  INLINE Raw<BYTES> fetch(int i) const { return gpu::fetch<BYTES, WHOLE>(row(i), span(i)); }
  INLINE void put(int i, const Raw<BYTES>& raw) const { gpu::put<BYTES, WHOLE>(row(i), span(i), raw); }

  INLINE void fetch(Raw<BYTES> (&raw)[PACK]) const { UNROLLED(i, PACK) raw[i] = fetch(i); }
  INLINE void put(const Raw<BYTES> (&raw)[PACK]) const { UNROLLED(i, PACK) put(i, raw[i]); }

 private:
  INLINE Row row(int i) const { return {corner + i * row_bytes, Type::none}; }
  INLINE Span span(int i) const { return {0, i >= rows ? 0 : WHOLE ? PACK : count}; }
};

template <int BYTES, bool WHOLE>
INLINE Strip<BYTES, WHOLE> strip_at(const Tensor& x, Span rows, Span columns) {
  return {x.row(rows.start).data + columns.start * BYTES, x.row_bytes, columns ? rows.count : 0, columns.count};
}

struct Square {
  Index top, left;   // Of the tile.
  int across, down;  // This thread's place among the 16 by 16.
  Tiling matrix;
  Span rows, columns;  // Of the square, as far as it is inside the matrix.

  INLINE explicit Square(Tiling matrix, unsigned tile = blockIdx.x)
      : across(threadIdx.x % GROUP_LANES), down(threadIdx.x / GROUP_LANES), matrix(matrix) {
    const unsigned tiles_across = greater<Index>(1, pieces(matrix.columns, GROUP));
    top = Index(tile / tiles_across) * GROUP;
    left = Index(tile % tiles_across) * GROUP;
    rows = span_at(top + down * PACK, matrix.rows);
    columns = span_at(left + across * PACK, matrix.columns);
  }

  template <class A>
  INLINE auto floats_in(const Tensor& x, Index offset = 0) const {
    return strip_at<A::BYTES, A::WHOLE>(x, rows, columns + offset);
  }

  template <bool WHOLE>
  INLINE auto bytes_in(const Tensor& x, Index offset = 0) const {
    return strip_at<1, WHOLE>(x, rows, columns + offset);
  }

  // Write the tile's bytes to their place in the transposed matrix `out`.
  template <bool WHOLE>
  INLINE void put_transposed(const Raw<1> (&data)[PACK], const Tensor& out) const {
    // A row of `staged` spans all 32 banks. The exclusive or gives each lane of a half warp its own pair, both ways.
    __shared__ uint2 staged[GROUP][GROUP_LANES];
    __syncthreads();  // Slower warps may still be reading the last call's bytes.
    UNROLLED(column, PACK) {
      staged[across * PACK + column][down ^ across] = {gathered(data, column), gathered(data + 4, column)};
    }
    __syncthreads();
    const auto target =
        strip_at<1, WHOLE>(out, span_at(left + down * PACK, matrix.columns), span_at(top + across * PACK, matrix.rows));
    UNROLLED(i, PACK) {
      const uint2 bytes = staged[down * PACK + i][across ^ down];
      target.put(i, {bytes.x, bytes.y});
    }
  }

 private:
  // One column of four rows. Neighbouring columns share the first two permutations.
  INLINE static Bits gathered(const Raw<1>* rows, int column) {
    const int word = column / 4;
    const Bits pairs = column % 4 < 2 ? 0x5140 : 0x7362;
    return __byte_perm(__byte_perm(rows[0].words[word], rows[1].words[word], pairs),
                       __byte_perm(rows[2].words[word], rows[3].words[word], pairs), column % 2 ? 0x7632 : 0x5410);
  }
};

// Start to load `COUNT` rows of the square from `first` on, `offset` columns further right, as `fetch_input` does.
template <class A, int COUNT = PACK>
INLINE void fetch_square(const Square& square, const Input& x, Index offset, Packs<A>& raw, int first = 0) {
  if (!x.scales) {
    const auto values = square.floats_in<A>(x.values, offset);
    UNROLLED(i, COUNT) raw[first + i] = values.fetch(first + i);
    return;
  }
  const Span columns = square.columns + offset;
  const auto data = square.bytes_in<A::WHOLE>(x.values, offset);
  const char* scales = &x.scales.at<char>(square.rows.start, uint64_t(columns.start) / GROUP);
  const Index to_last = Bits(columns.start) % GROUP + columns.count > GROUP ? x.scales.column_bytes : 0;
  UNROLLED(slot, COUNT) {
    const int i = first + slot;
    const char* scale = scales + i * x.scales.row_bytes;
    const Raw<1> fetched = data.fetch(i);
    raw[i] = {fetched.words[0], fetched.words[1]};
    if (i < data.rows) raw[i].words[2] = *reinterpret_cast<const Bits*>(scale);
    if (i < data.rows && !A::WHOLE) raw[i].words[3] = *reinterpret_cast<const Bits*>(scale + to_last);
  }
}

// Cast the tile with a scale for each of its rows.
template <class A>
INLINE void put_row_groups(const Square& square, const Packs<A>& raw, const Fp8Tensor& out) {
  const auto data = square.bytes_in<A::WHOLE>(out.data);
  Real own = 1;  // Lane i writes the scale of row i, so that neighbouring scales go out together.
  UNROLLED(i, PACK) {
    const Real multiplier = group_multiplier<A>(raw[i]);
    data.put(i, to_fp8(A::widened(raw[i]) * multiplier, Type::e4m3));
    if (square.across == i) own = multiplier;
  }
  if (square.across < square.rows.count && square.left < square.matrix.columns)
    out.scales.at<float>(square.rows.start + square.across, square.left / GROUP) = 1 / own;
}

// The multipliers of this thread's columns, each over the tile's 128 rows. Fills their scales.
template <class A>
INLINE Values column_multipliers(const Square& square, const Packs<A>& raw, const Fp8Tensor& transposed) {
  // The padding spreads a column's readers over the banks.
  __shared__ Bits of_square[GROUP_LANES][PACK][GROUP_LANES + 2];
  __shared__ Real of_column[GROUP];
  typename A::Stored own{};
  UNROLLED(i, PACK) {
    UNROLLED(word, 2 * A::BYTES) own.words[word] = A::greater_magnitudes(own.words[word], raw[i].words[word]);
  }
  UNROLLED(column, PACK) of_square[square.down][column][square.across] = magnitude(A::widened(own)[column]);
  __syncthreads();
  if (const int column = threadIdx.x; column < GROUP) {
    Bits greatest = 0;
    UNROLLED(down, GROUP_LANES) greatest = greater(greatest, of_square[down][column % PACK][column / PACK]);
    of_column[column] = multiplier_for(as_real(greatest), Type::e4m3);
    if (square.left + column < square.matrix.columns && square.top < square.matrix.rows)
      transposed.scales.at<float>(square.left + column, square.top / GROUP) = 1 / of_column[column];
  }
  __syncthreads();
  return values_of([&](int column) { return of_column[square.across * PACK + column]; });
}

template <class A>
INLINE void put_column_groups(const Square& square, const Packs<A>& raw, const Fp8Tensor& transposed) {
  const Values multipliers = column_multipliers<A>(square, raw, transposed);
  Raw<1> data[PACK];
  UNROLLED(i, PACK) data[i] = to_fp8(A::widened(raw[i]) * multipliers, Type::e4m3);
  square.put_transposed<A::WHOLE>(data, transposed.data);
}

// Cast the whole tile with one multiplier, into either form or both.
template <class A>
INLINE void put_scaled(const Square& square, const Packs<A>& raw, Real multiplier, Type format, const Tensor& out,
                       const Tensor& transposed) {
  Raw<1> data[PACK];
  if (format == Type::e4m3) UNROLLED(i, PACK) data[i] = to_fp8(A::widened(raw[i]) * multiplier, Type::e4m3);
  else UNROLLED(i, PACK) data[i] = to_fp8(A::widened(raw[i]) * multiplier, Type::e5m2);
  if (out) square.bytes_in<A::WHOLE>(out).put(data);
  if (transposed) square.put_transposed<A::WHOLE>(data, transposed);
}

template <class A>
INLINE RunningAmax<A> amax_of(const Packs<A>& raw) {
  RunningAmax<A> found;
  UNROLLED(i, PACK) found.add(raw[i]);
  return found;
}

template <class A>
INLINE void emit_tile(const Square& square, const Packs<A>& raw, const Sink& sink) {
  if (sink.out) square.floats_in<A>(sink.out).put(raw);
  if (sink.amax_out) amax_of<A>(raw).raise(sink.amax_out);
  if (sink.amax)
    return put_scaled<A>(square, raw, start_cast(sink), sink.format(), sink.cast.data, sink.transposed.data);
  if (sink.cast) put_row_groups<A>(square, raw, sink.cast);
  if (sink.transposed) put_column_groups<A>(square, raw, sink.transposed);
}

}  // namespace megafp8::gpu
