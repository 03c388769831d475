// What a device provides. Loops are simplified and not empty.
#pragma once

#include "ir/program.h"
#include "ir/triangle.h"

namespace elemwise {

class Runner {
 public:
  // False if an integer divisor was zero and the device can tell.
  virtual bool run(const Program& program, const Loop& loop) const = 0;
  virtual void run(const Triangle& triangle) const = 0;

 protected:
  ~Runner() = default;
};

}  // namespace elemwise
