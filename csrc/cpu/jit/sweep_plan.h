// Cuts a program into *sweeps*, each of which walks a batch once and has a generated kernel.
//
// A round of reductions takes a sweep, and so do the outputs. What varies along fewer dimensions
// may get a sweep of its own, which then has its vectors across the rows.
#pragma once

#include "cpu/jit/walk.h"

namespace elemwise::cpu::jit {

struct Sweep {
  KernelSpec spec;
  std::vector<Place> places;  // of the kernel's operands
  // For each constant: its node in the kernel's program, and in the whole program.
  std::vector<std::pair<NodeId, NodeId>> constants;
  Walk walk;
  Dims dims = 0, columns = 0;  // as `find_walk` takes them
  bool is_invariant = false;   // it fills buffers with the same values for every batch
  // For each output that is a reduction, in a row of several stretches or across rows: the offset
  // of the working memory for its stretches' results.
  SmallVector<int64_t, 4> parts;
};

struct SweepPlan {
  Batch batch;
  std::vector<Sweep> sweeps;
  int64_t memory_bytes = 0;
};

// The program has been prepared for a GeneratedTarget. Gives nothing if some operand would have to
// be gathered.
std::optional<SweepPlan> plan_sweeps(const Program& program, const Loop& loop,
                                     const KernelSet& kernels, int threads);

}  // namespace elemwise::cpu::jit
