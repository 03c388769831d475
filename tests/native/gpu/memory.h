// Memory that knows its bounds, which of its bytes were written, and who touched them.
#pragma once

#include <map>
#include <memory>

#include "kernel.h"

namespace gpu {

// Untouched pages cost nothing, so a test can put operands gigabytes apart.
class Region {
 public:
  Region(const char* name, size_t size);
  Region(const Region&) = delete;
  ~Region();

  uint64_t address() const { return reinterpret_cast<uint64_t>(data_); }
  size_t size() const { return size_; }
  const char* read(uint64_t offset, size_t bytes) const;
  char* write(uint64_t offset, size_t bytes);
  void forget_contents();

 private:
  void check_bounds(uint64_t offset, size_t bytes) const;

  const char* const name_;
  const size_t size_;
  char* const data_;
  char* const is_written_;  // for each byte
};

// What cudaMalloc gave out on one device.
class GlobalMemory {
 public:
  uint64_t allocate(size_t bytes);
  bool free(uint64_t address);
  // The allocation that holds an address or ends at it, or null.
  Region* find(uint64_t address);

 private:
  std::map<uint64_t, std::unique_ptr<Region>> allocations_;
  Region* last_found_ = nullptr;
};

// Two threads race if they touch a byte of shared memory, one of them writes, and no barrier that
// both pass lies between.
class RaceDetector {
 public:
  RaceDetector(size_t bytes, int warps) : history_(bytes), warp_phases_(warps) {}

  void note(int thread, uint64_t offset, size_t bytes, bool writes);
  void pass_barrier() { ++phase_; }
  void pass_warp_barrier(int warp) { ++warp_phases_[warp]; }

 private:
  static constexpr int kSeveral = -1;
  struct Access {
    int thread, warp;  // either may be kSeveral
    uint32_t phase = 0, warp_phase = 0;
  };
  struct History {
    Access write, reads;
  };

  bool is_behind_a_barrier(const Access& earlier, const Access& now) const;

  std::vector<History> history_;
  uint32_t phase_ = 1;
  std::vector<uint32_t> warp_phases_;
};

}  // namespace gpu
