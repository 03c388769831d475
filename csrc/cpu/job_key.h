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
    add(intptr_t(&engine.kernels), engine.generates, cuts_rows(program, loop, threads),
        loop.row_rank, loop.operand_count, program.outputs.size(), program.summed);
    add_dimensions(loop, 0, loop.row_rank);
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
      for (int i = 0; i < node.arity(); ++i) add(node.args[i]);
      if (node.op == Op::quantize) add(node.range.min, node.range.max, node.range.ties_away);
    }
    row_words = words.size();
    add(threads, loop.rank);
    add_dimensions(loop, loop.row_rank, loop.rank);
    // Of the addresses, a job depends only on which outputs start at another operand or next to
    // one.
    for (size_t i = 0; i < program.outputs.size(); ++i) {
      for (int other = 0; other < loop.operand_count; ++other) {
        const auto gap = intptr_t(loop.operands[other].data) - intptr_t(loop.operands[i].data);
        add(std::abs(gap) <= kWidest ? gap : -1 - kWidest);
      }
    }
  }

  static bool starts_at_zero(const Node& node, const Loop& loop) {
    return node.is_iota && intptr_t(loop.operands[node.operand].data) == kIotaOrigin;
  }

  template <class... Words>
  void add(Words... next) {
    (words.push_back(int64_t(next)), ...);
  }

  void add_dimensions(const Loop& loop, int begin, int end) {
    for (int dim = begin; dim < end; ++dim) {
      add(loop.sizes[dim]);
      for (int i = 0; i < loop.operand_count; ++i) add(loop.operands[i].strides[dim]);
    }
  }
};

}  // namespace elemwise::cpu
