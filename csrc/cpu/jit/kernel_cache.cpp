#include "cpu/jit/kernel_cache.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <future>

#include "ir/recent.h"

namespace elemwise::cpu::jit {
namespace {

struct Cache {
  std::mutex lock;  // guards the rest
  Compiler compiler;
  Recent<const Code> kernels{kMostKernels};
  Statistics statistics;
};

std::atomic<bool> is_working{false};

// It is never destroyed, since other threads may still run kernels at exit.
Cache& cache() {
  static Cache& only = *new Cache;
  return only;
}

// A child must not inherit the lock from a thread that it lacks.
void lock_cache() { cache().lock.lock(); }
void unlock_cache() { cache().lock.unlock(); }
const int kForkHandlers = pthread_atfork(lock_cache, unlock_cache, unlock_cache);

std::shared_ptr<const Code> compile(const KernelSpec& spec) {
  const auto start = std::chrono::steady_clock::now();
  // The caller's stack may be too small for LLVM.
  const std::string object =
      std::async(std::launch::async, [&] { return cache().compiler(text_of(spec)); }).get();
  auto code = std::make_shared<const Code>(object);
  Statistics& statistics = cache().statistics;
  ++statistics.compiled;
  statistics.seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return code;
}

}  // namespace

void set_compiler(Compiler compiler) {
  const std::lock_guard locked(cache().lock);
  cache().compiler = std::move(compiler);
  cache().statistics.failure.clear();
  is_working = true;
}

Bound kernel_for(const KernelSpec& spec) {
  const std::string key = spec.key();
  const std::lock_guard locked(cache().lock);
  if (!is_working) return {};
  try {
    return {cache().kernels.get(key, [&] { return compile(spec); }), spec.constants()};
  } catch (const std::runtime_error& error) {
    cache().statistics.failure = error.what();
    is_working = false;
    return {};
  }
}

bool can_compile() { return is_working.load(std::memory_order_relaxed); }

Statistics statistics() {
  const std::lock_guard locked(cache().lock);
  return cache().statistics;
}

}  // namespace elemwise::cpu::jit
