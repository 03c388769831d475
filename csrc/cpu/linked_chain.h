// A chain as a list of stages, which one thread runs on tile after tile.
#pragma once

#include "cpu/chain.h"
#include "cpu/scratch.h"

namespace elemwise::cpu {

// A chain's views are those of its inputs, which have dtypes that load as float32, and then those
// of its results. A result may be the same view as inputs. A float64 one is added to, and the
// number of columns must then be a multiple of half a block.
inline constexpr int kMaxChainViews = Chain::kMaxInputs + Chain::kMaxResults;

class LinkedChain {
 public:
  // Later views may differ from these only in where they start, and not in which are the same.
  LinkedChain(const Chain& chain, const View* views, Scratch& scratch);

  // Repeats of the rows, with a stride for each view. Such rows have half a block or more.
  struct Planes {
    int64_t count;
    const int64_t* strides;
  };

  void run(const View* views, int64_t rows, int64_t cols, Planes planes = {1, nullptr});

 private:
  friend class Linker;

  struct Position {
    int64_t row, col;
  };
  // Blocks in `rows` rows that are `row_step` apart, and that each have `cols` columns.
  struct Sweep {
    Position start;
    int64_t rows, row_step, cols;
    Position second;  // of a block's second half, from its first
  };
  // An operand of a stage that lies in a view.
  struct Binding {
    int16_t stage;
    int8_t operand, view;
  };

  void sweep(const View* views, Planes planes, const Sweep& area);
  void divert_second_sums(const View* views);
  StageOperand& operand_of(Binding binding) {
    return stages_[binding.stage].operands[binding.operand];
  }
  void run_padded(const View* views, int64_t rows, int64_t cols);

  const Chain& chain_;
  Scratch& scratch_;
  bool is_repeatable_ = true;  // it does no harm to compute an element twice
  uint64_t streamed_ = 0;      // a bit for each view to prefetch
  SmallVector<Stage, 32> stages_;
  SmallVector<Binding, 48> bindings_;
};

}  // namespace elemwise::cpu
