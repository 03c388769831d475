#include "torch/threads.h"

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

namespace elemwise {

void run_on_threads(int64_t begin, int64_t end, int64_t grain,
                    c10::function_ref<void(int64_t, int64_t)> work) {
  // The C interface would turn an exception into a status, and lose its type and its message.
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;
  auto guarded = [&](int64_t first, int64_t last) {
    try {
      work(first, last);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  const auto call = [](int64_t first, int64_t last, void* context) {
    (*static_cast<decltype(guarded)*>(context))(first, last);
  };
  torch_parallel_for(begin, end, grain, call, &guarded);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace elemwise
