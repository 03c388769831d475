// What a device provides to the ops.
#pragma once

#include "ops/call.h"
#include "plan/program.h"
#include "plan/triangle.h"

namespace elemwise {

class Backend {
 public:
  virtual at::TensorBase allocate(c10::IntArrayRef shape, c10::IntArrayRef strides, DType dtype,
                                  c10::Device device) const = 0;
  // False if an integer divisor was zero and the device can tell.
  virtual bool run(const Program& program, const Loop& loop, c10::Device device) const = 0;
  virtual void run(const Triangle& triangle, c10::Device device) const = 0;

 protected:
  ~Backend() = default;
};

// Raises for a device that this build cannot serve.
const Backend& backend_of(const Call& call);

const char* cpu_instruction_set();

}  // namespace elemwise
