// Rewrites a program into the steps that a back end has kernels for: short forms replace the steps
// that have one, quantization is expanded, and conversions become steps of their own.
#pragma once

#include "ir/program.h"

namespace elemwise {

// What is known of a zero point's magnitude. A small one can be added to 16-bit values in float32.
enum class ZeroPoint { kZero, kSmall, kAny };

// What a back end's kernels do by themselves.
class Target {
 public:
  // Whether the kernel of `op` converts a value to `type` as it loads it.
  virtual bool loads(Op op, DType from, DType type) const = 0;
  virtual ZeroPoint classify(const Node& zero_point) const = 0;
  // Whether one kernel does all of a quantize or dequantize step, on values stored in this dtype.
  virtual bool keeps_whole(Op op, DType stored, ZeroPoint zero_point) const = 0;

 protected:
  ~Target() = default;
};

Program prepare(const Program& program, const Target& target);

}  // namespace elemwise
