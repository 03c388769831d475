// Sums outputs over broadcast dimensions tile by tile, so that a gradient is never written at full
// size. Only the CPU does this.
#pragma once

#include "torch/destination.h"

namespace elemwise {

// The summed outputs of one pass. `dense` has the strides that an unsummed output would have.
class Summation {
 public:
  // Where the sums of one output lie.
  struct Sums {
    Destination* destination;
    int output;
    at::DimVector strides;  // for each dimension of the result; 0 where it is summed over
    int64_t count = 1;
    at::TensorBase totals = {};  // float64, with a row for each thread that needs its own
  };

  static bool pays(const Destination& destination, DType dtype);

  // Makes the sums the loop's next operand.
  void add(Destination& destination, c10::IntArrayRef dense, Loop& loop);
  bool is_empty() const { return all_.empty(); }
  // False, with nothing done, if the work cannot be divided among the threads. A destination that
  // has a tensor already has a dense one, in the order of `dense`.
  bool run(const Call& call, Program& program, c10::IntArrayRef dense, Loop& loop);
  // Has the outputs written at full size instead.
  void give_up(const Call& call);

 private:
  std::vector<Sums> all_;
};

}  // namespace elemwise
