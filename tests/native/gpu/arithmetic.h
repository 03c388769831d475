// The instructions that touch only registers, as the PTX ISA manual defines them.
#pragma once

#include "kernel.h"

namespace gpu {

// By the whole opcode, such as add.rn.f32, so that no modifier is passed over. Null if unknown.
const Compute* find_arithmetic(const std::string& opcode, size_t operand_count);

}  // namespace gpu
