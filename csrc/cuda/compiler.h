// Compiles generated sources with NVRTC, and keeps what it makes on disk.
#pragma once

#include <string>

namespace elemwise::cuda {

// The cubin for an architecture such as 90. For one that NVRTC does not know it is the PTX of the
// nearest older one, which the driver loads in the same way. Threads may call it at once.
std::string compile(const std::string& source, int architecture);

}  // namespace elemwise::cuda
