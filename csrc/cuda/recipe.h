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
  bool is_batched;  // the kernel takes the parameters of several jobs; see kernels/batch.h
  // For each node, whether it is a constant whose value is in the code all the same.
  std::vector<bool> is_fixed;

  Recipe(const Stage& stage, bool is_batched);

  // Recipes with equal keys have the same source.
  std::string key() const;
};

// Gives all of a prepared program that may reach a kernel's code.
std::string code_of(const Program& prepared);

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
