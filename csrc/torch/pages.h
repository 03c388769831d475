// A large allocation often comes fresh from the kernel, and faulting it in 4 KiB at a time takes
// several times as long as an op.
#pragma once

#include <cstddef>

namespace elemwise {

// For new memory that is about to be written in full.
void prepare_pages(void* data, size_t bytes);

}  // namespace elemwise
