// Routing one token, forwards and backwards.
//
// A team of lanes shares the token's experts: a warp on a GPU, and a vector on the CPU. A `Real` differs from lane to
// lane, and a `float` or an `int` is the same in all, so a team takes its branches together. Each backend has its own:
//
//   each_span(begin, end, function)   calls `function(Lanes)` until every index has had a lane
//   each_item(count, function)        calls `function(index)` once for each index, in any lane
//   lane_sum, lane_maximum            join all lanes; `first_lane` turns a value that all hold into a number
//   meet()                            lets each lane see what the others have written
//   count(address)                    adds one to an integer
//
// A score is cheap, so each pass over the experts forms it again from its logit, which stays in the cache.
#pragma once

#include "layers.h"

namespace megafp8::BACKEND::routing {

constexpr int MOST_EXPERTS = 1024, MOST_CHOICES = 32;
constexpr float LEAST_TOTAL = 1e-20f, FAR = 1e30f;
constexpr float SINKHORN_EPSILON = 1e-8f, SINKHORN_TOLERANCE = 1e-4f;
constexpr int SINKHORN_STEPS = 1000;

// What a team's lanes hand to each other.
struct Scratch {
  int experts[MOST_CHOICES];  // The chosen ones, with their logits and their gradients.
  float logits[MOST_CHOICES], grads[MOST_CHOICES];
  int groups[MOST_CHOICES + 1];  // The best so far, in order, and a place for one to drop out.
  float worths[MOST_CHOICES + 1];
};

template <class Term>
INLINE float sum_of(int count, Term term) {
  Real sum{};
  each_span(0, count, [&](Lanes at) { sum += at.padded(term(at)); });
  return lane_sum(sum);
}

// Integers in the order of the floats, since a GPU finds a warp's greatest integer in one instruction.
INLINE Bits ordinal(Real x) { return as_bits(x) < SIGN ? as_bits(x) | SIGN : ~as_bits(x); }
INLINE float from_ordinal(Bits x) { return first_lane(as_real(x < SIGN ? ~x : x & ~SIGN)); }

// A finite key that has one ordinal: the sum makes -0 into 0.
INLINE Real bounded(Real x) { return x == x ? clamped(x, -FAR, FAR) + 0.0f : real(-FAR); }

// Takes experts from the largest key down, and of equal ones the first. It needs no memory of those that it has taken,
// since they are the ones that do not come after the last.
class Ranking {
 public:
  // `candidates(offer)` calls `offer(at, keys)` for all of them, and one must be left.
  template <class Candidates>
  INLINE int next(Candidates candidates) {
    Rank best{};
    candidates([&](Lanes at, Real keys) {
      const Rank own{ordinal(at.padded(bounded(keys), -INFINITE)), ~at.columns()};
      const auto takes = last.beats(own) & own.beats(best);
      best = {takes ? own.key : best.key, takes ? own.earliness : best.earliness};
    });
    last.key = lane_maximum(best.key);
    last.earliness = lane_maximum(best.key == last.key ? best.earliness : bits(0));
    return first_lane(~last.earliness);
  }

  INLINE float last_key() const { return from_ordinal(last.key); }

 private:
  struct Rank {
    Bits key, earliness;

    INLINE Int beats(const Rank& other) const {
      return (key > other.key) | ((key == other.key) & (earliness > other.earliness));
    }
  };

  Rank last{bits(~0u), bits(~0u)};
};

struct Softmax {
  float maximum = 0, inverse_sum = 1;

  INLINE static Softmax over(Row logits, int count) {
    Bits greatest{};
    each_span(0, count,
              [&](Lanes at) { greatest = greater(greatest, ordinal(at.padded(load(logits, at), -INFINITE))); });
    const float maximum = from_ordinal(lane_maximum(greatest));
    return {maximum, 1 / sum_of(count, [&](Lanes at) { return exponential(load(logits, at) - maximum); })};
  }

  INLINE Real operator()(Real logit) const { return exponential(logit - maximum) * inverse_sum; }
  INLINE float logsumexp() const { return maximum - logf(inverse_sum); }
};

// It keeps its digits far below zero, where the logarithm of 1 + exp(x) would have none.
INLINE Real softplus(Real x) {
  const Real small = exponential(-absolute(x)), ratio = small * quick_reciprocal(2.0f + small);
  const Real series = polynomial(ratio * ratio, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11, 2.0f / 13);
  return fused(ratio, series, at_least(x, real(0)));  // log(1 + small) is 2 atanh(ratio).
}

struct Scores {
  Score kind;
  Softmax softmax;

  INLINE Real operator()(Real logit) const {
    if (kind == Score::softmax) return softmax(logit);
    return kind == Score::sigmoid ? sigmoid(logit) : square_root(softplus(logit));
  }

  // Under softmax, `grad` must have had its mean taken away, weighted by the scores.
  INLINE Real logit_gradient(Real grad, Real logit) const {
    const Real score = (*this)(logit);
    if (kind == Score::softmax) return grad * score;
    if (kind == Score::sigmoid) return grad * score * (1.0f - score);
    return grad * sigmoid(logit) * quick_reciprocal(2.0f * score + LEAST_TOTAL);
  }
};

// The weight of a chosen logit, before the scale.
struct Weights {
  Scores scores;
  float inverse_total = 1;

  INLINE Weights(Scores all, bool normalised, Row chosen, int k) : scores(all) {
    if (!normalised) return;
    if (all.kind == Score::softmax) scores.softmax = Softmax::over(chosen, k);
    else inverse_total = 1 / (sum_of(k, [&](Lanes at) { return all(load(chosen, at)); }) + LEAST_TOTAL);
  }

  INLINE Real operator()(Real logit) const { return scores(logit) * inverse_total; }
};

struct Sequences {
  Index first, stretch;

  INLINE Index of(Index token) const { return (first + token) / stretch; }
};

struct Forward {
  Tensor logits, bias;
  Score score;
  bool by_scores;
  int groups, kept_groups;
  bool normalised;
  float scale;
  Sequences sequences;
  Tensor chosen, weights;

  // `loads` and `votes` are the tallies that this token counts in, or null.
  INLINE void route(Index token, Scratch& scratch, int* loads, int* votes) const {
    const Row row = logits.row(token), taken = floats_at(scratch.logits);
    const int experts = logits.columns, k = chosen.columns;
    const bool grouped = kept_groups < groups, votes_as_chosen = !by_scores && !bias && !grouped;
    const int size = grouped ? experts / groups : experts;
    Scores scores{score, {}};
    if (score == Score::softmax && (by_scores || !normalised)) scores.softmax = Softmax::over(row, experts);
    const auto offer_group = [&](int group, auto offer) {
      each_span(group * size, (group + 1) * size, [&](Lanes at) {
        const Real key = by_scores ? scores(load(row, at)) : load(row, at);
        offer(at, bias ? key + load(bias.row(), at) : key);
      });
    };

    meet();  // Slower lanes may still be reading the last token's scratch.
    if (grouped) keep_best_groups(scratch, offer_group);
    Ranking ranking;
    for (int choice = 0; choice < k; ++choice) {
      const int expert = ranking.next([&](auto offer) {
        for (int kept = 0; kept < (grouped ? kept_groups : 1); ++kept)
          offer_group(grouped ? scratch.groups[kept] : 0, offer);
      });
      each_item(1, [&](int) { scratch.experts[choice] = expert; });
    }
    meet();
    each_item(k, [&](int choice) {
      const int expert = chosen.at<int>(token, choice) = scratch.experts[choice];
      scratch.logits[choice] = logits.at<float>(token, expert);
      if (loads) count(loads + expert);
      if (votes && votes_as_chosen) count(votes + expert);
    });
    meet();
    const Weights weight(scores, normalised, taken, k);
    each_span(0, k, [&](Lanes at) { store(weights.row(token), at, weight(load(taken, at)) * scale); });
    if (votes && !votes_as_chosen) vote(row, votes);
  }

 private:
  template <class OfferGroup>
  INLINE void keep_best_groups(Scratch& scratch, OfferGroup offer_group) const {
    const int counted = int(chosen.columns) / kept_groups;
    for (int group = 0; group < groups; ++group) {
      Ranking ranking;
      float worth = 0;
      for (int term = 0; term < counted; ++term) {
        ranking.next([&](auto offer) { offer_group(group, offer); });
        worth += ranking.last_key();
      }
      each_item(1, [&](int) {
        int place = lesser(group, kept_groups);
        for (; place && scratch.worths[place - 1] < worth; --place)
          scratch.worths[place] = scratch.worths[place - 1], scratch.groups[place] = scratch.groups[place - 1];
        scratch.worths[place] = worth, scratch.groups[place] = group;
      });
    }
    meet();
  }

  INLINE void vote(Row row, int* votes) const {
    Ranking ranking;
    for (int choice = 0; choice < chosen.columns; ++choice) {
      const int expert =
          ranking.next([&](auto offer) { each_span(0, logits.columns, [&](Lanes at) { offer(at, load(row, at)); }); });
      each_item(1, [&](int) { count(votes + expert); });
    }
  }
};

// The gradient that the balancing losses give a token's scores.
struct Balancing {
  Row prices{}, factors{};
  int losses = 0, experts = 0;
  float mean = 0, inverse_total = 0;

  INLINE Real gradient(Lanes at) const {
    Real price{};
    for (int loss = 0; loss < losses; ++loss) price += load(prices, at + loss * experts) * factor(loss);
    return (price - mean) * inverse_total;
  }

  INLINE float factor(int loss) const { return reinterpret_cast<const float*>(factors.data)[loss]; }
};

struct Backward {
  Tensor logits, chosen, weights_grad;
  Score score;
  bool normalised;
  float scale;
  Sequences sequences;
  Tensor prices, factors, logits_grad, terms;

  INLINE void route(Index token, Scratch& scratch) const {
    const Row row = logits.row(token);
    const int experts = logits.columns, k = chosen.columns;
    const bool is_softmax = score == Score::softmax;
    // Then the weights are a softmax of the chosen logits, and their gradient does not pass through the scores.
    const bool is_of_logits = is_softmax && normalised;
    Scores scores{score, {}};
    if (is_softmax || terms) scores.softmax = Softmax::over(row, experts);
    through_weights(token, scores, scratch);
    const Balancing balancing = prices ? balanced(token, scores) : Balancing{};
    float z_slope = 0;
    if (terms) {
      const float logsumexp = scores.softmax.logsumexp();
      each_item(1, [&](int) { terms.at<float>(token, terms.columns - 1) = logsumexp * logsumexp; });
      z_slope = 2 * factors.at<float>(0, factors.columns - 1) * logsumexp;
    }

    const auto if_chosen = [&](Lanes at) {
      Real grad{};
      for (int choice = 0; choice < k; ++choice)
        grad += at.columns() == uint32_t(scratch.experts[choice]) ? real(scratch.grads[choice]) : real(0);
      return grad;
    };
    const auto scores_grad = [&](Lanes at) {
      return balancing.gradient(at) + (is_of_logits ? real(0) : if_chosen(at));
    };
    float mean = 0;
    if (is_softmax) mean = sum_of(experts, [&](Lanes at) { return scores_grad(at) * scores(load(row, at)); });
    each_span(0, experts, [&](Lanes at) {
      const Real logit = load(row, at);
      Real grad = is_of_logits ? if_chosen(at) : real(0);
      if (terms) grad += z_slope * scores.softmax(logit);
      store(logits_grad.row(token), at, grad + scores.logit_gradient(scores_grad(at) - mean, logit));
    });
  }

 private:
  // Fill the scratch with the chosen experts, and the gradients of their scores or, under their own softmax, logits.
  INLINE void through_weights(Index token, Scores scores, Scratch& scratch) const {
    const Row taken = floats_at(scratch.logits), upstream = weights_grad.row(token);
    const int k = chosen.columns;
    meet();  // Slower lanes may still be reading the last token's scratch.
    each_item(k, [&](int choice) {
      const int expert = lesser<int>(greater(chosen.at<int>(token, choice), 0), logits.columns - 1);
      scratch.experts[choice] = expert, scratch.logits[choice] = logits.at<float>(token, expert);
    });
    meet();
    const Weights weight(scores, normalised, taken, k);
    float mean = 0;
    if (normalised) mean = sum_of(k, [&](Lanes at) { return load(upstream, at) * scale * weight(load(taken, at)); });
    each_span(0, k, [&](Lanes at) {
      const Real slope = normalised && score == Score::softmax ? weight(load(taken, at)) : real(weight.inverse_total);
      store(floats_at(scratch.grads), at, (load(upstream, at) * scale - mean) * slope);
    });
    meet();
  }

  // It also writes the token's terms of those losses.
  INLINE Balancing balanced(Index token, Scores scores) const {
    const Row row = logits.row(token), own = prices.row(sequences.of(token));
    const int experts = logits.columns;
    Balancing found{own, factors.row(), int(factors.columns) - 1, experts};
    found.inverse_total = 1 / (sum_of(experts, [&](Lanes at) { return scores(load(row, at)); }) + LEAST_TOTAL);
    for (int loss = 0; loss < found.losses; ++loss) {
      const auto priced = [&](Lanes at) { return load(own, at + loss * experts) * scores(load(row, at)); };
      const float term = sum_of(experts, priced) * found.inverse_total;
      each_item(1, [&](int) { terms.at<float>(token, loss) = term; });
      found.mean += term * found.factor(loss);
    }
    return found;
  }
};

// Half of a step of Sinkhorn's: scale a token's costs by the experts' `factors` to an even sum, and add them to `sums`.
INLINE void add_costs(const Tensor& logits, Index token, Row factors, Row sums) {
  const auto cost = [&](Lanes at) { return exponential(load(logits.row(token), at)); };
  const float total = sum_of(logits.columns, [&](Lanes at) { return cost(at) * load(factors, at); });
  const float own_factor = 1 / (float(logits.rows) * (total + SINKHORN_EPSILON));
  each_span(0, logits.columns, [&](Lanes at) { store(sums, at, load(sums, at) + cost(at) * own_factor); });
}

// The other half, for one expert. Returns how far its factor moved.
INLINE float update_factor(float& factor, float sum, int experts) {
  const float before = factor;
  factor = 1 / (float(experts) * (sum + SINKHORN_EPSILON));
  return fabsf(factor - before);
}

// `moved` is the sum over the experts in the last of so many `steps`. NaN ends it too.
INLINE bool has_settled(float moved, int experts, int steps) {
  return !(moved / float(experts) > SINKHORN_TOLERANCE) || steps == SINKHORN_STEPS;
}

}  // namespace megafp8::BACKEND::routing
