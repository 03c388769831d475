#include "cpu/jit/policy.h"

#include <atomic>
#include <cstdlib>
#include <string_view>

#include "cpu/jit/kernel_cache.h"
#include "cpu/tabulate.h"

namespace elemwise::cpu::jit {
namespace {

// The unit of work is a precompiled step on one element, which takes about 0.15 ns.
constexpr int64_t kWorkOfStarting = 1000;  // for each step
constexpr int64_t kHot = 25'000'000;
// Compiling takes longer for each step beyond this many, and so needs more work to pay.
constexpr int kUsualSteps = 32;

// Beyond this cost, LLVM would take seconds, and a kernel too much of the stack.
constexpr int kMostCost = 1100;

// The work that each program has done, by its hash. Two that collide are only compiled sooner.
std::atomic<uint32_t> work_done[1 << 14];

std::atomic<Mode> mode = [] {
  const char* const wanted = std::getenv("ELEMWISE_JIT");
  const std::string_view text = wanted ? wanted : "";
  return text == "0" ? Mode::kNever : text == "always" ? Mode::kAlways : Mode::kWhenHot;
}();

// Precompiled kernels take a flipped row or image through a buffer, and so are slower than usual.
bool reads_backwards(const Loop& loop) {
  return std::any_of(loop.operands, loop.operands + loop.operand_count, [&](const Strided& x) {
    return x.strides[0] < 0 || (loop.rank > 1 && x.strides[1] < 0 && loop.sizes[0] < kMaxBlock);
  });
}

}  // namespace

Mode exchange_mode(Mode wanted) { return mode.exchange(wanted); }

bool has_large_iota(const Program& program, const Loop& loop) {
  return std::any_of(program.nodes.begin(), program.nodes.end(), [&](const Node& node) {
    if (!node.is_iota) return false;
    const Strided& iota = loop.operands[node.operand];
    int64_t last = reinterpret_cast<intptr_t>(iota.data);
    for (int dim = 0; dim < loop.rank; ++dim)
      last += (loop.sizes[dim] - 1) * std::max<int64_t>(iota.strides[dim], 0);
    return last / size_of(node.dtype) > INT32_MAX;
  });
}

bool should_generate(const Program& program, const Loop& loop, const KernelSet& kernels) {
  int steps = 0, quantization_steps = 0;
  uint64_t hash = 0;
  for (const Node& node : program.nodes) {
    steps += node.is_step();
    quantization_steps += node.op == Op::quantize || node.op == Op::dequantize;
    hash = (hash ^ (int(node.dtype) | int(node.op) << 8 | node.args[0] << 16)) * 0x9e3779b97f4a7c15;
  }
  const Mode current = mode.load(std::memory_order_relaxed);
  if (current == Mode::kNever || kernels.generated.vector_bytes == 0 || !can_compile())
    return false;
  if (current == Mode::kWhenHot) {
    // A single op, quantized or not, has a kernel of its own.
    if (steps - quantization_steps <= 1 && loop.row_rank == 0 && program.summed == 0 &&
        !reads_backwards(loop))
      return false;
    std::atomic<uint32_t>& slot = work_done[hash >> 50];
    const int64_t work =
        (loop.element_count() + kWorkOfStarting) * std::clamp(steps, 2, kUsualSteps);
    const int64_t before = slot.load(std::memory_order_relaxed),
                  done = std::min(before + work, kHot);
    if (before != done) slot.store(done, std::memory_order_relaxed);
    if (done < kHot) return false;
  }
  return cost_of(program) <= kMostCost && !has_large_iota(program, loop) &&
         !is_best_as_table(program, loop);
}

}  // namespace elemwise::cpu::jit
