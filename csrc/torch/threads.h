// Divides work among torch's threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace elemwise {

// Does what at::parallel_for does, with the OpenMP that torch was built with. That template would
// use our compiler's, and clang's would start a second pool that torch.set_num_threads cannot size.
void run_on_threads(int64_t begin, int64_t end, int64_t grain,
                    c10::function_ref<void(int64_t begin, int64_t end)> work);

}  // namespace elemwise
