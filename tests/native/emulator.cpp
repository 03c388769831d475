// A runner for CPU tensors that sends each call through the CUDA planning and kernels, with 32-bit
// and with 64-bit indices, and demands the CPU runner's bits from both.
#include <atomic>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/fused/loader.h"
#include "cuda/fused/recent.h"
#include "cuda/submit.h"
#include "ir/runner.h"

namespace {

using namespace elemwise;
using Elements = std::vector<uint64_t>;

const Runner* cpu;
std::atomic<int64_t> calls, generated_launches, skipped_launches;

// The host build of a generated source, from emulated/cuda/generated.h.
using Generated = void (*)(const void* parameters, uint32_t blocks, int shared_bytes);
// Gives null for a source that was not built, and its call is then left to the CPU.
Generated (*find_generated)(const char* source);
struct NotBuilt {};

struct Output {
  const Loop& loop;
  const Strided& operand;
  DType dtype;

  // Calls visit(element, number) with the element as an integer of its size. A memcpy for each
  // would go through the sanitizer's slow interceptor.
  template <class Visit>
  void for_each(Visit visit) const {
    int64_t number = 0;
    cuda::for_size(dtype, [&](auto size) {
      walk<cuda::Raw<decltype(size)::value>>(loop.rank - 1, operand.data, number, visit);
    });
  }

  template <class Element, class Visit>
  void walk(int dim, char* at, int64_t& number, Visit& visit) const {
    for (int64_t i = 0; i < loop.sizes[dim]; ++i, at += operand.strides[dim]) {
      dim == 0 ? visit(*reinterpret_cast<Element*>(at), number++)
               : walk<Element>(dim - 1, at, number, visit);
    }
  }

  Elements read() const {
    Elements elements(loop.element_count());
    for_each([to = elements.data()](auto element, int64_t i) { to[i] = element; });
    return elements;
  }

  void write(const Elements& elements) const {
    for_each([from = elements.data()](auto& element, int64_t i) { element = from[i]; });
  }

  bool is_an_input() const {
    const auto aliases = [&](const Strided& input) {
      return &input != &operand && input.data == operand.data;
    };
    return std::any_of(loop.operands, loop.operands + loop.operand_count, aliases);
  }

  bool is_nan(uint64_t element) const {
    return std::isnan(Number::load(&element, dtype).to_double());
  }

  void check(const Elements& expected, bool wide) const {
    const Elements actual = read();
    if (actual == expected) return;
    for (size_t i = 0; i < actual.size(); ++i) {
      if (actual[i] == expected[i] || (is_nan(actual[i]) && is_nan(expected[i]))) continue;
      throw std::logic_error("the CUDA kernel with " + std::string(wide ? "64" : "32") +
                             "-bit indices gave " + Number::load(&actual[i], dtype).to_string() +
                             " for element " + std::to_string(i) + " of output " +
                             std::to_string(&operand - loop.operands) + ", and the CPU " +
                             Number::load(&expected[i], dtype).to_string());
    }
  }
};

// It differs from each expected element and is never NaN, so a missed write shows.
Elements poison_for(Elements elements) {
  for (uint64_t& element : elements) element = element == 0x55 ? 0x66 : 0x55;
  return elements;
}

template <class OnCpu, class OnGrid>
void compare(const std::vector<Output>& outputs, std::ostream* plan, OnCpu on_cpu, OnGrid on_grid) {
  ++calls;
  const size_t count = outputs.size();
  std::vector<Elements> before(count), expected(count);
  for (size_t i = 0; i < count; ++i) {
    if (outputs[i].is_an_input()) before[i] = outputs[i].read();
  }
  on_cpu();
  for (size_t i = 0; i < count; ++i) {
    expected[i] = outputs[i].read();
    if (!outputs[i].is_an_input()) before[i] = poison_for(expected[i]);
  }
  for (bool wide : {true, false}) {
    for (size_t i = 0; i < count; ++i) outputs[i].write(before[i]);
    try {
      on_grid(cuda::Context{nullptr, wide ? nullptr : plan, wide});
      for (size_t i = 0; i < count; ++i) outputs[i].check(expected[i], wide);
    } catch (NotBuilt) {
      ++skipped_launches;
      for (size_t i = 0; i < count; ++i) outputs[i].write(expected[i]);
    }
  }
}

class Emulator final : public Runner {
  bool run(const Program& program, const Loop& loop, std::ostream* plan) const override {
    bool ok = true;
    std::vector<Output> outputs;
    for (NodeId id : program.outputs)
      outputs.push_back({loop, loop.operands[outputs.size()], program.nodes[id].dtype});
    compare(
        outputs, plan, [&] { ok = cpu->run(program, loop, nullptr); },
        [&](const cuda::Context& context) { cuda::run(program, loop, context); });
    return ok;
  }

  void run(const Triangle& triangle, std::ostream* plan) const override {
    Loop loop;
    triangle.as_loop(loop);
    compare(
        {{loop, loop.operands[0], triangle.dtype}}, plan, [&] { cpu->run(triangle, nullptr); },
        [&](const cuda::Context& context) { cuda::run(triangle, context); });
  }
};

}  // namespace

// Goes by the same keys as the real loader, so that recipes which wrongly share one give wrong
// bits.
void cuda::launch_fused(const Recipe& recipe, bool wide, const void* parameters, uint32_t blocks,
                        int shared_bytes, void*) {
  static Recent<Generated> known(1024);
  ++generated_launches;
  const Generated kernel = *known.get(recipe.key(wide), [&] {
    return std::make_shared<Generated>(find_generated(generate_source(recipe, wide).c_str()));
  });
  if (kernel == nullptr) throw NotBuilt();
  kernel(parameters, blocks, shared_bytes);
}

extern "C" const Runner* emulator_over(const Runner* cpu_runner, Generated (*find)(const char*)) {
  static const Emulator emulator;
  cpu = cpu_runner;
  find_generated = find;
  return &emulator;
}

extern "C" int64_t emulated_calls() { return calls; }
extern "C" int64_t emulated_generated_launches() { return generated_launches; }
extern "C" int64_t emulated_skipped_launches() { return skipped_launches; }
