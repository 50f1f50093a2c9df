// Sorting (token, expert) pairs by expert: a stable counting sort in four launches, with no atomics.
//
// The pairs are cut into consecutive parts, one for each block. A pair's row is the sum of three numbers: the start of
// its expert's run, that expert's pairs in earlier parts, and those before it in its own. Each has a launch that finds
// it, and the last launch adds them up. No block reads what another of the same launch writes.
#include "sweep.h"

#include "../math/pairs.h"

namespace megafp8::gpu {
namespace {

constexpr int MOST_PARTS = 512;  // About a wave of blocks.

struct Sorting {
  Tensor chosen, counts, ends, places, pairs;
  int alignment;
  Index parts, part_pairs;  // A part is whole turns of a block.
  int* tallies;             // In the workspace, for each part and expert: its pairs, and then those in earlier parts.

  INLINE Index experts() const { return counts.columns; }
  INLINE int& tally(Index part, Index expert) const { return tallies[part * experts() + expert]; }
  INLINE int& entry(const Tensor& table, unsigned pair) const {
    return table.at<int>(pair / unsigned(table.columns), pair % unsigned(table.columns));
  }

  // Call `function(pair, expert)` in every thread for each turn of this block's part. The expert is -1 for a dropped
  // pair, and the pair is too beyond the last.
  template <class Function>
  INLINE void each_turn(Function function) const {
    const Index begin = blockIdx.x * part_pairs, end = lesser(begin + part_pairs, chosen.rows * chosen.columns);
    for (Index first = begin; first < end; first += THREADS) {
      const int pair = first + threadIdx.x < end ? first + threadIdx.x : -1;
      const int expert = pair < 0 ? -1 : entry(chosen, pair);
      function(pair, within(expert, experts()) ? expert : -1);
    }
  }
};

// Leaves in `places` how many pairs of the same expert come before each one in its part, and fills the part's tallies.
__global__ void __launch_bounds__(THREADS) rank_kernel(Sorting sort) {
  __shared__ int of_thread[THREADS];
  for (Index row = Index(blockIdx.x) * THREADS + threadIdx.x; row < sort.pairs.columns; row += gridDim.x * THREADS)
    sort.pairs.at<int>(0, row) = -1;
  for (Index expert = threadIdx.x; expert < sort.experts(); expert += THREADS) sort.tally(blockIdx.x, expert) = 0;
  sort.each_turn([&](int pair, int expert) {
    of_thread[threadIdx.x] = expert;
    __syncthreads();  // It also shows every thread the tallies so far.
    const int so_far = expert < 0 ? 0 : sort.tally(blockIdx.x, expert);
    // Each read serves a whole warp. So comparing all with all takes a microsecond, for any number of experts.
    int before = 0, alike = 0;
#pragma unroll 16
    for (unsigned other = 0; other < THREADS; ++other) {
      const bool same = of_thread[other] == expert;
      alike += same, before += same && other < threadIdx.x;
    }
    __syncthreads();
    if (expert < 0) return;
    sort.entry(sort.places, pair) = so_far + before;
    if (!before) sort.tally(blockIdx.x, expert) = so_far + alike;
  });
}

// A block takes a warp's width of experts, and each of its warps some consecutive parts.
constexpr int SCAN_WARPS = 16;

__global__ void __launch_bounds__(WARP* SCAN_WARPS) earlier_parts_kernel(Sorting sort) {
  constexpr int HELD = MOST_PARTS / SCAN_WARPS;
  __shared__ int of_warp[SCAN_WARPS][WARP];
  const int experts = sort.experts(), expert = blockIdx.x * WARP + threadIdx.x, first = threadIdx.y * HELD;
  const int parts = expert < experts ? int(sort.parts) - first : 0;
  const auto tally = [&](int i) -> int& { return sort.tallies[(first + i) * experts + expert]; };
  int own[HELD], sum = 0;
  UNROLLED(i, HELD) own[i] = i < parts ? tally(i) : 0;
  UNROLLED(i, HELD) sum += own[i];
  of_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  int earlier = 0;
  for (unsigned warp = 0; warp < threadIdx.y; ++warp) earlier += of_warp[warp][threadIdx.x];
  UNROLLED(i, HELD) {
    if (i < parts) tally(i) = earlier;
    earlier += own[i];
  }
  if (expert < experts && threadIdx.y == SCAN_WARPS - 1) sort.counts.at<int>(0, expert) = earlier;
}

// One block, each of whose threads takes some consecutive experts.
__global__ void __launch_bounds__(THREADS) ends_kernel(Sorting sort) {
  __shared__ int of_thread[THREADS];
  const Index begin = sort.experts() * threadIdx.x / THREADS, end = sort.experts() * (threadIdx.x + 1) / THREADS;
  const auto length = [&](Index expert) { return run_length(sort.counts.at<int>(0, expert), sort.alignment); };
  int rows = 0;
  for (Index expert = begin; expert < end; ++expert) rows += length(expert);
  of_thread[threadIdx.x] = rows;
  __syncthreads();
  rows = 0;
  for (unsigned other = 0; other < threadIdx.x; ++other) rows += of_thread[other];
  for (Index expert = begin; expert < end; ++expert) {
    rows += length(expert);
    sort.ends.at<int>(0, expert) = sort.alignment && expert == sort.experts() - 1 ? sort.pairs.columns : rows;
  }
}

__global__ void __launch_bounds__(THREADS) place_kernel(Sorting sort) {
  sort.each_turn([&](int pair, int expert) {
    if (pair < 0) return;
    int& place = sort.entry(sort.places, pair);
    if (expert < 0) {
      place = -1;
      return;
    }
    const int row = place + sort.tally(blockIdx.x, expert) + (expert ? sort.ends.at<int>(0, expert - 1) : 0);
    place = row, sort.pairs.at<int>(0, row) = pair;
  });
}

}  // namespace

void sort_pairs(const Context& context, Tensor chosen, int alignment, Tensor counts, Tensor ends, Tensor places,
                Tensor pairs) {
  const Index experts = counts.columns, turns = greater<Index>(1, pieces(chosen.rows * chosen.columns, THREADS));
  const Index most_parts = lesser<Index>(MOST_PARTS, context.workspace_bytes / sizeof(int) / experts);
  const Index part_turns = pieces(turns, most_parts), parts = pieces(turns, part_turns);
  int* tallies = reinterpret_cast<int*>(context.workspace);
  const Sorting sort{chosen, counts, ends, places, pairs, alignment, parts, part_turns * THREADS, tallies};
  launch(context, rank_kernel, parts, THREADS, sort);
  launch(context, earlier_parts_kernel, pieces(experts, WARP), dim3(WARP, SCAN_WARPS), sort);
  launch(context, ends_kernel, 1, THREADS, sort);
  launch(context, place_kernel, parts, THREADS, sort);
}

}  // namespace megafp8::gpu
