// Routing. The lanes of a vector share a token's experts.
#pragma once

#include <algorithm>

#include "loops.h"

namespace megafp8::BACKEND::routing {

using Lanes = Span;

template <class Function>
INLINE void each_item(int count, Function function) {
  for (int index = 0; index < count; ++index) function(index);
}

INLINE Bits lane_maximum(Bits x) { return group_maximum(x); }
INLINE float first_lane(Real x) { return x[0]; }
INLINE uint32_t first_lane(Bits x) { return x[0]; }
INLINE void meet() {}
INLINE void count(int* tally) { ++*tally; }

}  // namespace megafp8::BACKEND::routing

#include "../math/routing.h"

namespace megafp8::BACKEND {

// One thread's counts, so that threads do not fight over a few cache lines.
struct Tally {
  int counts[routing::MOST_EXPERTS] = {};

  // Integers sum alike in any order.
  void move_to(const Tensor& totals, Index row) {
    for (int expert = 0; expert < totals.columns; ++expert) {
      __atomic_fetch_add(&totals.at<int>(row, expert), counts[expert], __ATOMIC_RELAXED);
      counts[expert] = 0;
    }
  }
};

void route(const Context& context, Tensor logits, Tensor bias, Score score, bool by_scores, int groups, int kept_groups,
           bool normalised, float scale, Index first, Index stretch, Tensor chosen, Tensor weights, Tensor loads,
           Tensor votes) {
  const routing::Forward call{logits,           bias,   score,  by_scores, groups, kept_groups, normalised, scale,
                              {first, stretch}, chosen, weights};
  in_parallel(context, logits.rows, (logits.columns + GROUP) * chosen.columns, [=](Index begin, Index end) {
    routing::Scratch scratch;
    Tally own_loads, own_votes;
    for (Index token = begin; token < end; ++token) {
      call.route(token, scratch, loads ? own_loads.counts : nullptr, votes ? own_votes.counts : nullptr);
      if (votes && (token + 1 == end || (first + token + 1) % stretch == 0))
        own_votes.move_to(votes, call.sequences.of(token));
    }
    own_loads.move_to(loads, 0);
  });
}

void route_backward(const Context& context, Tensor logits, Tensor chosen, Tensor weights_grad, Score score,
                    bool normalised, float scale, Index first, Index stretch, Tensor prices, Tensor factors,
                    Tensor logits_grad, Tensor terms) {
  const routing::Backward call{logits,           chosen, weights_grad, score,       normalised, scale,
                               {first, stretch}, prices, factors,      logits_grad, terms};
  in_parallel(context, logits.rows, (logits.columns + GROUP) * chosen.columns, [=](Index begin, Index end) {
    routing::Scratch scratch;
    for (Index token = begin; token < end; ++token) call.route(token, scratch);
  });
}

void sinkhorn(const Context& context, Tensor logits, Tensor bias) {
  const int experts = logits.columns;
  float factors[routing::MOST_EXPERTS], sums[routing::MOST_EXPERTS];
  const Tensor totals{reinterpret_cast<char*>(sums), Type::f32, 1, experts, 0, sizeof(float)};
  std::fill_n(factors, experts, 1.0f);
  for (int step = 1; logits.rows; ++step) {
    std::fill_n(sums, experts, 0.0f);
    sum_rows(context, logits.rows, totals, Tensor{}, [=, given = floats_at(factors)](Index token, Row partial, Row) {
      routing::add_costs(logits, token, given, partial);
    });
    float moved = 0;
    for (int expert = 0; expert < experts; ++expert)
      moved += routing::update_factor(factors[expert], sums[expert], experts);
    if (routing::has_settled(moved, experts, step)) break;
  }
  for (int expert = 0; expert < experts; ++expert) bias.at<float>(0, expert) = logf(factors[expert]);
}

}  // namespace megafp8::BACKEND
