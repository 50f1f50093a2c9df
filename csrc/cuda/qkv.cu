// The gradient of the QKV projection's output: attention's three gradients side by side, with RoPE undone.
//
// Undoing a turn gives `own * cos + partner * sin` in the first channel of a pair, and `own * cos - partner * sin` in
// the second. A thread keeps to its own columns, and reads their partners from the cache.
#include "tiles.h"

namespace megafp8::gpu {
namespace {

struct Parts {
  Tensor q, k, v, table;
  int head_size;
  bool interleaved;

  EVERYWHERE Tiling tiling() const { return {q.rows, q.columns + k.columns + v.columns}; }
};

// Where one column of the result comes from.
struct Origin {
  Tensor part;
  int column;   // In that part.
  bool turned;  // Only then does the rest hold.
  bool second;  // Of its pair.
  int pair, partner;

  INLINE Origin(const Parts& parts, int joined) {
    const int k_start = parts.q.columns, v_start = k_start + parts.k.columns, pairs = parts.table.columns / 2;
    part = joined < k_start ? parts.q : joined < v_start ? parts.k : parts.v;
    column = joined - (joined < k_start ? 0 : joined < v_start ? k_start : v_start);
    const int channel = column % parts.head_size, distance = parts.interleaved ? 1 : pairs;
    turned = joined < v_start && channel < 2 * pairs;
    second = parts.interleaved ? channel % 2 : channel >= pairs;
    pair = parts.interleaved ? channel / 2 : channel - second * pairs;
    partner = second ? column - distance : column + distance;
  }
};

// The table's rows for a square's tokens, in turn.
class Angles {
 public:
  INLINE Angles(const Tensor& table, Index token) : table(table), position(unsigned(token) % unsigned(table.rows)) {}

  INLINE Row next() {
    const Row row = table.row(position);
    if (++position == table.rows) position = 0;
    return row;
  }

 private:
  const Tensor& table;
  unsigned position;
};

// Here a pack lies within one head, and all or none of it is turned.
template <class A>
INLINE void join_packs(const Parts& parts, const Square& square, Packs<A>& result) {
  const Origin origin(parts, square.columns.start);
  const bool apart = origin.turned && !parts.interleaved;
  Packs<A> partners;
  strip_at<A::BYTES, true>(origin.part, square.rows, {origin.column, square.columns.count}).fetch(result);
  strip_at<A::BYTES, true>(origin.part, square.rows, {origin.partner, apart ? square.columns.count : 0})
      .fetch(partners);
  if (!origin.turned) return;
  Angles angles(parts.table, square.rows.start);
  const Span at{origin.pair / PACK * PACK, PACK};
  const bool upper = origin.pair % PACK;  // A pack of neighbours takes one half of a pack of angles.
  UNROLLED(i, PACK) {
    const Row position = angles.next();
    const Values cos = Floats<A>::load(position, at), sin = Floats<A>::load(position, at + parts.table.columns / 2);
    const Values own = A::widened(result[i]), partner = A::widened(partners[i]);
    const auto with_neighbour = [&](int j) {
      const Real turned = own[j ^ 1] * (upper ? sin[PACK / 2 + j / 2] : sin[j / 2]);
      return own[j] * (upper ? cos[PACK / 2 + j / 2] : cos[j / 2]) + (j % 2 ? -turned : turned);
    };
    if (i >= square.rows.count) continue;
    if (parts.interleaved) result[i] = A::narrowed(values_of(with_neighbour));
    else result[i] = A::narrowed(own * cos + partner * sin * (origin.second ? -1.0f : 1.0f));
  }
}

// Any sizes, a column at a time. Each shifts the square left by one, since registers cannot be indexed.
template <class A>
INLINE void join_columns(const Parts& parts, const Square& square, Packs<A>& result) {
  Values values[PACK] = {};
#pragma unroll 1
  for (int column = 0; column < PACK; ++column) {
    const Origin origin(parts, square.columns.start + column);
    UNROLLED(i, PACK) {
      const bool inside = column < square.columns.count && i < square.rows.count;
      const Index row = square.rows.start + i;
      const auto read = [&](int at) { return A::load(origin.part.row(row), {at, inside})[0]; };
      Real value = read(origin.column);
      if (inside && origin.turned) {
        const Index position = unsigned(row) % unsigned(parts.table.rows);
        const Real sin = parts.table.at<float>(position, parts.table.columns / 2 + origin.pair);
        value =
            value * parts.table.at<float>(position, origin.pair) + read(origin.partner) * (origin.second ? -sin : sin);
      }
      UNROLLED(j, PACK - 1) values[i][j] = values[i][j + 1];
      values[i][PACK - 1] = value;
    }
  }
  UNROLLED(i, PACK) result[i] = A::narrowed(values[i]);
}

template <class A>
__global__ void __launch_bounds__(THREADS, TILE_BLOCKS<A>) qkv_kernel(Parts parts, Sink sink) {
  const Square square(parts.tiling());
  Packs<A> result;
  if constexpr (A::WHOLE) join_packs<A>(parts, square, result);
  else join_columns<A>(parts, square, result);
  emit_tile<A>(square, result, sink);
}

}  // namespace

void qkv_gradient(const Context& context, Tensor q_grad, Tensor k_grad, Tensor v_grad, Tensor table, int head_size,
                  bool interleaved, Sink sink) {
  const Parts parts{q_grad, k_grad, v_grad, table, head_size, interleaved};
  const bool whole = whole_packs(q_grad, k_grad, v_grad, table) && whole_packs_in(sink) && head_size % PACK == 0 &&
                     table.columns / 2 % PACK == 0;
  for_access(q_grad.type, whole, [&](auto access) {
    launch(context, qkv_kernel<decltype(access)>, parts.tiling().blocks(), THREADS, parts, sink);
  });
}

}  // namespace megafp8::gpu
