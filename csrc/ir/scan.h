// A scan, which gives each element of a row the reduction of the elements up to it.
#pragma once

#include "ir/dtype.h"
#include "ir/loop.h"

namespace elemwise {

// The loop has a `row_rank` of 1, and its operands are the result, the terms and, for a recurrence,
// the factors. Any stride may be negative, and that of an input may be 0. The result may be the
// same view as the terms. If its stride along the row is 0, only each row's last value is stored.
//
// The dtypes are all int64, all float64, or each one of float16, bfloat16 and float32.
struct Scan {
  enum class Op : uint8_t {
    kSum,
    kProduct,
    kMaximum,  // NaN wins, here and in the minimum
    kMinimum,
    kLogSumExp,
    // h[i] = terms[i] + factors[i] * h[i - 1], where a factor of 0 drops even an infinite h[i - 1].
    // The first factor is ignored. The gradients of the other scans are made of this one.
    kRecurrence,
  };

  Op op;
  DType result, terms, factors;
  const Loop& loop;
};

}  // namespace elemwise
