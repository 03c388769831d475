// What the CPU's kernels do by themselves.
#pragma once

#include "ir/loop.h"
#include "passes/prepare.h"

namespace elemwise::cpu {

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(const Loop& loop) : loop_(loop) {}

  bool loads(Op op, DType from, DType type) const override;
  ZeroPoint classify(const Node& zero_point) const override;
  bool keeps_whole(Op op, DType stored, ZeroPoint zero_point) const override;

 private:
  const Loop& loop_;
};

// Generated kernels serve any zero points, and so go by their dtypes and not by their values.
class GeneratedTarget final : public Target {
 public:
  bool loads(Op op, DType from, DType type) const override;
  ZeroPoint classify(const Node& zero_point) const override;
  bool keeps_whole(Op op, DType stored, ZeroPoint zero_point) const override;
};

}  // namespace elemwise::cpu
