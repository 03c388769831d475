#include "cuda/launch.h"

#include <ostream>
#include <stdexcept>
#include <unordered_map>

#include "cuda/loader.h"
#include "cuda/recipe.h"

namespace elemwise::cuda {
namespace {

// The limit since CUDA 12.1.
constexpr size_t kMaxParameterBytes = 32764;
constexpr size_t kMostCallsOfAThread = 1024;

// Writes the fields of Parameters in kernels/thread.h.
class ParameterWriter {
 public:
  explicit ParameterWriter(const Stage& stage) : is_wide_(stage.layout.tiling.is_wide) {
    const auto& [task, layout] = stage;
    const std::vector<const Operand*> operands = task.operands();
    for (const Operand* operand : operands) add(operand->address.offset, 8);
    for (int64_t count : {task.length(), task.row_count(), layout.part_length(), layout.warps,
                          layout.filled_slots, layout.depth})
      add_index(count);
    add_divisor(layout.parts);
    add_divisor(layout.slices);
    for (int64_t size : task.sizes) add_divisor(size);
    for (const Operand* operand : operands) {
      for (int64_t stride : operand->strides) add_index(stride);
    }
    for (const Node& node : task.program.nodes) add(node.element, 4 * words_of(node));
  }

  std::vector<uint64_t> words() const {
    // There is room for one constant more, since a kernel with none has a word all the same.
    std::vector<uint64_t> words(bytes_.size() / 8 + 2);
    if (words.size() * 8 > kMaxParameterBytes) {
      throw std::length_error("elemwise.fused: the program's constants and operands take " +
                              std::to_string(words.size() * 8) +
                              " bytes, but a CUDA kernel has room for " +
                              std::to_string(kMaxParameterBytes) + "; split it in two");
    }
    std::memcpy(words.data(), bytes_.data(), bytes_.size());
    return words;
  }

 private:
  void add(uint64_t value, int bytes) {
    bytes_.append(reinterpret_cast<const char*>(&value), bytes);
  }
  void add_index(uint64_t value) { add(value, is_wide_ ? 8 : 4); }

  void add_divisor(uint64_t value) {
    int shift = 0;
    while ((uint64_t{1} << shift) < value) ++shift;
    const unsigned __int128 excess = (uint64_t{1} << shift) - value;
    add_index(value);
    add_index((excess << (is_wide_ ? 64 : 32)) / value + 1);
    add_index(shift);
  }

  const bool is_wide_;
  std::string bytes_;
};

struct Launch {
  // It does not keep the kernel loaded, since unloading one waits for its device.
  std::weak_ptr<LoadedKernel> kernel;
  std::vector<uint64_t> parameters;  // they start with each operand's offset from its base
  std::vector<int> bases;
  uint32_t blocks, threads;
};

// All that a call does, but for its addresses.
struct Call {
  std::vector<Launch> launches;
  int64_t scratch_bytes = 0;
};

using Kernels = std::vector<std::shared_ptr<LoadedKernel>>;

// Calls with the same key differ only in their addresses, and not in how those are aligned.
void write_key(std::string& key, const Program& program, const Loop& loop, const Context& context,
               int device, bool is_guarded) {
  key.clear();
  append_steps(key, program);
  SmallVector<int64_t, 256> words;
  words = {device, is_guarded, context.assumed_elements, program.summed, loop.rank, loop.row_rank};
  for (const Node& node : program.nodes) {
    if (node.kind == Node::Kind::kConstant) words.push_back(node.element);
    if (node.is_iota) words.push_back(reinterpret_cast<intptr_t>(loop.operands[node.operand].data));
  }
  for (int dim = 0; dim < loop.rank; ++dim) words.push_back(loop.sizes[dim]);
  for (int i = 0; i < loop.operand_count; ++i) {
    words.push_back(reinterpret_cast<uintptr_t>(loop.operands[i].data) % 16);
    words.push_back(operand_before(loop, i));
    for (int dim = 0; dim < loop.rank; ++dim) words.push_back(loop.operands[i].strides[dim]);
  }
  append_bytes(key, words.begin(), words.size());
  if (const char* x = std::getenv("TUNE")) key += x;  // TUNE
}

// Loads all kernels before any is launched, so that a failure leaves the operands as they were.
Call plan_call(const Task& task, const Context& context, const Stream& stream, Kernels& kernels) {
  const Stages stages = lower(task, {stream.multiprocessors(), context.assumed_elements});
  Call call{{}, stages.scratch_bytes};
  for (const Stage& stage : stages.in_order) {
    const Recipe recipe(stage);
    Launch& launch = call.launches.emplace_back();
    launch.parameters = ParameterWriter(stage).words();
    for (const Operand* operand : stage.task.operands())
      launch.bases.push_back(operand->address.base);
    launch.blocks = stage.layout.blocks(stage.task);
    launch.threads = stage.layout.threads();
    if (context.plan) {
      *context.plan << "kernel from NVRTC, in " << launch.blocks << " blocks of " << launch.threads
                    << " threads\n"
                    << generate_source(recipe);
    }
    launch.kernel =
        kernels.emplace_back(stream.load(recipe.key(), [&] { return generate_source(recipe); }));
  }
  return call;
}

// False if one of them has been unloaded.
bool hold_kernels(const Call& call, Kernels& kernels) {
  for (const Launch& launch : call.launches) {
    if (!kernels.emplace_back(launch.kernel.lock())) return false;
  }
  return true;
}

}  // namespace

void run(const Program& program, const Loop& loop, const Context& context, bool is_guarded) {
  // Each thread has its own, so that a warm call takes no lock and allocates nothing.
  static thread_local std::unordered_map<std::string, Call> calls;
  static thread_local std::string key;
  const Stream stream(context.stream);
  write_key(key, program, loop, context, stream.device(), is_guarded);
  Kernels kernels;
  auto found = calls.find(key);
  if (found == calls.end() || context.plan || !hold_kernels(found->second, kernels)) {
    Task task(program, loop);
    if (is_guarded) task.guard = task.program.nodes[task.program.outputs[0]].args[0];
    kernels.clear();
    Call call = plan_call(task, context, stream, kernels);
    if (calls.size() == kMostCallsOfAThread) calls.clear();
    found = calls.insert_or_assign(key, std::move(call)).first;
  }
  const Call& call = found->second;
  const char* const scratch = call.scratch_bytes ? context.allocate(call.scratch_bytes) : nullptr;
  SmallVector<uint64_t, 256> parameters;
  for (size_t i = 0; i < kernels.size(); ++i) {
    const Launch& launch = call.launches[i];
    parameters.resize_uninitialised(launch.parameters.size());
    std::copy(launch.parameters.begin(), launch.parameters.end(), parameters.begin());
    for (size_t j = 0; j < launch.bases.size(); ++j) {
      const int base = launch.bases[j];
      if (base == Address::kNowhere) continue;
      parameters[j] += reinterpret_cast<uintptr_t>(
          base == Address::kScratch ? scratch : loop.operands[base].data);
    }
    stream.launch(*kernels[i], parameters.begin(), launch.blocks, launch.threads);
  }
}

}  // namespace elemwise::cuda
