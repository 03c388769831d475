#include "cuda/step.h"

namespace elemwise::cuda {

template void run_step<float>(const Request&, Op, DType);

}  // namespace elemwise::cuda
