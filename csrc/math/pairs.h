// The tables that take (token, expert) pairs to rows and back.
#pragma once

namespace megafp8::BACKEND {

// An index outside its range stands for nothing.
INLINE bool within(int index, Index count) { return index >= 0 && index < count; }

// The rows that an expert with `count` pairs gets.
INLINE int run_length(int count, int alignment) {
  return alignment ? (greater(count, 1) - 1) / alignment * alignment + alignment : count;
}

}  // namespace megafp8::BACKEND
