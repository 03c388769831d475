#include "torch/moves.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <map>
#include <set>

#include "passes/shapes.h"

namespace elemwise {
namespace {

using Argument = Script::Argument;
using Move = Signature::Kind;

MoveRunner move_runner = run_unplanned;

class Interpreter {
 public:
  Interpreter(const Script& script, at::TensorList inputs, int64_t weak)
      : call_(fused_signature()), script_(script), weak_(weak), values_(inputs.vec()) {
    for (size_t i = 0; i < inputs.size(); ++i)
      call_.operand_of("an input", inputs[i], weak >> i & 1);
    values_.resize(script.input_count + script.statements.size());
    for (const Script::Size& size : script.sizes) sizes_.push_back(value_of(size));
  }

  std::vector<at::Tensor> run() && {
    const std::vector<int> last_reader = last_readers();
    std::multimap<int, int> read_last_by;
    for (int value = script_.input_count; value < count(); ++value)
      read_last_by.emplace(last_reader[value], value);
    for (int value = script_.input_count; value < count(); ++value) {
      if (last_reader[value] < 0 || !statement(value).signature->is_move()) continue;
      values_[value] = moved(statement(value));
      for (auto [next, end] = read_last_by.equal_range(value); next != end; ++next)
        values_[next->second].reset();
    }
    store(script_.outputs);
    std::vector<at::Tensor> results;
    for (int output : script_.outputs) results.push_back(result(output, results));
    return results;
  }

 private:
  int count() const { return values_.size(); }
  const Script::Statement& statement(int value) const {
    return script_.statements[value - script_.input_count];
  }

  static std::vector<int> operands_of(const Script::Statement& statement) {
    std::vector<int> values;
    for (const Argument& operand : statement.operands) {
      if (operand.kind == Argument::Kind::kValue) values.push_back(operand.value);
    }
    return values;
  }

  int64_t integer(const Argument& size) const {
    return size.kind == Argument::Kind::kSize ? sizes_[size.value] : size.number.to_int64();
  }

  int64_t value_of(const Script::Size& size) const {
    if (size.op == SizeOp::kSize) return values_[size.a.value].size(integer(size.b));
    int64_t result = 0;
    ELEMWISE_CHECK(compute(size.op, integer(size.a), integer(size.b), result), call_,
                   "a size overflows, or is divided by 0");
    return result;
  }

  // For each value, finds the last move that needs it, `count()` if a result does, or else -1.
  std::vector<int> last_readers() const {
    std::vector<int> last(count(), -1);
    for (int output : script_.outputs) last[output] = count();
    for (int value = count() - 1; value >= script_.input_count; --value) {
      const int reader =
          last[value] >= 0 && statement(value).signature->is_move() ? value : last[value];
      for (int operand : operands_of(statement(value)))
        last[operand] = std::max(last[operand], reader);
    }
    return last;
  }

  at::Tensor moved(const Script::Statement& move) {
    const std::vector<int> operands = operands_of(move);
    store(operands);
    std::vector<at::Tensor> tensors;
    for (int operand : operands) {
      ELEMWISE_CHECK_AS(TypeError, operand >= script_.input_count || !(weak_ >> operand & 1), call_,
                        "the operand of ", move.signature->name, " must not be a number");
      tensors.push_back(values_[operand]);
    }
    at::DimVector sizes;
    for (const Argument& size : move.sizes) sizes.push_back(integer(size));
    ELEMWISE_CHECK(std::all_of(sizes.begin(), sizes.end(), [](int64_t size) { return size >= 0; }),
                   call_, "the integers of ", move.signature->name, " must not be negative");
    const Move kind = move.signature->kind;
    if (kind == Move::kIota)
      return at::arange(sizes[0],
                        at::TensorOptions(call_.device).dtype(to_torch(*move.options.dtype)));
    const at::Tensor& x = tensors[0];
    if (kind == Move::kPermute) return x.permute(sizes);
    if (kind == Move::kReshape) return x.reshape(sizes);
    if (kind == Move::kExpand) return x.to(call_.device).expand(sizes);
    if (kind == Move::kSumTo) return x.sum_to_size(sizes);
    if (kind == Move::kBitcast) {
      ELEMWISE_CHECK(size_of(*move.options.dtype) == x.element_size(), call_,
                     "bitcast keeps the size of an element");
      return x.view(to_torch(*move.options.dtype));
    }
    if (kind == Move::kCat) {
      for (const at::Tensor& part : tensors)
        ELEMWISE_CHECK(part.dtype() == x.dtype(), call_, "the operands of cat must have one dtype");
      return at::cat(tensors, sizes[0]);
    }
    const int64_t dim = sizes[0], start = sizes[1], length = sizes[2], step = sizes[3],
                  size = x.size(dim);
    ELEMWISE_CHECK(
        step > 0 && start <= size && length <= (size - start) / step + ((size - start) % step != 0),
        call_, "a slice does not lie within its operand");
    return x.narrow(dim, start, length == 0 ? 0 : (length - 1) * step + 1)
        .slice(dim, 0, std::nullopt, step);
  }

  // Computes those of the values that are not stored yet, in one program if that is within the
  // limits.
  void store(const std::vector<int>& values) {
    std::set<int> wanted, steps, inputs;
    std::copy_if(values.begin(), values.end(), std::inserter(wanted, wanted.end()),
                 [&](int value) { return !values_[value].defined(); });
    size_t reductions = 0;
    for (std::vector<int> pending(wanted.begin(), wanted.end()); !pending.empty();) {
      const int value = pending.back();
      pending.pop_back();
      if (!(values_[value].defined() ? inputs : steps).insert(value).second ||
          values_[value].defined())
        continue;
      reductions += reduces(statement(value).signature->op);
      for (int operand : operands_of(statement(value))) pending.push_back(operand);
    }
    if (inputs.size() <= Script::kMaxInputs && wanted.size() <= Script::kMaxOutputs &&
        inputs.size() + wanted.size() + reductions <= Script::kMaxOperands) {
      if (!wanted.empty()) run_steps(inputs, steps, wanted);
      return;
    }
    for (int value : wanted.size() > 1 ? wanted : steps) store({value});
  }

  void run_steps(const std::set<int>& inputs, const std::set<int>& steps,
                 const std::set<int>& outputs) {
    Script part;
    part.version = script_.version;
    std::map<int, int> numbers;
    std::vector<at::Tensor> tensors;
    int64_t weak = 0;
    for (int value : inputs) {
      if (value < script_.input_count) weak |= (weak_ >> value & 1) << tensors.size();
      numbers[value] = part.input_count++;
      tensors.push_back(values_[value]);
    }
    for (int value : steps) {
      numbers[value] = part.input_count + part.statements.size();
      part.reduction_count += reduces(statement(value).signature->op);
      for (Argument& operand : part.statements.emplace_back(statement(value)).operands) {
        if (operand.kind == Argument::Kind::kValue) operand.value = numbers[operand.value];
        if (operand.kind == Argument::Kind::kSize)
          operand = {Argument::Kind::kNumber, 0, Number(integer(operand)), DType::kInt64};
      }
    }
    for (int value : outputs) part.outputs.push_back(numbers[value]);
    FusedCall fused(std::make_shared<ParsedText>(ParsedText{"", part, sources_of(part)}),
                    tensors.size());
    fused.add_inputs(tensors, weak);
    fused.run();
    auto destination = fused.destinations.begin();
    for (int value : outputs) values_[value] = at::Tensor(std::move(destination++->tensor));
  }

  // Gives an output memory of its own, and the strides that the manual defines.
  at::Tensor result(int output, const std::vector<at::Tensor>& earlier) const {
    const at::Tensor& x = values_[output];
    at::DimVector strides = contiguous_strides(x.sizes());
    if (output >= script_.input_count && statement(output).signature->kind == Move::kPermute) {
      const std::vector<Argument>& order = statement(output).sizes;
      at::DimVector shape(x.dim());
      for (int64_t dim = 0; dim < x.dim(); ++dim) shape[integer(order[dim])] = x.size(dim);
      const at::DimVector dense = contiguous_strides(shape);
      for (int64_t dim = 0; dim < x.dim(); ++dim) strides[dim] = dense[integer(order[dim])];
    }
    const auto shares = [&](const at::Tensor& other) { return x.is_alias_of(other); };
    const bool is_own =
        x.storage().nbytes() == x.nbytes() &&
        std::none_of(earlier.begin(), earlier.end(), shares) &&
        std::none_of(values_.begin(), values_.begin() + script_.input_count, shares);
    if (is_own && x.strides() == c10::IntArrayRef(strides)) return x;
    return x.new_empty_strided(x.sizes(), strides).copy_(x);
  }

  Call call_;
  const Script& script_;
  const int64_t weak_;
  std::vector<at::Tensor> values_;  // undefined unless they are stored
  std::vector<int64_t> sizes_;
};

}  // namespace

void set_move_runner(MoveRunner runner) { move_runner = runner; }

std::vector<at::Tensor> run_with_moves(const ParsedText& program, at::TensorList inputs,
                                       int64_t weak) {
  return move_runner(program, inputs, weak);
}

std::vector<at::Tensor> run_unplanned(const ParsedText& program, at::TensorList inputs,
                                      int64_t weak) {
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  return Interpreter(program.script, inputs, weak).run();
}

}  // namespace elemwise
