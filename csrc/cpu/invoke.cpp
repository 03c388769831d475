#include "cpu/invoke.h"

#include <algorithm>
#include <cstring>

namespace elemwise::cpu {
namespace {

bool invoke_padded(Kernel kernel, int arity, const KernelArgs& args, Scratch& scratch) {
  KernelArgs padded;
  padded.rows = 1;
  padded.cols = kernel.block;
  padded.immediate = args.immediate;
  padded.out = {scratch.pads[arity], 0, args.out.dtype, false};
  bool ok = true;
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int i = 0; i < arity; ++i)
      padded.in[i] = scratch.padded(i, args.in[i], row, args.cols, kernel.block);
    ok &= kernel.run(padded);
    scratch.unpad(arity, args.out, row, args.cols);
  }
  return ok;
}

void advance(View& view, int64_t rows, int64_t cols) {
  view.data += rows * view.row_stride + (view.repeated ? 0 : cols * size_of(view.dtype));
}

// A row's overlapping last block would read results, so it is computed first and set aside.
bool invoke_ragged_in_place(Kernel kernel, int arity, KernelArgs args, Scratch& scratch) {
  const int64_t cols = args.cols, last = cols - kernel.block, size = size_of(args.out.dtype);
  bool ok = true;
  for (int64_t remaining = args.rows; remaining > 0; remaining -= args.rows) {
    args.rows = std::min(remaining, Scratch::kTailRows);
    args.cols = cols - cols % kernel.block;
    KernelArgs tails = args;
    tails.cols = kernel.block;
    tails.out.data = scratch.tails[0];
    tails.out.row_stride = Scratch::kPadBytes;
    for (int i = 0; i < arity; ++i) advance(tails.in[i], 0, last);
    ok &= kernel.run(tails);
    ok &= kernel.run(args);
    for (int64_t row = 0; row < args.rows; ++row) {
      std::memcpy(args.out.data + row * args.out.row_stride + last * size, scratch.tails[row],
                  kernel.block * size);
    }
    advance(args.out, args.rows, 0);
    for (int i = 0; i < arity; ++i) advance(args.in[i], args.rows, 0);
  }
  return ok;
}

}  // namespace

bool invoke(Kernel kernel, int arity, KernelArgs& args, Scratch& scratch) {
  if (args.cols < kernel.block) return invoke_padded(kernel, arity, args, scratch);
  const auto is_out = [&](const View& in) { return in.data == args.out.data; };
  if ((args.cols & (kernel.block - 1)) != 0 && std::any_of(args.in, args.in + arity, is_out)) {
    return invoke_ragged_in_place(kernel, arity, args, scratch);
  }
  return kernel.run(args);
}

}  // namespace elemwise::cpu
