#include "cuda/kernels/triangle.h"
#include "cuda/submit.h"

namespace elemwise::cuda {

void run(const Triangle& triangle, const Context& context) {
  Loop loop;
  triangle.as_loop(loop);
  Request request{loop, context, {}, true};
  request.arguments.push_back({&loop.operands[Triangle::kOut], triangle.dtype, 0});
  request.arguments.push_back({&loop.operands[Triangle::kIn], triangle.dtype, 0});
  if (triangle.diagonal) {
    request.add_constant(Number(*triangle.diagonal), DType::kInt64);
  } else {
    request.arguments.push_back({&loop.operands[Triangle::kDiagonal], triangle.diagonal_dtype, 0});
  }
  for_size(triangle.dtype, [&](auto size) {
    submit(TriangleBody<decltype(size)::value>{triangle.fill, triangle.upper}, request,
           Triangle::kIn);
  });
}

}  // namespace elemwise::cuda
