// Reads PTX, the assembly language that NVRTC makes.
#pragma once

#include <memory>
#include <string_view>

#include "kernel.h"

namespace gpu {

// Null if the module has no kernel of that name. Throws a Fault for any instruction of the kernel
// that the interpreter does not know, whether or not it would be reached.
std::shared_ptr<const Kernel> parse_kernel(std::string_view module, const std::string& name);

}  // namespace gpu
