// Runs programs, triangles, scans and look-ups on the current device.
#pragma once

#include <functional>
#include <iosfwd>

#include "ir/runner.h"

namespace elemwise::cuda {

struct Context {
  void* stream;
  // Gives memory that the stream may use until the call ends.
  std::function<char*(size_t bytes)> allocate;
  std::ostream* plan;        // where the kernels are printed, or null
  int64_t assumed_elements;  // see Device in layout.h
};

// A program that `is_guarded` ends in a `where`, and needs its first input only where that chooses
// it.
void run(const Program& program, const Loop& loop, const Context& context, bool is_guarded = false);
// Jobs that take one launch each, of the same kernel, share it. The others run alone.
void run(const Job* jobs, int64_t count, const Context& context);
void run(const Triangle& triangle, const Context& context);
void run(const Scan& scan, const Context& context);
// A scatter-add takes its terms in no fixed order.
void run(const LookUp& look_up, const Context& context);

}  // namespace elemwise::cuda
