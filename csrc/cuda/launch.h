// Runs programs and triangles on the current device.
#pragma once

#include <functional>
#include <iosfwd>

#include "ir/program.h"
#include "ir/triangle.h"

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
void run(const Triangle& triangle, const Context& context);

}  // namespace elemwise::cuda
