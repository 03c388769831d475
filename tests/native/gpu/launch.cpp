#include "launch.h"

#include <algorithm>
#include <cstring>

namespace gpu {
namespace {

// Lanes of a warp that are at the same instruction.
struct Path {
  size_t next;
  Mask lanes;
  bool waits = false;  // at a barrier, or for the other lanes of a shuffle
};

struct Warp {
  int index;
  Register* registers;
  std::vector<Path> paths;

  Mask live() const {
    Mask lanes = 0;
    for (const Path& path : paths) lanes |= path.lanes;
    return lanes;
  }

  // Paths that meet become one. The last in the list is the one furthest behind.
  void add(Path path) {
    if (path.lanes == 0) return;
    const auto at = std::find_if(paths.begin(), paths.end(),
                                 [&](const Path& other) { return other.next <= path.next; });
    if (at != paths.end() && at->next == path.next) {
      *at = {path.next, path.lanes | at->lanes, path.waits && at->waits};
    } else {
      paths.insert(at, path);
    }
  }
};

// The sectors of global memory that one access of a warp touches.
class Sectors {
 public:
  // An aligned access lies within one.
  void add(uint64_t address) {
    const uint64_t sector = address / kBytes;
    if (sector <= highest_ && std::count(seen_, seen_ + count_, sector)) return;
    seen_[count_++] = sector;
    highest_ = std::max(highest_, sector);
  }
  int bytes() const { return count_ * kBytes; }

 private:
  static constexpr int kBytes = 32;
  uint64_t seen_[kLanes], highest_ = 0;
  int count_ = 0;
};

template <class T>
void add_to(char* at, uint64_t bits) {
  T sum, term;
  std::memcpy(&sum, at, sizeof sum);
  std::memcpy(&term, &bits, sizeof term);
  sum += term;
  std::memcpy(at, &sum, sizeof sum);
}

class Grid {
 public:
  Grid(const Launch& launch, GlobalMemory& global)
      : launch_(launch),
        kernel_(*launch.kernel),
        global_(global),
        warps_((launch.threads + kLanes - 1) / kLanes),
        shared_("shared memory", kernel_.static_shared_bytes + launch.dynamic_shared_bytes),
        parameters_("the parameters", launch.parameters.size()),
        constants_("constant memory", kernel_.constants.size()),
        races_(shared_.size(), warps_.size()),
        counts_{launch.blocks} {
    launch.parameters.copy(parameters_.write(0, parameters_.size()), parameters_.size());
    kernel_.constants.copy(constants_.write(0, constants_.size()), constants_.size());
    static thread_local std::vector<Register> registers;  // too large to allocate each time
    registers.resize(std::max(registers.size(), warps_.size() * kernel_.register_count));
    for (size_t i = 0; i < warps_.size(); ++i) {
      Register* const own = &registers[i * kernel_.register_count];
      warps_[i] = {int(i), own, {}};
      for (const auto& [number, value] : kernel_.literals) own[number].fill(value);
      own[kBlockSize].fill(launch.threads);
      own[kGridSize].fill(launch.blocks);
      for (int lane = 0; lane < kLanes; ++lane) {
        own[kLaneIndex][lane] = lane;
        own[kThreadIndex][lane] = i * kLanes + lane;
      }
    }
  }

  Counts run() {
    uint32_t block = 0;
    try {
      for (; block < launch_.blocks; ++block) run_block(block);
    } catch (const Fault& fault) {
      throw Fault(std::string(fault.what()) + "\n  at `" + current_->text + "`\n  in thread " +
                  std::to_string(thread_) + " of block " + std::to_string(block) + " of " +
                  kernel_.name);
    }
    return counts_;
  }

 private:
  void run_block(uint32_t block) {
    shared_.forget_contents();
    for (auto& [thread, region] : locals_) region.forget_contents();
    for (Warp& warp : warps_) {
      const int count = std::min<int>(kLanes, launch_.threads - warp.index * kLanes);
      warp.registers[kBlockIndex].fill(block);
      warp.paths = {{0, ~Mask{0} >> (kLanes - count)}};
    }
    do {
      races_.pass_barrier();
      for (Warp& warp : warps_) run_until_all_wait(warp);
    } while (release_barrier());
  }

  // False if every thread has ended.
  bool release_barrier() {
    const Instruction* barrier = nullptr;
    for (Warp& warp : warps_) {
      for (Path& path : warp.paths) {
        current_ = &kernel_.code[path.next];
        thread_ = warp.index * kLanes + __builtin_ctz(path.lanes);
        if (current_->kind != Instruction::kBarrier || (barrier && barrier != current_))
          throw Fault("deadlock: the threads that it waits for are waiting elsewhere");
        barrier = current_;
        path = {path.next + 1, path.lanes};
      }
    }
    return barrier != nullptr;
  }

  // Running the path that is furthest behind lets lanes meet again after a branch.
  void run_until_all_wait(Warp& warp) {
    while (true) {
      const auto found = std::find_if(warp.paths.rbegin(), warp.paths.rend(), [&](const Path& p) {
        return !p.waits || has_all_members(warp, p);  // those that it waited for may have ended
      });
      if (found == warp.paths.rend()) return;
      const Path path = *found;
      const auto behind = warp.paths.erase(std::next(found).base());
      follow(warp, {path.next, path.lanes},
             behind == warp.paths.begin() ? SIZE_MAX : behind[-1].next);
    }
  }

  // Until the path branches, waits, or catches up with the one at `ahead`.
  void follow(Warp& warp, Path path, size_t ahead) {
    for (; path.next != ahead; ++path.next) {
      const Instruction& instruction = *(current_ = &kernel_.code[path.next]);
      thread_ = warp.index * kLanes + __builtin_ctz(path.lanes);
      counts_.instructions += kLanes;
      const Mask lanes = path.lanes & guarded(warp, instruction);
      if (lanes == 0) continue;
      switch (instruction.kind) {
        case Instruction::kCompute:
          (*instruction.compute)(warp.registers, instruction.operands.data(), lanes);
          continue;
        case Instruction::kLoad:
          load(warp, instruction, lanes);
          continue;
        case Instruction::kStore:
        case Instruction::kAdd:
          store(warp, instruction, lanes);
          continue;
        case Instruction::kBranch:
          warp.add({instruction.target, lanes});
          break;
        case Instruction::kExit:
          break;
        case Instruction::kAssert:
          throw Fault("device-side assert triggered");
        case Instruction::kBarrier:
          warp.add({path.next, lanes, true});
          break;
        case Instruction::kWarpBarrier:
        case Instruction::kShuffle:
          const Mask others = warp.live() | (path.lanes & ~lanes);
          if (members(warp, instruction, lanes) & others) {
            warp.add({path.next, lanes, true});
            break;
          }
          exchange(warp, instruction, lanes, others);
          continue;
      }
      return warp.add({path.next + 1, path.lanes & ~lanes});
    }
    warp.add(path);
  }

  static Mask guarded(const Warp& warp, const Instruction& instruction) {
    if (instruction.guard < 0) return ~Mask{0};
    const Register& predicate = warp.registers[instruction.guard];
    Mask lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane) lanes |= Mask(predicate[lane] & 1) << lane;
    return instruction.is_guard_negated ? ~lanes : lanes;
  }

  // The lanes that a shuffle or warp barrier waits for.
  static Mask members(const Warp& warp, const Instruction& instruction, Mask lanes) {
    Mask all = 0;
    for_lanes(lanes, [&](int lane) {
      const Mask named = warp.registers[instruction.operands.back()][lane];
      if (!(named >> lane & 1)) throw Fault("a lane is missing from its own member mask");
      all |= named;
    });
    return all;
  }

  bool has_all_members(const Warp& warp, const Path& path) const {
    const Instruction& instruction = kernel_.code[path.next];
    return instruction.kind != Instruction::kBarrier &&
           !(members(warp, instruction, path.lanes) & warp.live() & ~path.lanes);
  }

  void exchange(Warp& warp, const Instruction& instruction, Mask lanes, Mask others) {
    if (instruction.kind == Instruction::kWarpBarrier) {
      if (others != 0) throw Fault("unknown instruction: a barrier for part of a warp");
      return races_.pass_warp_barrier(warp.index);
    }
    const auto operand = [&](int i) -> Register& {
      return warp.registers[instruction.operands[i]];
    };
    const Register values = operand(2);
    for_lanes(lanes, [&](int lane) {
      const int by = operand(3)[lane] & 31, limits = operand(4)[lane], group = limits >> 8 & 31;
      const int bound = (lane & group) | (limits & 31 & ~group);
      const int wanted[] = {lane - by, lane + by, lane ^ by, (lane & group) | (by & ~group)};
      int source = wanted[int(instruction.shuffle)];
      const bool exists = instruction.shuffle == Shuffle::kUp ? source >= bound : source <= bound;
      if (!exists) source = lane;
      if (!((lanes & operand(5)[lane]) >> source & 1))
        throw Fault("a shuffle reads lane " + std::to_string(source) + ", which takes no part");
      operand(0)[lane] = values[source];
      operand(1)[lane] = exists;
    });
  }

  void load(Warp& warp, const Instruction& instruction, Mask lanes) {
    const auto value_at = [&](const char* at, size_t i) {
      const int bytes = instruction.element_bytes, unused = 64 - 8 * bytes;
      uint64_t value = 0;
      std::memcpy(&value, at + i * bytes, bytes);
      return instruction.is_signed ? int64_t(value << unused) >> unused : value;
    };
    // Most loads are of a parameter that all lanes share, and one check does for them all.
    const Register& base = warp.registers[instruction.base];
    const int first = __builtin_ctz(lanes);
    uint64_t spread = instruction.space != Space::kParam;
    for_lanes(lanes, [&](int lane) { spread |= base[lane] ^ base[first]; });
    Sectors sectors;
    for_lanes(spread ? lanes : Mask{1} << first, [&](int lane) {
      const auto [region, offset] = reach(warp, instruction, lane, sectors);
      const char* const at = region->read(offset, bytes_of(instruction));
      for (size_t i = 0; i < instruction.operands.size(); ++i) {
        Register& result = warp.registers[instruction.operands[i]];
        const uint64_t value = value_at(at, i);
        for_lanes(spread ? Mask{1} << lane : lanes, [&](int to) { result[to] = value; });
      }
      if (region == &shared_) races_.note(thread_, offset, bytes_of(instruction), false);
    });
    counts_.bytes_read += sectors.bytes();
  }

  void store(Warp& warp, const Instruction& instruction, Mask lanes) {
    Sectors sectors;
    for_lanes(lanes, [&](int lane) {
      const auto [region, offset] = reach(warp, instruction, lane, sectors);
      if (region == &parameters_ || region == &constants_) throw Fault("write to read-only memory");
      const bool adds = instruction.kind == Instruction::kAdd;
      if (adds) region->read(offset, bytes_of(instruction));
      char* at = region->write(offset, bytes_of(instruction));
      for (int operand : instruction.operands) {
        const uint64_t& value = warp.registers[operand][lane];
        if (adds) {
          instruction.element_bytes == 4 ? add_to<float>(at, value) : add_to<double>(at, value);
        } else {
          std::memcpy(at, &value, instruction.element_bytes);
        }
        at += instruction.element_bytes;
      }
      if (region == &shared_) races_.note(thread_, offset, bytes_of(instruction), true);
    });
    counts_.bytes_written += sectors.bytes();
  }

  static size_t bytes_of(const Instruction& access) {
    return access.operands.size() * access.element_bytes;
  }

  // The region that a lane's load or store lies in, and where in it.
  std::pair<Region*, uint64_t> reach(const Warp& warp, const Instruction& access, int lane,
                                     Sectors& sectors) {
    thread_ = warp.index * kLanes + lane;
    uint64_t address = warp.registers[access.base][lane] + access.offset;
    if (access.space == Space::kShared) address = uint32_t(address);  // it may have 32 bits
    address += window_of(access.space);
    if (address & (bytes_of(access) - 1))
      throw Fault("misaligned address for " + std::to_string(bytes_of(access)) + " bytes");
    const Space space = Space(address >> 56);
    const bool is_variable = access.space == Space::kGlobal && space == Space::kConst;
    if (space == access.space || access.space == Space::kGeneric || is_variable) {
      const uint64_t offset = address - window_of(space);
      if (space == Space::kShared) return {&shared_, offset};
      if (space == Space::kParam) return {&parameters_, offset};
      if (space == Space::kConst) return {&constants_, offset};
      if (space == Space::kLocal)
        return {&locals_.try_emplace(thread_, "local memory", kernel_.local_bytes).first->second,
                offset};
      if (Region* const found = global_.find(address)) {
        sectors.add(address);
        return {found, address - found->address()};
      }
    }
    throw Fault("out of bounds: the address is in no allocation of this device");
  }

  const Launch& launch_;
  const Kernel& kernel_;
  GlobalMemory& global_;
  std::vector<Warp> warps_;
  Region shared_, parameters_, constants_;
  std::map<int, Region> locals_;  // of the threads that have used theirs
  RaceDetector races_;
  Counts counts_;
  // For a fault's message.
  const Instruction* current_ = nullptr;
  int thread_ = 0;
};

}  // namespace

Counts run(const Launch& launch, GlobalMemory& memory) { return Grid(launch, memory).run(); }

}  // namespace gpu
