// Runs the *standalone* ops, which no program can hold, so that each takes a pass of its own.
#pragma once

#include "ir/loop.h"
#include "torch/call.h"

namespace elemwise {

// The integers are those of Standalone in torch_elemwise/_plan/passes.py.
enum class Standalone : uint8_t {
  kScan,        // the Scan::Op
  kGather,      // the size and the stride, in elements, of the table's indexed dimension
  kScatterAdd,  // the same
  kProduct,     // see torch/products.h
};

// A pass of a plan, bound to the tensors of a call. Its one output is the first operand.
struct StandalonePass {
  Standalone op;
  c10::IntArrayRef integers;
  c10::Device device;
  Loop& loop;  // not yet simplified
  c10::ArrayRef<DType> dtypes;
  c10::ArrayRef<const at::Tensor*> tensors;  // in which the operands lie
};

// Gives the position of the operand that indices move in, or -1 if there is none.
constexpr int table_of(Standalone op) {
  return op == Standalone::kGather ? 1 : op == Standalone::kScatterAdd ? 0 : -1;
}

void run_standalone(const Call& call, const StandalonePass& pass);

}  // namespace elemwise
