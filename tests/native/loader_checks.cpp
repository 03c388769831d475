// Runs csrc/cuda/launch.cpp and loader.cpp over the stand-in, which ends the process if a kernel is
// launched after it was unloaded, or unloaded while it may run. Empty kernels take the place of
// NVRTC's, since it takes more than a thousand to fill the cache.
#include <atomic>
#include <cassert>
#include <thread>
#include <utility>

#include "cuda/compiler.h"
#include "cuda/launch.h"
#include "gpu/machine.h"

using namespace elemwise;
using gpu::current_device;

namespace {

std::atomic<int> compiles;
bool gives_nonsense;
std::function<void()> during_next_compile;
thread_local cudaStream_t stream;

struct Capture {
  Capture() {
    cudaStreamCreateWithPriority(&stream, 0, 0);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  }
  ~Capture() { cudaStreamEndCapture(std::exchange(stream, nullptr), nullptr); }
};

// Each number gives another kernel, and `constant` does not.
void run(int number, double constant = 1, bool wide = false) {
  constexpr DType kFloat32 = DType::kFloat32;
  Program program;
  NodeId value = program.input(1, kFloat32);
  for (int bit = 0; bit < 12; ++bit) {
    value = program.step(number >> bit & 1 ? Op::add : Op::mul, kFloat32, kFloat32,
                         {value, program.constant(Number(constant), kFloat32)});
  }
  program.outputs = {value};
  alignas(16) static char untouched[4];
  Loop loop;
  loop.rank = loop.sizes[0] = 1;
  loop.operand_count = 2;
  for (int i : {0, 1}) {
    loop.operands[i].data = untouched;
    loop.operands[i].strides[0] = sizeof untouched;
  }
  cuda::run(program, loop, {stream, nullptr, nullptr, wide ? int64_t{1} << 40 : 0});
}

int loaded_count() { return gpu::machine().loaded_libraries; }

void each_device_and_width_compiles_once() {
  for (double constant : {1.0, 2.5}) {
    for (int device : {0, 1}) {
      cudaSetDevice(device);
      for (bool wide : {false, true}) run(0, constant, wide);
    }
  }
  assert(compiles == 4);
}

void a_failure_is_named_and_not_remembered() {
  gives_nonsense = true;
  try {
    run(1);
    assert(false);
  } catch (const std::runtime_error& error) {
    assert(error.what() == std::string("elemwise: could not load the kernel: the code is not PTX"));
  }
  gives_nonsense = false;
  run(1);
}

void old_kernels_are_unloaded_unless_a_graph_has_them() {
  Capture(), run(1);
  const int before = compiles;
  for (int number = 2; number < 1202; ++number) {
    run(number);
    run(0);  // which therefore stays
    assert(current_device() == 1);
  }
  assert(compiles == before + 1200 && loaded_count() == 1024 + 1);
}

// A thread remembers its calls, and another thread may unload their kernels meanwhile.
void a_warm_call_reloads_its_kernel() {
  run(1300), run(1300);
  std::thread([] {
    cudaSetDevice(1);
    for (int number = 3072; number < 3072 + 1024; ++number) run(number);
  }).join();
  const int before = compiles;
  run(1300), run(1300);
  assert(compiles == before + 1 && loaded_count() == 1024 + 1);
}

void kernels_serve_in_another_context_which_stays_current() {
  cudaSetDevice(0);
  run(1500);
  CUctx_st green{0};
  cuCtxSetCurrent(&green);
  const int before = compiles;
  for (int number : {1500, 1501, 1501}) {  // a new one unloads a kernel of the other device
    run(number);
    assert(gpu::this_thread().context == &green);
  }
  assert(compiles == before + 1);
  cudaSetDevice(1);
}

void threads_share_kernels() {
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([i] {
      if (i % 2 == 1) cudaSetDevice(1);  // the others start with no context
      for (int number = 2000; number < 2200; ++number) run(number);
    });
  }
  for (std::thread& thread : threads) thread.join();
  assert(loaded_count() == 1024 + 1);
}

void a_capture_unloads_nothing() {
  const int before = loaded_count();
  Capture(), run(3000), run(3001);
  assert(loaded_count() == before + 2);
  run(3002);
  assert(loaded_count() == before);

  during_next_compile = [] { std::thread(run, 3003, 1, false).join(); };
  cudaSetDevice(0);
  Capture(), run(3003);  // loses the race, and has a kernel to spare
}

void no_error_is_left_for_a_later_launch() {
  during_next_compile = [] { gpu::machine().is_broken = true; };
  run(3004);  // the wait before unloading fails
  assert(cudaGetLastError() == cudaSuccess);
  try {
    run(3004);
    assert(false);
  } catch (const std::runtime_error&) {
    assert(cudaGetLastError() == cudaSuccess);
  }
  gpu::machine().is_broken = false;
}

}  // namespace

std::string cuda::compile(const std::string&, int architecture) {
  assert(architecture == gpu::kArchitectures[current_device()]);
  ++compiles;
  if (during_next_compile) std::exchange(during_next_compile, nullptr)();
  if (gives_nonsense) return "nonsense";
  return ".target sm_" + std::to_string(architecture) + "\n.entry elemwise_fused() { ret; }";
}

int main() {
  each_device_and_width_compiles_once();
  a_failure_is_named_and_not_remembered();
  old_kernels_are_unloaded_unless_a_graph_has_them();
  a_warm_call_reloads_its_kernel();
  kernels_serve_in_another_context_which_stays_current();
  threads_share_kernels();
  a_capture_unloads_nothing();
  no_error_is_left_for_a_later_launch();
  std::puts("passed");
}
