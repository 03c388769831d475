// A random program with several outputs, most of which replace inputs, on random layouts.
#pragma once

#include <deque>
#include <utility>

#include "buffer.h"
#include "cpu/jit/policy.h"
#include "cpu/run.h"

namespace elemwise::testing {

class SeveralOutputs {
 public:
  SeveralOutputs(int seed, const cpu::KernelSet& kernels) : random_(seed), kernels_(kernels) {
    cols_ = pick<int>({1, 3, 16, 31, 32, 33, 48, 64, 70, 96, 100, 128, 131, 160, 300, 1056, 4500});
    rows_ = cols_ > 1000 ? pick<int>({1, 5}) : pick<int>({1, 2, 3, 7, 70});
    planes_ = rows_ == 70 ? pick({1, 2, 7, 10}) : 1;
    const DType usual = below(3) ? DType::kFloat32 : DType(below(kDTypeCount));
    const bool is_mixed = below(3) == 0, is_dense = below(4) == 0;
    const auto dtype = [&] { return is_mixed && below(2) ? DType(below(kDTypeCount)) : usual; };
    const auto layout = [&] {
      if (is_dense) return Layout::kDense;
      return below(2) ? pick({Layout::kDense, Layout::kPadded, Layout::kRow, Layout::kEvery2})
                      : Layout(below(kLayoutCount));
    };
    for (int count = 1 + below(below(4) ? 5 : 16); count > 0; --count) add_input(dtype(), layout());
    for (int count = below(below(4) ? 12 : 90); count > 0; --count) add_step(dtype());
    for (int count = 1 + below(8); count > 0; --count) add_output(layout());
  }

  bool agrees_with_lone_steps() {
    std::vector<Buffer> expected;
    const cpu::jit::Mode mode = cpu::jit::exchange_mode(cpu::jit::Mode::kNever);
    for (const Node& node : program_.nodes) expected.push_back(value_of(node, expected));
    cpu::jit::exchange_mode(mode);
    Program program = program_;
    for (Node& node : program.nodes) node.operand += outputs_.size();
    std::vector<View> operands = outputs_;
    operands.insert(operands.end(), inputs_.begin(), inputs_.end());
    run(program, operands);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      Buffer& wanted = expected[program.outputs[i]];
      if ((program.summed >> i & 1) ? !has_sums(outputs_[i], wanted)
                                    : packed(outputs_[i]).digest() != wanted.digest())
        return false;
    }
    return true;
  }

 private:
  // The elements of a buffer, or those in its gaps.
  struct View {
    Buffer* buffer;
    int64_t offset = 0;

    char* at(int64_t row, int64_t col) const { return buffer->at(row, col) + offset; }
  };

  int below(int count) { return random_() % count; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  NodeId recent_node() {
    const int count = program_.nodes.size();
    return count - 1 - below(below(2) ? count : std::min(count, 3));
  }

  // Two in a row that take every second element are interleaved.
  View allocate(DType dtype, Layout layout) {
    if (layout == Layout::kEvery2 && half_used_ != nullptr && half_used_->dtype == dtype)
      return {std::exchange(half_used_, nullptr), size_of(dtype)};
    Buffer& buffer = buffers_.emplace_back(dtype, layout, rows_, cols_);
    if (layout == Layout::kEvery2) {
      buffer.bytes.resize(buffer.bytes.size() + size_of(dtype));
      half_used_ = &buffer;
    }
    buffer.randomize(random_(), /*bounded=*/below(2));
    return {&buffer};
  }

  void add_input(DType dtype, Layout layout) {
    const bool is_repeated = !inputs_.empty() && below(10) == 0;
    inputs_.push_back(is_repeated ? inputs_.back() : allocate(dtype, layout));
    Buffer& buffer = *inputs_.back().buffer;
    if (!is_repeated && layout != Layout::kEvery2 && below(3) == 0) buffer.flip(1 + below(3));
    program_.input(inputs_.size() - 1, inputs_.back().buffer->dtype);
  }

  void add_step(DType dtype) {
    constexpr DType kReal = DType::kFloat32;
    const auto constant = [&](double value, DType type) {
      return program_.constant(Number(value), type);
    };
    const NodeId a = recent_node(), b = recent_node(), c = recent_node();
    const DType type = compute_type(dtype);
    Op op = below(2) ? pick({Op::add, Op::sub, Op::mul, Op::mul})
                     : pick({Op::div, Op::maximum, Op::neg, Op::sigmoid, Op::mul_add, Op::where,
                             Op::gt, Op::cast, Op::relu, Op::sin, Op::quantize});
    if (!has_kernel(op, type)) op = Op::add;
    if (op == Op::quantize) {
      const NodeId scale = constant(0.25, kReal), zero = constant(3, DType::kInt8);
      const NodeId q = program_.step(op, kReal, DType::kInt8, {a, scale, zero});
      program_.nodes[q].range = {-128, 127, false};
      program_.step(Op::dequantize, kReal, kReal, {q, scale, zero});
    } else if (op == Op::where) {
      const NodeId test =
          program_.step(pick({Op::gt, Op::le}), type, DType::kBool, {a, constant(0, type)});
      program_.step(op, type, dtype, {test, b, below(2) ? c : constant(1, type)});
    } else {
      program_.step(op, type, gives_bool(op) ? DType::kBool : dtype,
                    {a, below(5) ? b : constant(3, type), c});
    }
  }

  void add_output(Layout layout) {
    NodeId id = recent_node();
    const Node node = program_.nodes[id];
    if (!node.is_step() || std::count(program_.outputs.begin(), program_.outputs.end(), id))
      id = program_.step(Op::cast, compute_type(node.dtype), node.dtype, {id});
    program_.outputs.push_back(id);
    const bool is_broadcast = layout == Layout::kRow || layout == Layout::kColumn;
    if (is_broadcast && node.dtype == DType::kFloat32 && !outputs_.empty() && rows_ > 1 &&
        cols_ > 1 && outputs_[0].buffer->col_stride < outputs_[0].buffer->row_stride) {
      program_.summed |= 1 << outputs_.size();
      return outputs_.push_back({&buffers_.emplace_back(DType::kFloat64, layout, rows_, cols_)});
    }
    for (int tries = below(4); tries > 0; --tries) {
      const View input = inputs_[below(inputs_.size())];
      const auto is_same = [&](View other) { return other.at(0, 0) == input.at(0, 0); };
      if (input.buffer->dtype == node.dtype && input.buffer->row_stride > 0 &&
          input.buffer->col_stride > 0 && std::none_of(outputs_.begin(), outputs_.end(), is_same))
        return outputs_.push_back(input);
    }
    outputs_.push_back(allocate(node.dtype, is_broadcast ? Layout::kDense : layout));
  }

  // The tasks run in two ranges, as on two threads, and the later one first.
  void run(const Program& program, const std::vector<View>& operands) {
    Loop loop;
    loop.rank = 3;
    loop.sizes[0] = cols_;
    loop.sizes[1] = rows_ / planes_;
    loop.sizes[2] = planes_;
    for (const View& view : operands) {
      const int64_t row_stride = view.buffer->row_stride;
      loop.operands[loop.operand_count++] = {
          view.at(0, 0), {view.buffer->col_stride, row_stride, row_stride * loop.sizes[1]}};
    }
    if (planes_ == 1) loop.simplify();  // which would join the planes again
    const cpu::Pool pool{2, [](int64_t count, int64_t, const cpu::Pool::Work& work) {
                           return work(count / 2, count) && (count < 2 || work(0, count / 2));
                         }};
    cpu::run(program, loop, kernels_, pool, nullptr);
  }

  Buffer packed(View view) const {
    Buffer dense(view.buffer->dtype, Layout::kDense, rows_, cols_);
    for (int64_t i = 0; i < rows_ * cols_; ++i)
      std::memcpy(dense.at(0, i), view.at(i / cols_, i % cols_), size_of(dense.dtype));
    return dense;
  }

  Buffer value_of(Node node, std::vector<Buffer>& earlier) {
    if (node.kind == Node::Kind::kInput) return packed(inputs_[node.operand]);
    Buffer result(node.dtype, Layout::kDense, rows_, cols_);
    if (!node.is_step()) return result;
    Program lone;
    std::vector<View> operands{{&result}};
    for (int i = 0; i < node.arity(); ++i) {
      const Node& source = program_.nodes[node.args[i]];
      if (source.kind == Node::Kind::kConstant) {
        node.args[i] = lone.append(source);
      } else {
        operands.push_back({&earlier[node.args[i]]});
        node.args[i] = lone.input(operands.size() - 1, source.dtype);
      }
    }
    lone.outputs = {lone.append(node)};
    run(lone, operands);
    return result;
  }

  // Float64 sums depend a little on their order.
  bool has_sums(View sums, Buffer& terms) const {
    const bool by_column = sums.buffer->col_stride != 0;
    for (int64_t i = 0; i < (by_column ? cols_ : rows_); ++i) {
      double total = 0, magnitude = 0, found;
      for (int64_t j = 0; j < (by_column ? rows_ : cols_); ++j) {
        const char* const at = by_column ? terms.at(j, i) : terms.at(i, j);
        const double term = Number::load(at, DType::kFloat32).to_double();
        total += term;
        magnitude += std::abs(term);
      }
      std::memcpy(&found, by_column ? sums.at(0, i) : sums.at(i, 0), sizeof found);
      if (std::isfinite(total) ? !(std::abs(found - total) <= 1e-12 * magnitude)
                               : std::isfinite(found))
        return false;
    }
    return true;
  }

  std::mt19937_64 random_;
  const cpu::KernelSet& kernels_;
  int64_t rows_, cols_, planes_;
  Program program_;  // its inputs are numbered from 0
  std::deque<Buffer> buffers_;
  Buffer* half_used_ = nullptr;
  std::vector<View> inputs_, outputs_;
};

}  // namespace elemwise::testing
