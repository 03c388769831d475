#include "cpu/scratch.h"

#include <algorithm>
#include <vector>

namespace elemwise::cpu {

char* working_memory(int64_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  static thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), ceil_div(bytes, sizeof(Line))));
  return reinterpret_cast<char*>(lines.data());
}

}  // namespace elemwise::cpu
