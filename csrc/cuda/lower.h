// Rewrites a task as a sequence of tasks that take one launch each.
#pragma once

#include "cuda/layout.h"
#include "ir/look_up.h"

namespace elemwise::cuda {

struct Stage {
  Task task;
  Layout layout;
};

class Lowering {
 public:
  explicit Lowering(const Device& device) : device_(device) {}

  std::vector<Stage> stages;
  int64_t scratch_bytes = 0;  // for the partial results that pass between them

  // Appends the stages of a task.
  void lower(Task task);
  void lower(const Scan& scan);
  void lower(const LookUp& look_up);

 private:
  bool needs_rounds(const Task& task) const;
  void lower_in_one_layout(Task task);
  void write_start_of_rows(Task& task);
  void emit(Task task);
  // Gives scratch memory that is dense over the dimensions from `first` on.
  Operand scratch(DType dtype, const Dims& sizes, int first = 0);

  // These take summed outputs, in lower_sums.cpp.
  void sum_along_rows(Task task);
  void sum_down_columns(Task task);

  // These take rows that one launch cannot, in lower_rounds.cpp.
  void lower_by_rounds(Task task);
  bool reduce_first_round(Task& task);
  std::vector<Operand> reduce_parts(Task task, Dims& sizes);
  std::vector<Operand> reduce_pieces(Task task, Dims& sizes);
  void store_values_of_rows(Task& task);
  void write_outputs(const Task& task);

  const Device device_;
};

// Rows may be contiguous along a later dimension than their first, as the groups of a channels-last
// image are. This gives the length of the pieces of that first one which can be reduced side by
// side, or else 0.
int64_t piece_length(const Task& task);

inline bool packs_row(const Node& node) { return reduces_row(node) && node.op == Op::pack; }

}  // namespace elemwise::cuda
