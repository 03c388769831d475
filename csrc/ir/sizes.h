// Integer formulas over the sizes of a call's inputs, and guards on their values.
#pragma once

#include <optional>
#include <vector>

#include "ir/small_vector.h"

namespace elemwise {

enum class SizeOp : uint8_t {
  // These read input `a`, and the first two its dimension `b`.
  kSize,
  kStride,
  kNumber,
  kConstant,  // is `a`
  // These take the results of the earlier steps `a` and `b`.
  kAdd,
  kSub,
  kMul,
  kFloorDivide,
  kRemainder,
  kMaximum,
  // These guards compare the result of step `a` with the integer `b`.
  kAtLeast,
  kAtMost,
  kDiffers,
};

inline constexpr const char* kSizeOpNames[] = {
    "size",         "stride",    "number",  "constant", "add",     "sub",    "mul",
    "floor_divide", "remainder", "maximum", "at_least", "at_most", "differs"};

struct SizeStep {
  SizeOp op;
  int64_t a, b;
};

// The result of each step.
using Sizes = SmallVector<int64_t, 256>;

// Applies an arithmetic op as Python does. It fails for an overflow or a divisor of 0.
inline bool compute(SizeOp op, int64_t a, int64_t b, int64_t& result) {
  if (op == SizeOp::kAdd) return !__builtin_add_overflow(a, b, &result);
  if (op == SizeOp::kSub) return !__builtin_sub_overflow(a, b, &result);
  if (op == SizeOp::kMul) return !__builtin_mul_overflow(a, b, &result);
  if (op == SizeOp::kMaximum) return result = std::max(a, b), true;
  if (b == 0 || (a == INT64_MIN && b == -1)) return false;
  const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
  result = op == SizeOp::kFloorDivide ? a / b - rounds_up : a % b + (rounds_up ? b : 0);
  return true;
}

// Fills `sizes`, or gives false at the first guard or step that fails. `read` takes a step that
// reads an input.
template <class Read>
bool evaluate(const std::vector<SizeStep>& steps, const Read& read, Sizes& sizes) {
  sizes.resize_uninitialised(steps.size());
  int64_t *const known = sizes.begin(), *next = known;
  for (const SizeStep& step : steps) {
    const auto [op, a, b] = step;
    int64_t& result = *next++;
    if (op >= SizeOp::kAtLeast) {
      result = known[a];
      if (op == SizeOp::kAtLeast ? result < b : op == SizeOp::kAtMost ? result > b : result == b)
        return false;
    } else if (op > SizeOp::kConstant) {
      if (!compute(op, known[a], known[b], result)) return false;
    } else {
      result = op == SizeOp::kConstant ? a : read(step);
    }
  }
  return true;
}

}  // namespace elemwise
