#include "cuda/parameters.h"

#include <stdexcept>

#include "ir/ceil_div.h"

namespace elemwise::cuda {

ParameterBlock::ParameterBlock(const Stage& stage) {
  const auto& [task, layout] = stage;
  const int index_bytes = layout.tiling.is_wide ? 8 : 4;
  const std::vector<const Operand*> operands = task.operands();
  for (const Operand* operand : operands) {
    add(operand->address.offset, 8);
    bases_.push_back({operand->address.base, operand->is_iota() ? size_of(operand->dtype) : 0});
  }
  for (int64_t count : {task.length(), task.row_count(), layout.part_length(), layout.warps,
                        layout.filled_slots, layout.depth, task.choices})
    add(count, index_bytes);
  add_divisor(layout.parts, index_bytes);
  add_divisor(layout.slices, index_bytes);
  for (int64_t size : task.sizes) add_divisor(size, index_bytes);
  for (const Operand* operand : operands) {
    for (int64_t stride : operand->strides) add(stride, index_bytes);
  }
  for (const Node& node : task.program.nodes) {
    if (words_of(node) == 0) continue;
    constants_.push_back({node.operand, int(bytes_.size()), 4 * words_of(node)});
    add(node.element, constants_.back().bytes);
  }
  // A kernel with no constants has a word for them all the same.
  bytes_.resize(round_up(bytes_.size() + 4 * constants_.empty(), 8));
  if (bytes_.size() > kMostParameterBytes) {
    throw std::length_error("elemwise.fused: the program's constants and operands take " +
                            std::to_string(bytes_.size()) +
                            " bytes, but a CUDA kernel has room for " +
                            std::to_string(kMostParameterBytes) + "; split it in two");
  }
}

void ParameterBlock::set_constants(const Program& prepared) {
  for (const auto& [origin, offset, bytes] : constants_)
    std::memcpy(&bytes_[offset], &prepared.nodes[origin].element, bytes);
}

void ParameterBlock::write(const Loop& loop, const char* scratch, uint64_t* words) const {
  std::memcpy(words, bytes_.data(), bytes_.size());
  for (const auto& [operand, iota_size] : bases_) {
    const char* const data = operand == Address::kScratch ? scratch : loop.operands[operand].data;
    *words++ +=
        iota_size != 0 ? iota_start(loop, operand, iota_size) : reinterpret_cast<intptr_t>(data);
  }
}

void ParameterBlock::add(uint64_t value, int bytes) {
  bytes_.append(reinterpret_cast<const char*>(&value), bytes);
}

void ParameterBlock::add_divisor(uint64_t value, int bytes) {
  int shift = 0;
  while ((uint64_t{1} << shift) < value) ++shift;
  const unsigned __int128 excess = (uint64_t{1} << shift) - value;
  add(value, bytes);
  add((excess << 8 * bytes) / value + 1, bytes);
  add(shift, bytes);
}

}  // namespace elemwise::cuda
