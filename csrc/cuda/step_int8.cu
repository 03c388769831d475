#include "cuda/step.h"

namespace elemwise::cuda {

template void run_step<int8_t>(const Request&, Op, DType);

}  // namespace elemwise::cuda
