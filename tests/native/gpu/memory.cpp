#include "memory.h"

#include <sys/mman.h>

#include <cstring>

namespace gpu {
namespace {

// The data, a record of as many bytes, and one more so that no mapping is empty.
size_t mapped_bytes(size_t size) { return 2 * size + 1; }

char* map(size_t bytes) {
  void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return static_cast<char*>(start);
}

}  // namespace

Region::Region(const char* name, size_t size)
    : name_(name), size_(size), data_(map(mapped_bytes(size))), is_written_(data_ + size) {}

Region::~Region() { munmap(data_, mapped_bytes(size_)); }

void Region::check_bounds(uint64_t offset, size_t bytes) const {
  if (offset <= size_ && bytes <= size_ - offset) return;
  throw Fault("out of bounds: " + std::to_string(bytes) + " bytes at offset " +
              std::to_string(offset) + " of " + std::to_string(size_) + " bytes of " + name_);
}

const char* Region::read(uint64_t offset, size_t bytes) const {
  check_bounds(offset, bytes);
  if (const void* const gap = std::memchr(is_written_ + offset, 0, bytes)) {
    throw Fault("read of unwritten memory: byte " +
                std::to_string(static_cast<const char*>(gap) - is_written_) + " of " + name_);
  }
  return data_ + offset;
}

char* Region::write(uint64_t offset, size_t bytes) {
  check_bounds(offset, bytes);
  std::memset(is_written_ + offset, 1, bytes);
  return data_ + offset;
}

void Region::forget_contents() { std::memset(is_written_, 0, size_); }

uint64_t GlobalMemory::allocate(size_t bytes) {
  auto region = std::make_unique<Region>("global memory", bytes);
  const uint64_t address = region->address();
  allocations_[address] = std::move(region);
  return address;
}

bool GlobalMemory::free(uint64_t address) {
  last_found_ = nullptr;
  return allocations_.erase(address);
}

Region* GlobalMemory::find(uint64_t address) {
  const auto holds = [&](const Region* r) { return r && address - r->address() <= r->size(); };
  if (holds(last_found_)) return last_found_;
  const auto next = allocations_.upper_bound(address);
  if (next == allocations_.begin()) return nullptr;
  last_found_ = std::prev(next)->second.get();
  return holds(last_found_) ? last_found_ : nullptr;
}

bool RaceDetector::is_behind_a_barrier(const Access& earlier, const Access& now) const {
  return earlier.phase != now.phase ||
         (earlier.warp == now.warp && earlier.warp_phase != now.warp_phase);
}

void RaceDetector::note(int thread, uint64_t offset, size_t bytes, bool writes) {
  const Access now{thread, thread / kLanes, phase_, warp_phases_[thread / kLanes]};
  for (uint64_t at = offset; at < offset + bytes; ++at) {
    const auto check = [&](const Access& earlier, const char* deed) {
      if (earlier.thread == thread || is_behind_a_barrier(earlier, now)) return;
      throw Fault("shared-memory race: another thread has " + std::string(deed) + " byte " +
                  std::to_string(at) + " since the last barrier");
    };
    auto& [write, reads] = history_[at];
    check(write, "written");
    if (writes) {
      check(reads, "read");
      write = now;
    } else if (is_behind_a_barrier(reads, now)) {
      reads = now;
    } else {
      if (reads.thread != now.thread) reads.thread = kSeveral;
      if (reads.warp != now.warp) reads.warp = kSeveral;
    }
  }
}

}  // namespace gpu
