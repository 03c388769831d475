// All that decides a kernel's code. It holds only enums and numbers, so no text of the user's can
// reach the code, and it leaves out the constants, which are parameters.
#pragma once

#include <string>

#include "cuda/lower.h"

namespace elemwise::cuda {

struct Recipe {
  Algorithm algorithm;
  const Program& program;  // an input's `operand` is its position among the inputs
  Tiling tiling;
  std::vector<Form> forms;    // of the outputs, and then of the inputs
  std::vector<DType> dtypes;  // likewise
  NodeId guard;

  explicit Recipe(const Stage& stage);

  // Whether a constant's value is in the code all the same. That is so for the masks and shifts
  // with which a kernel takes pairs out of bytes.
  bool is_fixed(const Node& node) const;

  // Recipes with equal keys have the same source.
  std::string key() const;
};

// Whether some recipe might have a node's value in its code.
inline bool may_be_fixed(const Program& program, const Node& node) {
  return node.kind == Node::Kind::kConstant && size_of(node.dtype) == 1 && program.has_iota();
}

// Appends all of a program to a key, but for the values of its constants.
void append_steps(std::string& key, const Program& program);

template <class T>
void append_bytes(std::string& key, const T* items, size_t count) {
  static_assert(std::has_unique_object_representations_v<T>, "padding would differ at random");
  key.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

// Gives a translation unit that defines the kernel `elemwise_fused`.
std::string generate_source(const Recipe& recipe);

}  // namespace elemwise::cuda
