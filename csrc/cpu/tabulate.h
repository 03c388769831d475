// A program from one byte to another is a table of 256 entries.
#pragma once

#include <optional>

#include "cpu/lower.h"

namespace elemwise::cpu {

// Where that pays, fills `table` by running the program itself, and gives the lookup in it.
std::optional<Lowered> tabulate(const Program& program, const Loop& loop, const KernelSet& kernels,
                                uint8_t (&table)[256]);

}  // namespace elemwise::cpu
