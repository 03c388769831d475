// A runner for CPU tensors that sends each call through the CUDA planning and kernels, with 32-bit
// and with 64-bit indices, and demands the CPU runner's bits from both.
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/request.h"
#include "plan/runner.h"

namespace {

using namespace elemwise;
using Elements = std::vector<uint64_t>;

const Runner* cpu;
int64_t calls = 0;

// The first operand of a loop.
struct Output {
  const Loop& loop;
  DType dtype;

  template <class Visit>
  void for_each(Visit visit) const {
    int64_t number = 0;
    walk(loop.rank - 1, loop.operands[0].data, number, visit);
  }

  template <class Visit>
  void walk(int dim, char* at, int64_t& number, Visit& visit) const {
    for (int64_t i = 0; i < loop.sizes[dim]; ++i, at += loop.operands[0].strides[dim]) {
      dim == 0 ? visit(at, number++) : walk(dim - 1, at, number, visit);
    }
  }

  Elements read() const {
    Elements elements(loop.element_count());
    for_each([&](char* at, int64_t i) { std::memcpy(&elements[i], at, size_of(dtype)); });
    return elements;
  }

  void write(const Elements& elements) const {
    for_each([&](char* at, int64_t i) { std::memcpy(at, &elements[i], size_of(dtype)); });
  }

  bool is_an_input() const {
    const auto aliases = [&](const Strided& input) { return input.data == loop.operands[0].data; };
    return std::any_of(loop.operands + 1, loop.operands + loop.operand_count, aliases);
  }

  bool is_nan(uint64_t element) const {
    return std::isnan(Number::load(&element, dtype).to_double());
  }
};

template <class OnCpu, class OnGrid>
void compare(const Output& output, OnCpu on_cpu, OnGrid on_grid) {
  ++calls;
  const bool in_place = output.is_an_input();
  Elements before = in_place ? output.read() : Elements();
  on_cpu();
  const Elements expected = output.read();
  // The poison differs from each expected element and is never NaN, so a missed write shows.
  for (size_t i = 0; !in_place && i < expected.size(); ++i)
    before.push_back(expected[i] == 0x55 ? 0x66 : 0x55);
  for (bool wide : {true, false}) {
    output.write(before);
    on_grid(cuda::Context{nullptr, wide});
    const Elements actual = output.read();
    for (size_t i = 0; i < actual.size(); ++i) {
      if (actual[i] == expected[i] || (output.is_nan(actual[i]) && output.is_nan(expected[i])))
        continue;
      throw std::logic_error(
          "the CUDA kernel with " + std::string(wide ? "64" : "32") + "-bit indices gave " +
          Number::load(&actual[i], output.dtype).to_string() + " for element " + std::to_string(i) +
          ", and the CPU " + Number::load(&expected[i], output.dtype).to_string());
    }
  }
}

class Emulator final : public Runner {
  bool run(const Program& program, const Loop& loop) const override {
    bool ok = true;
    compare(
        {loop, program.nodes[program.outputs[0]].dtype}, [&] { ok = cpu->run(program, loop); },
        [&](const cuda::Context& context) { cuda::run(program, loop, context); });
    return ok;
  }

  void run(const Triangle& triangle) const override {
    Loop loop;
    triangle.as_loop(loop);
    compare(
        {loop, triangle.dtype}, [&] { cpu->run(triangle); },
        [&](const cuda::Context& context) { cuda::run(triangle, context); });
  }
};

}  // namespace

extern "C" const Runner* emulator_over(const Runner* cpu_runner) {
  static const Emulator emulator;
  cpu = cpu_runner;
  return &emulator;
}

extern "C" int64_t emulated_calls() { return calls; }
