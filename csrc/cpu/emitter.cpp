#include "cpu/emitter.h"

namespace elemwise::cpu {

int Emitter::append(const Instruction& instruction) {
  lowered_.instructions.push_back(instruction);
  return static_cast<int>(lowered_.instructions.size()) - 1;
}

int Emitter::call(Kernel kernel, DType dtype, const int* args, int arity) {
  Instruction instruction{Node::Kind::kStep, dtype, -1, 0, kernel, arity};
  for (int i = 0; i < arity; ++i) instruction.args[i] = args[i];
  return append(instruction);
}

int Emitter::reinterpreted(Op op, DType type, DType dtype, std::initializer_list<int> args) {
  return call(kernels.map[int(op)][int(type)], dtype, args.begin(), info(op).arity);
}

int Emitter::step(Op op, DType type, DType dtype, std::initializer_list<int> args) {
  int loadable[3];
  for (int i = 0; i < info(op).arity; ++i) loadable[i] = argument(args.begin()[i], type);
  const int value =
      call(kernels.map[int(op)][int(compute_type(type))], dtype, loadable, info(op).arity);
  at(value).cost = cost_of(op);
  return value;
}

int Emitter::copy(int value) {
  return reinterpreted(Op::cast, raw_type(at(value).dtype), at(value).dtype, {value});
}

int Emitter::convert(int value, DType to) {
  const DType from = at(value).dtype;
  if (from == to) return value;
  if (is_constant(value)) return constant(number(value), to);
  for (const Conversion& done : conversions_) {
    if (done.from == value && done.dtype == to) return done.to;
  }
  int result;
  if (is_half(to) || (loads_as_float32(from) && to == DType::kFloat32)) {
    result = step(Op::cast, DType::kFloat32, to, {value});
  } else if (to == DType::kBool) {
    result = step(Op::ne, compute_type(from), to, {value, constant(0, compute_type(from))});
  } else if (is_half(from)) {
    result = convert(convert(value, DType::kFloat32), to);
  } else {
    result = call(kernels.convert[int(from)][int(to)], to, &value, 1);
  }
  conversions_.push_back({value, to, result});
  return result;
}

int Emitter::argument(int value, DType type) {
  if (is_half(type)) return argument(convert(value, type), DType::kFloat32);
  const bool converts_on_load = type == DType::kFloat32 && loads_as_float32(at(value).dtype);
  return converts_on_load && !is_constant(value) ? value : convert(value, type);
}

}  // namespace elemwise::cpu
