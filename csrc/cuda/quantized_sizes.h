// Launches the quantized kernel for given element sizes, if a request suits it.
#pragma once

#include "cuda/quantized.h"
#include "cuda/submit.h"

namespace elemwise::cuda {

// Whether an operand is a tensor with elements of this size that float32 holds, or a constant that
// it holds.
inline bool is_exact(const Argument& operand, int size) {
  if (operand.tensor != nullptr) return operand.has_size(size) && operand.dtype != DType::kInt32;
  const double value = bit_cast<double>(operand.constant);
  return float(value) == value;
}

// Parameters with one value per row allow 16-byte chunks of the bytes. Others are loaded for each
// element, and short chunks keep a warp's loads of them contiguous.
template <int kArity, int kXSize, int kYSize, int kOutSize>
bool try_sizes(const QuantizedStages& stages, const Request& request) {
  const Argument* const arguments = request.arguments.begin();
  const bool fits =
      info(stages.op).arity == kArity && QuantizedOps<kArity, false>::has(stages.op) &&
      is_exact(arguments[kX], kXSize) && (kArity == 1 || is_exact(arguments[kY], kYSize)) &&
      arguments[kResult].has_size(kOutSize) &&
      (kOutSize == 1 || is_float(arguments[kResult].dtype)) && stages.range.min >= INT16_MIN &&
      stages.range.max <= INT16_MAX;
  if (!fits) return false;
  constexpr int kLong = 16 / std::max({kXSize, kYSize, kOutSize}) *
                        (kXSize == 4 || kYSize == 4 || kOutSize == 4 ? 2 : 1);
  if (all_parameters(request,
                     [&](const Argument& p) { return is_repeated(request.loop, p, kLong); })) {
    submit(QuantizedBody<kArity, kXSize, kYSize, kOutSize, kLong, RowParameters<kLong>>{stages},
           request, kX);
  } else {
    submit(QuantizedBody<kArity, kXSize, kYSize, kOutSize, 4, ElementParameters<4>>{stages},
           request, kX);
  }
  return true;
}

}  // namespace elemwise::cuda
