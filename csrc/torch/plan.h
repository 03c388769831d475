// Runs what torch_elemwise/_plan has planned: passes whose operands are strided parts of a call's
// tensors. No tensor is made for a view.
//
// A plan serves all calls for which its guards hold. So each size, stride and offset in it is a
// *slot*: the position of the step of ir/sizes.h that computes the integer.
#pragma once

#include <atomic>

#include "ir/sizes.h"
#include "torch/fused.h"
#include "torch/pass_queue.h"
#include "torch/standalone.h"

namespace elemwise {

using Slots = std::vector<int>;

at::DimVector values_at(const Slots& slots, const Sizes& sizes);

// A call's *buffers* are its inputs, and then the tensors that it makes.
struct NewBuffer {
  Slots shape, strides;
  DType dtype;
  c10::Device device;
  bool is_temporary;  // it is freed after the last pass that uses it
};

// An operand of a pass. The offset and the strides count elements, and a stride may be negative.
struct Access {
  enum class Kind : uint8_t {
    kMemory,
    // An output that is added up along the dimensions where it has a stride of 0. On CUDA the sums
    // of float32 terms may be stored as halves.
    kSums,
    kValue,  // a number, or one element of a CPU tensor
    kSize,   // the integer at `offset`
    kIota,
  };

  Kind kind;
  int buffer;
  DType dtype;
  int offset;
  Slots strides;

  bool is_in_memory() const { return kind <= Kind::kSums; }
  bool is_by_value() const { return kind == Kind::kValue || kind == Kind::kSize; }
};

// The reductions of a pass run over the last `row_rank` dimensions of its shape.
struct Pass {
  std::shared_ptr<const Script> script;  // or null, if it runs a standalone op
  Standalone op;
  Slots integers;
  Slots shape;
  std::vector<Access> outputs, inputs;
  int row_rank;
  c10::Device device;
};

// An input that the passes write to. A write through `.data` leaves its version as it is.
struct Write {
  int input;
  bool is_counted;
};

// An input: a tensor, a number, or neither for a gradient that does not exist.
struct Given {
  const at::Tensor* tensor = nullptr;
  Operand number = {};
};

inline constexpr const char* kSharesMemory =
    "a tensor that the function writes to shares memory with another that it uses, so nothing was "
    "written. Clone one of them, or make the view inside the function.";

// Any number of threads may use one at a time.
class Plan {
 public:
  using Tensors = c10::SmallVector<at::Tensor, 8>;

  Plan(int input_count, std::vector<SizeStep> steps, std::vector<NewBuffer> buffers,
       std::vector<Pass> passes, std::vector<Write> writes);

  // Computes the sizes for inputs of the planned dtypes and ranks. False if a guard fails.
  bool bind(c10::ArrayRef<Given> inputs, Sizes& sizes) const;

  // Gives the new buffers that are not temporary. It raises only before it writes to an input.
  Tensors run(c10::ArrayRef<Given> inputs, const Sizes& sizes) const;

  enum class Queued : uint8_t {
    kYes,
    kNotYet,  // the queue must run first
    kNever,   // only `run` can make this call
  };
  // Does what `run` does for a plan that has no results, but leaves the passes to a queue. The
  // inputs must live until that has run. Unless it gives kYes, it has added nothing.
  Queued enqueue(c10::ArrayRef<Given> inputs, const Sizes& sizes, PassQueue& queue) const;

  // Whether the passes may keep the calling thread for longer than `elements` take on the CPU.
  bool takes_longer_than(int64_t elements, const Sizes& sizes) const;

 private:
  // The program of a pass, for some values of its inputs that are passed by value.
  struct Composed {
    c10::SmallVector<uint64_t, 16> values;
    Program program;
    c10::SmallVector<int, 16> reads;  // the position among the pass's inputs of each that it loads
    bool may_fail = false;
  };
  using Programs = c10::SmallVector<std::shared_ptr<const Composed>, 4>;
  using Ranges = c10::SmallVector<MemoryRange, 16>;

  // What the plan has worked out for a pass.
  struct Prepared {
    std::vector<int> allocated, freed;  // the buffers, before the pass and after it
    bool reads_new_values = false;      // it takes an element by value that an earlier pass stores
    int level = 0;                      // it is above those of the passes that must run before it
    // The flag guards the pointer. A thread that finds it set composes the program for itself.
    mutable std::atomic_flag is_busy = ATOMIC_FLAG_INIT;
    mutable std::shared_ptr<const Composed> last;
  };

  void find_lifetimes();
  void find_levels();
  // Raises for inputs that the passes cannot take. Gives their memory, if any is written to.
  Ranges check(c10::ArrayRef<Given> inputs, const Sizes& sizes) const;
  // `spans` has the number of elements from the first of each buffer to its last.
  Ranges check_writes(const Call& call, c10::ArrayRef<Given> inputs, c10::IntArrayRef spans) const;
  void check_bounds(c10::IntArrayRef spans, const Sizes& sizes) const;
  std::shared_ptr<const Composed> composed(size_t pass, c10::ArrayRef<Given> inputs,
                                           c10::ArrayRef<at::Tensor> made,
                                           const Sizes& sizes) const;
  // Gives null for a pass that has no program, or whose program depends on an earlier pass.
  Programs programs_for(c10::ArrayRef<Given> inputs, const Sizes& sizes) const;
  // Says whether a queue can take the passes, with all buffers allocated at once.
  bool suits_queue(const Programs& programs, const Sizes& sizes) const;
  Tensors allocate_at_once(const Sizes& sizes) const;
  void begin_writes(c10::ArrayRef<Given> inputs) const;
  void add_pass(size_t pass, const std::shared_ptr<const Composed>& program,
                c10::ArrayRef<Given> inputs, const Tensors& made, const Sizes& sizes,
                PassQueue& queue) const;
  Tensors run_in_turn(Programs& programs, c10::ArrayRef<Given> inputs, const Sizes& sizes) const;
  Tensors run_together(const Programs& programs, c10::ArrayRef<Given> inputs,
                       const Sizes& sizes) const;

  const int input_count_;
  const std::vector<SizeStep> steps_;
  const std::vector<NewBuffer> buffers_;
  const std::vector<Pass> passes_;
  const std::vector<Write> writes_;
  std::vector<Prepared> prepared_;
  std::vector<bool> is_written_;  // for each input
  std::vector<int> unused_;       // the results that have no elements to write
  int level_count_ = -1;          // or -1, if some pass is of a kind that no queue takes
};

}  // namespace elemwise
