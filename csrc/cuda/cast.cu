#include "cuda/kernels/map.h"
#include "cuda/submit.h"

namespace elemwise::cuda {

void run_cast(const Request& request) {
  for_size(request.arguments[1].dtype, [&](auto from) {
    for_size(request.arguments[0].dtype, [&](auto to) {
      submit(CastBody<decltype(from)::value, decltype(to)::value>{}, request);
    });
  });
}

}  // namespace elemwise::cuda
