// A fused program in two parts: a recipe, which decides the kernel's code, and the constants, which
// are its parameters. A recipe holds only enums and positions, so no user's text can reach the
// code.
#pragma once

#include <string>

#include "cuda/layout.h"

namespace elemwise::cuda {

struct Recipe {
  struct Value {
    Node::Kind kind;
    DType dtype;
    uint16_t position;  // among the inputs, the constants' words, or the steps
  };

  // As in a Program, but none dequantizes, and the arguments of quantize are the scaled value, the
  // zero point and the range.
  struct Step {
    Op op;
    DType type;
    Value args[3];
    Value result;
    uint16_t span;
  };

  // For a program with reductions; see kernels/rows.h. Otherwise all are 0.
  struct Rows {
    uint32_t rank, row_rank, group;
    // These have a bit for each operand: it varies along a row; it does so by equal steps.
    uint32_t varying, linear;
    // For each operand, the positions that share an element, if that is a power of two, or 1.
    uint16_t units[kMaxOperands];
  };

  Rows rows{};
  uint32_t iotas = 0;  // a bit for each input that is one
  SmallVector<Value> outputs, inputs;
  SmallVector<Step> steps;
  SmallVector<uint32_t> constants;  // an even number of words, and at least two

  Recipe(const Program& program, int operand_count);

  // Recipes with equal keys have the same source.
  std::string key(bool wide) const;

  bool is_iota(const Value& value) const {
    return value.kind == Node::Kind::kInput && (iotas >> value.position & 1);
  }
  bool uses_table() const;
  // Whether the steps are too many to be repeated for each element of a chunk.
  bool is_long() const;
  BodyShape body_shape() const;
  int table_bytes() const;
  // Those of the Kernel: a Grid, and then the constants.
  size_t parameter_bytes(bool wide) const;
};

// A translation unit that defines the kernel `elemwise_fused`.
std::string generate_source(const Recipe& recipe, bool wide);

}  // namespace elemwise::cuda
