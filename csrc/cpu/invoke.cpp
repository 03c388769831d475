#include "cpu/invoke.h"

#include <algorithm>
#include <cstring>

#include "ir/loop.h"

namespace elemwise::cpu {
namespace {

// In every dtype this byte makes an ordinary number: no zero divisor, no slow subnormal.
constexpr int kPadding = 0x3f;

bool invoke_padded(Kernel kernel, int arity, const KernelArgs& args, Scratch& scratch) {
  KernelArgs padded = args;
  padded.rows = 1;
  padded.cols = kernel.block;
  padded.out.data = scratch.pads[arity];
  bool ok = true;
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int i = 0; i < arity; ++i) {
      const View& in = args.in[i];
      padded.in[i].data = in.data + row * in.row_stride;
      if (in.repeated) continue;
      std::memset(scratch.pads[i], kPadding, kernel.block * size_of(in.dtype));
      std::memcpy(scratch.pads[i], padded.in[i].data, args.cols * size_of(in.dtype));
      padded.in[i].data = scratch.pads[i];
    }
    ok &= kernel.run(padded);
    std::memcpy(args.out.data + row * args.out.row_stride, padded.out.data,
                args.cols * size_of(args.out.dtype));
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

void copy_box(CopyKernel copy, DType dtype, int rank, const int64_t* sizes, char* to,
              const int64_t* to_strides, char* from, const int64_t* from_strides) {
  if (rank == 1) return copy({to, 0, to_strides[0]}, {from, 0, from_strides[0]}, 1, sizes[0]);

  // The kernel's rows: the dimension that makes it a transposition, or else the longest.
  const int64_t size = size_of(dtype);
  const int64_t* unit = std::find(from_strides + 1, from_strides + rank, size);
  const bool transposes = from_strides[0] > size && unit != from_strides + rank &&
                          sizes[unit - from_strides] * size >= 16;
  const int64_t rows =
      transposes ? unit - from_strides : std::max_element(sizes + 1, sizes + rank) - sizes;

  int64_t index[kMaxRank];
  std::fill_n(index, rank, 0);
  for (int dim = 0; dim < rank;) {
    copy({to, to_strides[rows], to_strides[0]}, {from, from_strides[rows], from_strides[0]},
         sizes[rows], sizes[0]);
    for (dim = 1; dim < rank; ++dim) {
      if (dim == rows) continue;
      const int64_t step = ++index[dim] < sizes[dim] ? 1 : 1 - sizes[dim];
      to += step * to_strides[dim];
      from += step * from_strides[dim];
      if (step == 1) break;
      index[dim] = 0;
    }
  }
}

}  // namespace elemwise::cpu
