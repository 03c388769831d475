// The bytes of a kernel's Parameters, which kernels/thread.h declares.
#pragma once

#include "cuda/kernels/batch.h"
#include "cuda/lower.h"

namespace elemwise::cuda {

// The words that a node takes among the constants.
inline int words_of(const Node& node) {
  return node.kind != Node::Kind::kConstant ? 0 : size_of(node.dtype) == 8 ? 2 : 1;
}

// They serve all calls that differ only in their addresses and their constants.
class ParameterBlock {
 public:
  explicit ParameterBlock(const Stage& stage);

  // Takes new values from a program that has the steps which the stage's task began with.
  void set_constants(const Program& prepared);
  // Fills `word_count()` words.
  void write(const Loop& loop, const char* scratch, uint64_t* words) const;

  int word_count() const { return bytes_.size() / sizeof(uint64_t); }
  int jobs_in_batch() const { return cuda::jobs_in_batch(bytes_.size()); }

 private:
  struct Base {
    int operand;    // see Address
    int iota_size;  // the bytes of an iota's element, or 0
  };
  struct Constant {
    NodeId origin;
    int offset, bytes;
  };

  void add(uint64_t value, int bytes);
  void add_divisor(uint64_t value, int bytes);

  std::string bytes_;  // it starts with each operand's offset from its base
  std::vector<Base> bases_;
  std::vector<Constant> constants_;
};

}  // namespace elemwise::cuda
