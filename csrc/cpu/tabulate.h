// A program of one 8-bit input is a table of 256 entries.
#pragma once

#include <optional>

#include "cpu/lower.h"

namespace elemwise::cpu {

// An element of any dtype for each byte.
struct alignas(8) Table {
  uint8_t bytes[256 * 8];
};

// Says whether a look-up is faster than generated code too.
bool is_best_as_table(const Program& program, const Loop& loop);

// Where that pays, fills `table` by running the program itself, and gives the lookup in it.
std::optional<Lowered> tabulate(const Program& program, const Loop& loop, const KernelSet& kernels,
                                Table& table);

}  // namespace elemwise::cpu
