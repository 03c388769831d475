// A PTX kernel, in the form in which the interpreter runs it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace gpu {

// What a kernel did wrong, or what the interpreter does not know.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A warp is 32 threads, its lanes. An instruction runs on those lanes that a Mask names.
constexpr int kLanes = 32;
using Mask = uint32_t;
using Register = std::array<uint64_t, kLanes>;

template <class Visit>
void for_lanes(Mask mask, Visit visit) {
  if (mask == ~Mask{0}) {
    for (int lane = 0; lane < kLanes; ++lane) visit(lane);
  } else {
    for (; mask != 0; mask &= mask - 1) visit(__builtin_ctz(mask));
  }
}

// A generic address has its space in the top byte. Global memory is the host's own.
enum class Space : uint64_t { kGlobal, kShared, kLocal, kParam, kConst, kGeneric };
constexpr uint64_t window_of(Space space) {
  return space == Space::kGeneric ? 0 : uint64_t(space) << 56;
}

// The first registers of every kernel.
enum Special {
  kThreadIndex,
  kLaneIndex,
  kBlockIndex,
  kBlockSize,
  kGridSize,
  kCarry,
  kSpecialCount
};

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// Every operand is a register: a literal has one that is filled before the kernel starts.
using Operands = std::vector<int>;
using Compute = std::function<void(Register*, const int* operands, Mask)>;

struct Instruction {
  enum Kind {
    kCompute,
    kLoad,
    kStore,
    kAdd,
    kBranch,
    kExit,
    kAssert,
    kBarrier,
    kWarpBarrier,
    kShuffle
  };

  Kind kind = kCompute;
  std::string text;
  int guard = -1;  // the predicate that it runs under
  bool is_guard_negated = false;
  Operands operands;  // the results first. Of an access to memory, the values
  const Compute* compute = nullptr;
  size_t target = 0;  // of a branch
  Shuffle shuffle{};

  // Of a load, a store or an atomic addition, which reaches `base` + `offset` in `space`.
  Space space{};
  int base = 0, element_bytes = 0;
  uint64_t offset = 0;
  bool is_signed = false;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  int register_count = kSpecialCount;
  std::vector<std::pair<int, uint64_t>> literals;     // register and value
  std::vector<std::pair<size_t, size_t>> parameters;  // offset and size
  size_t parameter_bytes = 0, local_bytes = 0, static_shared_bytes = 0;
  std::string constants;  // the module's variables, which are only read
  uint64_t most_threads = 1024;
};

}  // namespace gpu
