// Tells calls apart, for the caches of jobs.
#pragma once

#include "cpu/prepared_row.h"
#include "ir/iota.h"

namespace elemwise::cpu {

// It is equal for calls that one job can serve, and its first words for those of one PreparedRow.
struct JobKey {
  SmallVector<int64_t, 512> words;
  size_t row_words;

  // With `is_fixed`, only the values of the constants that it picks are part of the key.
  JobKey(const Program& program, const Loop& loop, const Engine& engine, int threads,
         bool (*is_fixed)(const Program&, NodeId) = nullptr) {
    const size_t operands = loop.operand_count;
    words.resize_uninitialised(9 + (loop.rank + program.outputs.size()) * (operands + 1) +
                               5 * program.nodes.size());
    int64_t* next = words.begin();
    const auto add = [&](auto... more) { ((*next++ = int64_t(more)), ...); };
    const auto add_dimensions = [&](int begin, int end) {
      for (int dim = begin; dim < end; ++dim) {
        add(loop.sizes[dim]);
        for (size_t i = 0; i < operands; ++i) add(loop.operands[i].strides[dim]);
      }
    };
    add(intptr_t(&engine.kernels), engine.generates, cuts_rows(program, loop, threads),
        loop.row_rank, loop.operand_count, program.outputs.size(), program.summed);
    add_dimensions(0, loop.row_rank);
    for (NodeId output : program.outputs) add(output);
    for (NodeId id = 0; id < NodeId(program.nodes.size()); ++id) {
      const Node& node = program.nodes[id];
      const bool has_value =
          node.kind == Node::Kind::kConstant && (!is_fixed || is_fixed(program, id));
      add(int(node.kind) | int(node.dtype) << 8 | int(node.op) << 16 | int(node.type) << 24 |
          int64_t{node.span} << 32 | int64_t{node.is_iota} << 62 |
          int64_t{counts_along_row(node, loop)} << 61 | int64_t{starts_at_zero(node, loop)} << 60 |
          int64_t{has_value} << 59);
      if (node.kind == Node::Kind::kInput) add(node.operand);
      if (has_value) add(node.element);
      if (!node.is_step()) continue;
      const int arity = node.arity();
      add(node.args[0] | int64_t{arity > 1 ? node.args[1] : 0} << 21 |
          int64_t{arity > 2 ? node.args[2] : 0} << 42);
      if (node.op == Op::quantize || node.op == Op::quantize_by)
        add(node.range.min, node.range.max, node.range.ties_away);
    }
    row_words = next - words.begin();
    add(threads, loop.rank);
    add_dimensions(loop.row_rank, loop.rank);
    for (size_t i = 0; i < program.outputs.size(); ++i) {
      for (int other = 0; other < loop.operand_count; ++other) add(gap_of(loop, i, other));
    }
    words.resize_uninitialised(next - words.begin());
  }

  uint64_t hash() const {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    uint64_t sum = 0;
    for (int64_t word : words) sum = (sum << 23 | sum >> 41) + word * kOdd;
    return (sum ^ sum >> 32) * kOdd;
  }

  bool equals(const std::vector<int64_t>& other) const {
    return std::equal(words.begin(), words.end(), other.begin(), other.end());
  }

  // Says whether two loops of one program have the same key, in less time than making one takes.
  static bool is_same_for(const Program& program, const Loop& a, const Loop& b) {
    const auto are_equal = [&](const int64_t* first, const int64_t* second) {
      int64_t differences = 0;
      for (int dim = 0; dim < a.rank; ++dim) differences |= first[dim] ^ second[dim];
      return differences == 0;
    };
    if (a.rank != b.rank || a.row_rank != b.row_rank || !are_equal(a.sizes, b.sizes)) return false;
    bool is_same = true;
    for (int other = 0; other < a.operand_count; ++other) {
      is_same &= are_equal(a.operands[other].strides, b.operands[other].strides) &&
                 is_at_origin(a, other) == is_at_origin(b, other);
      for (size_t i = 0; i < program.outputs.size(); ++i)
        is_same &= gap_of(a, i, other) == gap_of(b, i, other);
    }
    return is_same;
  }

  static bool starts_at_zero(const Node& node, const Loop& loop) {
    return node.is_iota && is_at_origin(loop, node.operand);
  }

 private:
  static bool is_at_origin(const Loop& loop, int operand) {
    return intptr_t(loop.operands[operand].data) == kIotaOrigin;
  }

  // Of the addresses, a job depends only on which outputs start at another operand or next to one.
  static int64_t gap_of(const Loop& loop, int output, int other) {
    const auto gap = intptr_t(loop.operands[other].data) - intptr_t(loop.operands[output].data);
    return std::abs(gap) <= kWidest ? gap : -1 - kWidest;
  }
};

}  // namespace elemwise::cpu
