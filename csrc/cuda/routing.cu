// Routing. The lanes of a warp share a token's experts.
#include "sweep.h"

namespace megafp8::gpu::routing {

// This lane's index. Unlike a vector's lanes, one beyond the end is never called.
struct Lanes {
  int index;

  INLINE Lanes operator+(int offset) const { return {index + offset}; }
  INLINE Bits columns() const { return index; }
  INLINE Real padded(Real x, float = 0) const { return x; }
};

template <class Function>
INLINE void each_span(int begin, int end, Function function) {
  for (int index = begin + threadIdx.x % WARP; index < end; index += WARP) function(Lanes{index});
}

template <class Function>
INLINE void each_item(int count, Function function) {
  each_span(0, count, [&](Lanes at) { function(at.index); });
}

INLINE Row floats_at(float* data) { return {reinterpret_cast<char*>(data), Type::f32}; }
INLINE Real load(Row row, Lanes at) { return reinterpret_cast<const float*>(row.data)[at.index]; }

INLINE void store(Row row, Lanes at, Real x) {
  if (row.type == Type::f32) reinterpret_cast<float*>(row.data)[at.index] = x;
  else if (row.type == Type::f16) reinterpret_cast<__half*>(row.data)[at.index] = __float2half_rn(x);
  else reinterpret_cast<__nv_bfloat16*>(row.data)[at.index] = __float2bfloat16_rn(x);
}

INLINE float lane_sum(Real x) { return across_lanes(x, WARP, Plus()); }
INLINE Bits lane_maximum(Bits x) { return warp_maximum(x); }
INLINE float first_lane(Real x) { return x; }
INLINE uint32_t first_lane(Bits x) { return x; }
INLINE void meet() { __syncwarp(); }
INLINE void count(int* tally) { atomicAdd(tally, 1); }  // Integers sum alike in any order.

}  // namespace megafp8::gpu::routing

#include "../math/routing.h"

namespace megafp8::gpu {
namespace {

using routing::MOST_EXPERTS;

constexpr int WARPS = THREADS / WARP;
constexpr int BLOCK_TOKENS = 4 * WARPS;

// Call `function(expert)` for this thread's share of the experts, which is always the same.
template <class Function>
INLINE void each_own(int experts, Function function) {
  for (int expert = threadIdx.x; expert < experts; expert += THREADS) function(expert);
}

// All tokens count in the same few cache lines, so a block first counts its own in shared memory. It does so for the
// votes of its first sequence, which is nearly always its only one.
__global__ void __launch_bounds__(THREADS)
    route_kernel(const __grid_constant__ routing::Forward call, Tensor loads, Tensor votes) {
  __shared__ routing::Scratch of_warp[WARPS];
  __shared__ int own_loads[MOST_EXPERTS], own_votes[MOST_EXPERTS];
  const int experts = call.logits.columns, warp = threadIdx.x / WARP;
  const Index begin = Index(blockIdx.x) * BLOCK_TOKENS, end = lesser(begin + BLOCK_TOKENS, call.logits.rows);
  const Index own_sequence = votes ? call.sequences.of(begin) : 0;
  each_own(experts, [&](int expert) { own_loads[expert] = own_votes[expert] = 0; });
  __syncthreads();
  for (Index token = begin + warp; token < end; token += WARPS) {
    int* tally = nullptr;
    if (votes) {
      const Index sequence = call.sequences.of(token);
      tally = sequence == own_sequence ? own_votes : &votes.at<int>(sequence, 0);
    }
    call.route(token, of_warp[warp], loads ? own_loads : nullptr, tally);
  }
  __syncthreads();
  each_own(experts, [&](int expert) {
    if (own_loads[expert]) atomicAdd(&loads.at<int>(0, expert), own_loads[expert]);
    if (own_votes[expert]) atomicAdd(&votes.at<int>(own_sequence, expert), own_votes[expert]);
  });
}

__global__ void __launch_bounds__(THREADS) route_backward_kernel(const __grid_constant__ routing::Backward call) {
  __shared__ routing::Scratch of_warp[WARPS];
  const Index token = Index(blockIdx.x) * WARPS + threadIdx.x / WARP;
  if (token < call.logits.rows) call.route(token, of_warp[threadIdx.x / WARP]);
}

// Each of Sinkhorn's steps needs sums over all tokens, and only the device knows how many steps there will be. So the
// host queues a fixed number of launches, each of which takes one step or finds that none is left. Every block first
// finishes the step before, from all blocks' sums, so they all come to the same factors and the same verdict. A last
// launch of one block, which has no other to wait for, takes whatever steps remain.
constexpr int WIDE_STEPS = 64, MOST_PARTS = 128;

// What a launch leaves for the next. Two take turns, so that no block reads what another of its launch writes.
struct Progress {
  bool settled;
  alignas(128) float factors[MOST_EXPERTS];
  float sums[MOST_PARTS][MOST_EXPERTS];
};

__global__ void __launch_bounds__(THREADS)
    sinkhorn_kernel(Tensor logits, Tensor bias, int step, int parts, const Progress* before, Progress* after) {
  __shared__ float factors[MOST_EXPERTS], sums[WARPS][MOST_EXPERTS];
  const int experts = logits.columns, warp = threadIdx.x / WARP;
  const bool leads = blockIdx.x == 0;
  bool settled = step && before->settled;
  if (!settled) {
    each_own(experts, [&](int expert) {
      float sum = 0;
#pragma unroll 16
      for (int part = 0; part < (step ? parts : 0); ++part) sum += before->sums[part][expert];
      sums[0][expert] = sum, factors[expert] = step ? before->factors[expert] : 1;
    });
  }
  for (; !settled; ++step) {
    float moved = 0;
    if (step) each_own(experts, [&](int at) { moved += routing::update_factor(factors[at], sums[0][at], experts); });
    settled = step ? routing::has_settled(across_row(moved, Plus()), experts, step) : !logits.rows;
    if (settled) {
      if (leads) each_own(experts, [&](int expert) { bias.at<float>(0, expert) = logf(factors[expert]); });
      break;
    }
    each_own(experts, [&](int expert) { UNROLLED(each, WARPS) sums[each][expert] = 0; });
    __syncthreads();
    for (Index token = blockIdx.x * WARPS + warp; token < logits.rows; token += gridDim.x * WARPS)
      routing::add_costs(logits, token, routing::floats_at(factors), routing::floats_at(sums[warp]));
    __syncthreads();
    each_own(experts, [&](int expert) { UNROLLED(each, WARPS - 1) sums[0][expert] += sums[each + 1][expert]; });
    if (gridDim.x == 1) continue;
    each_own(experts, [&](int expert) {
      after->sums[blockIdx.x][expert] = sums[0][expert];
      if (leads) after->factors[expert] = factors[expert];
    });
    break;
  }
  if (leads && threadIdx.x == 0) after->settled = settled;
}

}  // namespace

void route(const Context& context, Tensor logits, Tensor bias, Score score, bool by_scores, int groups, int kept_groups,
           bool normalised, float scale, Index first, Index stretch, Tensor chosen, Tensor weights, Tensor loads,
           Tensor votes) {
  const routing::Forward call{logits,           bias,   score,  by_scores, groups, kept_groups, normalised, scale,
                              {first, stretch}, chosen, weights};
  launch(context, route_kernel, pieces(logits.rows, BLOCK_TOKENS), THREADS, call, loads, votes);
}

void route_backward(const Context& context, Tensor logits, Tensor chosen, Tensor weights_grad, Score score,
                    bool normalised, float scale, Index first, Index stretch, Tensor prices, Tensor factors,
                    Tensor logits_grad, Tensor terms) {
  const routing::Backward call{logits,           chosen, weights_grad, score,       normalised, scale,
                               {first, stretch}, prices, factors,      logits_grad, terms};
  launch(context, route_backward_kernel, pieces(logits.rows, WARPS), THREADS, call);
}

void sinkhorn(const Context& context, Tensor logits, Tensor bias) {
  Progress* turns = reinterpret_cast<Progress*>(context.workspace);
  const int parts = lesser<Index>(MOST_PARTS, pieces(logits.rows, 2 * WARPS)), wide_steps = parts > 1 ? WIDE_STEPS : 0;
  for (int step = 0; step <= wide_steps; ++step) {
    const Progress* before = turns + (step + 1) % 2;
    launch(context, sinkhorn_kernel, step < wide_steps ? parts : 1, THREADS, logits, bias, step, parts, before,
           turns + step % 2);
  }
}

}  // namespace megafp8::gpu
