#include "cuda/launch.h"

#include <ostream>
#include <unordered_map>

#include "cuda/loader.h"
#include "cuda/parameters.h"
#include "cuda/recipe.h"

namespace elemwise::cuda {
namespace {

constexpr size_t kMostCallsOfAThread = 1024;

using Kernels = std::vector<std::shared_ptr<LoadedKernel>>;

// Calls with one key differ only in their constants and their addresses, which are aligned alike.
void write_key(std::string& key, const Program& program, const Loop& loop, const Context& context,
               int device, bool is_guarded) {
  key.clear();
  append_steps(key, program);
  SmallVector<int64_t, 256> words;
  words = {device, is_guarded, context.assumed_elements, program.summed, loop.rank, loop.row_rank};
  for (const Node& node : program.nodes) {
    if (node.is_iota) words.push_back(reinterpret_cast<intptr_t>(loop.operands[node.operand].data));
  }
  for (int dim = 0; dim < loop.rank; ++dim) words.push_back(loop.sizes[dim]);
  for (int i = 0; i < loop.operand_count; ++i) {
    words.push_back(reinterpret_cast<uintptr_t>(loop.operands[i].data) % kPacketBytes);
    words.push_back(operand_before(loop, i));
    for (int dim = 0; dim < loop.rank; ++dim) words.push_back(loop.operands[i].strides[dim]);
  }
  append_bytes(key, words.begin(), words.size());
}

// The launches of all calls with one key.
class Call {
 public:
  // Loads all kernels before any is launched, so that a failure leaves the operands as they were.
  Call(const Program& program, const Loop& loop, bool is_guarded, const Context& context,
       const Stream& stream, Kernels& kernels) {
    const Program prepared = prepare_for_cuda(program);
    steps_ = code_of(prepared);
    note_constants(program);
    Task task(prepared, loop);
    if (is_guarded) task.guard = task.program.nodes[task.program.outputs[0]].args[0];
    Lowering lowering({stream.multiprocessors(), context.assumed_elements});
    lowering.lower(std::move(task));
    scratch_bytes_ = lowering.scratch_bytes;
    kernels.clear();
    for (const Stage& stage : lowering.stages) {
      Launch& launch = launches_.emplace_back(Launch{{},
                                                     ParameterBlock(stage),
                                                     uint32_t(stage.layout.blocks(stage.task)),
                                                     uint32_t(stage.layout.threads())});
      const Recipe recipe(stage);
      if (context.plan) {
        *context.plan << "kernel from NVRTC, in " << launch.blocks << " blocks of "
                      << launch.threads << " threads\n"
                      << generate_source(recipe);
      }
      launch.kernel =
          kernels.emplace_back(stream.load(recipe.key(), [&] { return generate_source(recipe); }));
    }
  }

  // False if the program's constants need other code, as an exponent of 2 does.
  bool take_constants(const Program& program) {
    size_t next = 0;
    const auto is_known = [&](const Node& node) {
      return node.kind != Node::Kind::kConstant || node.element == constants_[next++];
    };
    if (std::all_of(program.nodes.begin(), program.nodes.end(), is_known)) return true;
    const Program prepared = prepare_for_cuda(program);
    if (code_of(prepared) != steps_) return false;
    for (Launch& launch : launches_) launch.parameters.set_constants(prepared);
    note_constants(program);
    return true;
  }

  // False if one of them has been unloaded.
  bool hold_kernels(Kernels& kernels) const {
    return std::all_of(launches_.begin(), launches_.end(), [&](const Launch& launch) {
      return kernels.emplace_back(launch.kernel.lock()) != nullptr;
    });
  }

  void launch(const Loop& loop, const Context& context, const Stream& stream,
              const Kernels& kernels) const {
    const char* const scratch = scratch_bytes_ != 0 ? context.allocate(scratch_bytes_) : nullptr;
    ParameterBlock::Words words;
    for (size_t i = 0; i < launches_.size(); ++i) {
      launches_[i].parameters.write(loop, scratch, words);
      stream.launch(*kernels[i], words.begin(), launches_[i].blocks, launches_[i].threads);
    }
  }

 private:
  struct Launch {
    // It does not keep the kernel loaded, since unloading one waits for its device.
    std::weak_ptr<LoadedKernel> kernel;
    ParameterBlock parameters;
    uint32_t blocks, threads;
  };

  // Gives all of a prepared program that may reach a kernel's code.
  static std::string code_of(const Program& prepared) {
    std::string code;
    append_steps(code, prepared);
    for (const Node& node : prepared.nodes) {
      if (may_be_fixed(prepared, node)) code += char(node.element);
    }
    return code;
  }

  void note_constants(const Program& program) {
    constants_.clear();
    for (const Node& node : program.nodes) {
      if (node.kind == Node::Kind::kConstant) constants_.push_back(node.element);
    }
  }

  std::vector<Launch> launches_;
  int64_t scratch_bytes_;
  std::string steps_;
  std::vector<uint64_t> constants_;  // of the last call, as they were given
};

// Each thread has its own, so that a warm call takes no lock.
struct CallCache {
  std::unordered_map<std::string, Call> calls;
  std::string key;  // it keeps its memory from call to call
};

}  // namespace

void run(const Program& program, const Loop& loop, const Context& context, bool is_guarded) {
  static thread_local CallCache cache;
  auto& [calls, key] = cache;
  const Stream stream(context.stream);
  write_key(key, program, loop, context, stream.device(), is_guarded);
  Kernels kernels;
  auto found = calls.find(key);
  if (found == calls.end() || context.plan || !found->second.take_constants(program) ||
      !found->second.hold_kernels(kernels)) {
    Call call(program, loop, is_guarded, context, stream, kernels);
    if (calls.size() == kMostCallsOfAThread) calls.clear();
    found = calls.insert_or_assign(key, std::move(call)).first;
  }
  found->second.launch(loop, context, stream, kernels);
}

}  // namespace elemwise::cuda
