// Runs a program on the CPU, in generated code where that pays and in precompiled kernels
// otherwise.
#pragma once

#include <iosfwd>
#include <memory>

#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise::cpu {

// `loop` is simplified, and is not empty. An output may be the same view as any inputs, and all
// outputs are then computed from the old values. It shares no byte with an operand in any other
// way. False if a step failed.
bool run(const Program& program, const Loop& loop, const KernelSet& kernels, const Pool& pool,
         std::ostream* plan);

class HotCall;

// Runs many small jobs on the calling thread. Those with one program and one geometry share what
// has been worked out for the first, so the programs and the loops must outlive it.
class Series {
 public:
  explicit Series(const KernelSet& kernels) : kernels_(kernels) {}

  bool run(const Program& program, const Loop& loop, std::ostream* plan);

 private:
  struct Known {
    const Program* program = nullptr;
    const Loop* loop = nullptr;
    std::shared_ptr<HotCall> call;
  };
  static constexpr size_t kMostKnown = 16;

  const KernelSet& kernels_;
  Known known_[kMostKnown];
  size_t misses_ = 0;
};

}  // namespace elemwise::cpu
