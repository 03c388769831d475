#include "torch/pages.h"

#include <ATen/Parallel.h>
#include <sys/mman.h>
#include <unistd.h>

namespace elemwise {
namespace {

constexpr int64_t kHugePage = 2 << 20;
// Below this, asking whether the memory is fresh would be a noticeable part of an op.
constexpr size_t kFewestBytes = kHugePage;
constexpr int64_t kPagesForAThread = 64;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

void* address(int64_t at) { return reinterpret_cast<void*>(at); }

// A heap grows at its end, so memory that is partly fresh is so there. Asking costs a twentieth of
// a cheap op on 2 MiB, so a page that was resident is taken to stay so for the next few calls.
bool is_fresh(int64_t last_page, int64_t page_size) {
  constexpr int kRemembered = 61, kCallsTrusted = 15;
  struct Resident {
    int64_t page;
    int calls_left;
  };
  thread_local Resident remembered[kRemembered];
  Resident& entry = remembered[last_page / page_size % kRemembered];
  if (entry.page == last_page && entry.calls_left-- > 0) return false;
  unsigned char state = 0;
  const bool fresh = mincore(address(last_page), page_size, &state) == 0 && !(state & 1);
  entry = {last_page, fresh ? 0 : kCallsTrusted};
  return fresh;
}

}  // namespace

// All of it is advice. Where the kernel refuses, the pages are faulted in as usual.
void prepare_pages(void* data, size_t bytes) {
  if (bytes < kFewestBytes) return;
  static const int64_t page = sysconf(_SC_PAGESIZE);
  const auto start = reinterpret_cast<int64_t>(data);
  const int64_t begin = (start + page - 1) & -page, end = (start + bytes) & -page;
  if (!is_fresh(end - page, page)) return;

  const auto populate = [&](int64_t from, int64_t to) {
    at::parallel_for(from / page, to / page, kPagesForAThread, [&](int64_t first, int64_t last) {
      madvise(address(first * page), (last - first) * page, kPopulateWrite);
    });
  };
  const int64_t first_huge = (begin + kHugePage - 1) & -kHugePage, last_huge = end & -kHugePage;
  if (first_huge >= last_huge) return populate(begin, end);
  // Huge pages are left to the op's own writes, which then find them in the cache.
  madvise(address(first_huge), last_huge - first_huge, MADV_HUGEPAGE);
  populate(begin, first_huge);
  populate(last_huge, end);
}

}  // namespace elemwise
