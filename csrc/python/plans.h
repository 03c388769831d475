// The plans of a function, each with what autograd and Python have to add to its passes.
#pragma once

#include <mutex>

#include "python/bindings.h"
#include "torch/plan.h"

namespace elemwise {

class PlanCache;

// A reference that any thread may drop.
using SharedObject = std::shared_ptr<PyObject>;

// A tensor that a backward pass reads.
struct Saved {
  enum class Kind : uint8_t { kBuffer, kSnapshot, kSnapshotOfView };

  Kind kind;
  int buffer;
  Slots shape, strides;  // of the view
  int offset;
};

// The results that share a node of autograd's graph. The backward pass is a function of the saved
// tensors, the numbers, the sizes and the results' gradients, in that order.
struct Backward {
  std::vector<int> outputs, linked;  // buffers
  std::vector<Saved> saved;
  std::vector<int> numbers;  // inputs
  Slots sizes;
  std::shared_ptr<PlanCache> plans;
  SharedObject function;  // takes the calls that those plans do not
  // The position of an earlier Backward whose seeds follow this one's own, or -1; see handover.h.
  int giver;
};

using CallKey = c10::SmallVector<int64_t, 32>;
using GivenList = c10::SmallVector<Given, 24>;

// A plan, and the calls that it is for.
struct Specialisation {
  CallKey key;
  Plan plan;
  std::vector<int> results;  // buffers
  std::vector<Backward> backwards;
  // If there is one, this makes the call's results of its inputs, `results` and these sizes.
  SharedObject finish;
  Slots finish_sizes;
};

using Found = std::shared_ptr<const Specialisation>;

class PlanCache {
 public:
  // Finds the newest plan whose guards hold, and computes its sizes.
  Found find(c10::ArrayRef<Given> inputs, Sizes& sizes) const;
  void add(Found plan);

 private:
  using List = std::vector<Found>;

  std::shared_ptr<const List> list() const;

  // The backward pass looks plans up without the GIL. The lock is held only to copy the pointer.
  mutable std::mutex lock_;
  std::shared_ptr<const List> list_ = std::make_shared<List>();
};

// Gives null unless the objects are plain and one of the plans in the capsule fits them. Otherwise
// it has filled `inputs` and `sizes`.
Found find_plan(py::handle plans, c10::ArrayRef<PyObject*> objects, GivenList& inputs,
                Sizes& sizes);

// Whether passes may read a tensor as it lies in memory, with nobody to be told of that.
bool is_plain_tensor(const at::Tensor& tensor);

// Gives some buffers the history of a call. `made` has those that are not inputs.
void record_backward(const Found& found, c10::ArrayRef<Given> inputs, const Sizes& sizes,
                     Plan::Tensors& made);

inline const at::Tensor& buffer_at(size_t position, c10::ArrayRef<Given> inputs,
                                   const Plan::Tensors& made) {
  return position < inputs.size() ? *inputs[position].tensor : made[position - inputs.size()];
}

}  // namespace elemwise
