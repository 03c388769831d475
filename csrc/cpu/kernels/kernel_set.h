// Instantiates every kernel for the instruction set that includes this file. The table is built
// at compile time: a static initialiser would run that set's instructions on any processor.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/kernels/map.h"
#include "cpu/kernels/quantized.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/sum.h"
#include "cpu/kernels/triangle.h"

namespace elemwise::ELEMWISE_TARGET {

// Each set compiles these in files of their own, which take seconds where this one takes minutes.
template <class T>
void copy_kernel(Matrix to, Matrix from, int64_t rows, int64_t cols);
template <class T>
void zip_kernel(Matrix to, Matrix from, int64_t second, int64_t rows, int64_t cols);
template <class T>
void iota_kernel(Matrix to, Matrix from, int64_t rows, int64_t cols);
void scan_kernel(const Scan& scan, const cpu::Plane& plane, char* memory);
bool scatter_add_kernel(const LookUp& look_up, const cpu::Plane& plane, cpu::IndexRange own);

template <Op kOp, class Formula, DType kType, class T>
constexpr cpu::Kernel map_entry() {
  if constexpr (has_kernel(kOp, kType)) {
    return {map_kernel<kOp, Formula, T>, Block<Register<T>>::kElements};
  } else {
    return {};
  }
}

template <Op kOp, class Formula>
constexpr void add_map_kernels(cpu::KernelSet& set) {
#define X(dtype, T, ...) \
  set.map[int(kOp)][int(DType::dtype)] = map_entry<kOp, Formula, DType::dtype, T>();
  ELEMWISE_NATIVE_DTYPES(X)
#undef X
}

template <class From>
constexpr void add_convert_kernels(cpu::Kernel* from) {
#define X(dtype, To, ...) from[int(DType::dtype)] = {convert_kernel<From, To>, kConvertBlock};
  ELEMWISE_NATIVE_DTYPES(X)
#undef X
}

template <Op kOp, class Formula>
constexpr void add_quantized_kernel(cpu::KernelSet& set) {
  constexpr int kArity = info(kOp).arity;
  set.quantized[int(kOp)] = {
      quantized_kernel<QuantizedRows<Formula, kArity>, kArity, 3 * kArity + 2>, kQuantizedBlock};
}

constexpr cpu::KernelSet make_kernel_set(const char* name, cpu::GeneratedCode generated = {},
                                         const cpu::KernelSet* half_as_wide = nullptr) {
  cpu::KernelSet set{};
  set.name = name;
  set.half_as_wide = half_as_wide;
#define X(op, ...) add_map_kernels<Op::op, formula::op##_op>(set);
  ELEMWISE_FORMULA_OPS(X)
#undef X
#define X(dtype, From, ...) add_convert_kernels<From>(set.convert[int(DType::dtype)]);
  ELEMWISE_NATIVE_DTYPES(X)
#undef X
#define X(op) add_quantized_kernel<Op::op, formula::op##_op>(set);
  X(cast)
  X(add)
  X(sub)
  X(mul)
  X(add_relu)
  X(relu)
#undef X
  set.dequantize = {quantized_kernel<DequantizeRows, 1, 3>, kQuantizedBlock};
  set.lookup = {lookup_kernel, Block<U8>::kElements};
  set.copy[0] = copy_kernel<uint8_t>;
  set.copy[1] = copy_kernel<uint16_t>;
  set.copy[2] = copy_kernel<uint32_t>;
  set.copy[3] = copy_kernel<uint64_t>;
  set.zip[0] = zip_kernel<uint8_t>;
  set.zip[1] = zip_kernel<uint16_t>;
  set.zip[2] = zip_kernel<uint32_t>;
  set.zip[3] = zip_kernel<uint64_t>;
  set.sum = sum_kernel;
  set.iota[int(DType::kFloat32)] = iota_kernel<float>;
  set.iota[int(DType::kFloat64)] = iota_kernel<double>;
  set.iota[int(DType::kInt64)] = iota_kernel<int64_t>;
  add_reduce_kernels<cpu::kSum>(set);
  add_reduce_kernels<cpu::kSumOfSquares>(set);
  add_reduce_kernels<cpu::kSumOfProducts>(set);
  add_reduce_kernels<cpu::kMoments>(set);
  add_reduce_kernels<cpu::kLargest>(set);
  add_reduce_kernels<cpu::kLargestMagnitude>(set);
  add_reduce_kernels<cpu::kLeast>(set);
  set.reduce[cpu::kPack][int(DType::kUInt8)] = set.reduce[cpu::kPack][int(DType::kInt8)] =
      pack_kernel;
  set.triangle = triangle_kernel;
  set.scan = scan_kernel;
  set.scatter_add = scatter_add_kernel;
  set.generated = generated;
  set.clear_upper_halves = clear_upper_halves;
  return set;
}

}  // namespace elemwise::ELEMWISE_TARGET
