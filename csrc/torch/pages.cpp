#include "torch/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

#include "torch/threads.h"

namespace elemwise {

#ifdef __linux__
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

// Only in this mode does a request matter, and only in it does withdrawing one restore the default.
bool asks_for_huge_pages() {
  const char* const wanted = std::getenv("ELEMWISE_HUGE_PAGES");
  if (wanted != nullptr && std::string_view(wanted) == "0") return false;
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return modes.find("[madvise]") != modes.npos;
}

}  // namespace

void WithdrawHugePages::operator()(void* start) const { madvise(start, bytes, MADV_NOHUGEPAGE); }

// All of it is advice. Where the kernel refuses, the pages are faulted in as usual.
HugePageRequest prepare_pages(const at::TensorBase& tensor) {
  const size_t bytes = tensor.nbytes();
  if (bytes < kFewestBytes || !tensor.is_cpu()) return nullptr;
  static const int64_t page = sysconf(_SC_PAGESIZE);
  const auto start = reinterpret_cast<int64_t>(tensor.const_data_ptr());
  const int64_t begin = (start + page - 1) & -page, end = (start + bytes) & -page;
  if (!is_fresh(end - page, page)) return nullptr;

  const auto populate = [&](int64_t from, int64_t to) {
    run_on_threads(from / page, to / page, kPagesForAThread, [&](int64_t first, int64_t last) {
      madvise(address(first * page), (last - first) * page, kPopulateWrite);
    });
  };
  const int64_t first_huge = (begin + kHugePage - 1) & -kHugePage, last_huge = end & -kHugePage;
  static const bool asks = asks_for_huge_pages();
  if (first_huge >= last_huge || !asks) {
    populate(begin, end);
    return nullptr;
  }
  // Huge pages are left to the op's own writes, which then find them in the cache.
  const size_t huge_bytes = last_huge - first_huge;
  madvise(address(first_huge), huge_bytes, MADV_HUGEPAGE);
  HugePageRequest request(address(first_huge), {huge_bytes});
  populate(begin, first_huge);
  populate(last_huge, end);
  return request;
}
#else
void WithdrawHugePages::operator()(void*) const {}
HugePageRequest prepare_pages(const at::TensorBase&) { return nullptr; }
#endif

}  // namespace elemwise
