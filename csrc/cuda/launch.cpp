#include "cuda/launch.h"

#include <unordered_map>

#include "cuda/batch.h"
#include "cuda/recipe.h"

namespace elemwise::cuda {
namespace {

constexpr size_t kMostCallsOfAThread = 1024;

using Kernels = std::vector<std::shared_ptr<LoadedKernel>>;
// All that describes a call, beside its program and its loop.
using Details = std::initializer_list<int64_t>;

// Calls with one key differ only in their constants, in their addresses, which are aligned alike,
// and in where their iotas start.
void write_key(std::string& key, const Program& program, const Loop& loop, const Context& context,
               int device, Details details, bool is_batched) {
  key.clear();
  append_steps(key, program);
  SmallVector<int64_t, 256> words;
  words = {device,
           context.assumed_elements,
           is_batched,
           program.summed,
           loop.rank,
           loop.row_rank,
           loop.operand_count,
           int64_t(details.size())};
  for (int64_t detail : details) words.push_back(detail);
  uint32_t iotas = 0;
  for (const Node& node : program.nodes) {
    if (!node.is_iota) continue;
    iotas |= 1 << node.operand;
    words.push_back(iota_start_bound(loop, node.operand, node.dtype));
  }
  for (int dim = 0; dim < loop.rank; ++dim) words.push_back(loop.sizes[dim]);
  for (int i = 0; i < loop.operand_count; ++i) {
    if (!(iotas >> i & 1)) {
      words.push_back(reinterpret_cast<uintptr_t>(loop.operands[i].data) % kPacketBytes);
      words.push_back(operand_before(loop, i));
    }
    for (int dim = 0; dim < loop.rank; ++dim) words.push_back(loop.operands[i].strides[dim]);
  }
  append_bytes(key, words.begin(), words.size());
}

// The launches of all calls with one key.
class Call {
 public:
  // Loads all kernels before any is launched, so that a failure leaves the operands as they were.
  // A call that was meant for a batch and does not fit in one has no launches.
  template <class Lower>
  Call(const Program& program, Lower lower, bool is_batched, const Context& context,
       const Stream& stream, Kernels& kernels) {
    const Program prepared = prepare_for_cuda(program);
    steps_ = code_of(prepared);
    note_constants(program);
    Lowering lowering({stream.multiprocessors(), context.assumed_elements, is_batched});
    lower(lowering, prepared);
    scratch_bytes_ = lowering.scratch_bytes;
    kernels.clear();
    if (is_batched && !fits_in_batch(lowering)) return;
    for (const Stage& stage : lowering.stages) {
      const Recipe recipe(stage, is_batched);
      const auto source = [&] { return generate_source(recipe); };
      Launch& launch = launches_.emplace_back(Launch{{},
                                                     ParameterBlock(stage),
                                                     uint32_t(stage.layout.blocks(stage.task)),
                                                     uint32_t(stage.layout.threads()),
                                                     context.plan ? source() : ""});
      launch.kernel = kernels.emplace_back(stream.load(recipe.key(), source));
    }
  }

  const std::vector<Launch>& launches() const { return launches_; }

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
    SmallVector<uint64_t, 256> words;
    for (size_t i = 0; i < launches_.size(); ++i) {
      const Launch& own = launches_[i];
      if (context.plan) print_launch(*context.plan, own.source, own.blocks, own.threads);
      words.resize_uninitialised(own.parameters.word_count());
      own.parameters.write(loop, scratch, words.begin());
      stream.launch(*kernels[i], words.begin(), own.blocks, own.threads);
    }
  }

 private:
  static bool fits_in_batch(const Lowering& lowering) {
    return lowering.stages.size() == 1 && lowering.scratch_bytes == 0 &&
           ParameterBlock(lowering.stages[0]).jobs_in_batch() > 1;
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

thread_local CallCache cache;

// Gives a call that holds until the next is asked for, and puts its kernels in `kernels`. If the
// call is new, `lower(lowering, prepared)` must append its stages.
template <class Lower>
const Call& cached_call(const Program& program, const Loop& loop, Details details, bool is_batched,
                        const Context& context, const Stream& stream, Kernels& kernels,
                        Lower lower) {
  auto& [calls, key] = cache;
  write_key(key, program, loop, context, stream.device(), details, is_batched);
  kernels.clear();
  auto found = calls.find(key);
  if (found == calls.end() || context.plan || !found->second.take_constants(program) ||
      !found->second.hold_kernels(kernels)) {
    Call call(program, lower, is_batched, context, stream, kernels);
    if (calls.size() == kMostCallsOfAThread) calls.clear();
    found = calls.insert_or_assign(key, std::move(call)).first;
  }
  return found->second;
}

template <class Lower>
void run_cached(const Program& program, const Loop& loop, Details details, const Context& context,
                Lower lower) {
  const Stream stream(context.stream);
  Kernels kernels;
  cached_call(program, loop, details, /*is_batched=*/false, context, stream, kernels, lower)
      .launch(loop, context, stream, kernels);
}

template <class Work>
void run_without_program(const Work& work, Details details, const Context& context) {
  run_cached(Program(), work.loop, details, context,
             [&](Lowering& lowering, const Program&) { lowering.lower(work); });
}

}  // namespace

void run(const Program& program, const Loop& loop, const Context& context, bool is_guarded) {
  run_cached(program, loop, {is_guarded}, context,
             [&](Lowering& lowering, const Program& prepared) {
               Task task(prepared, loop);
               if (is_guarded) task.guard = task.program.nodes[task.program.outputs[0]].args[0];
               lowering.lower(std::move(task));
             });
}

void run(const Job* jobs, int64_t count, const Context& context) {
  if (count == 1) return run(*jobs->program, *jobs->loop, context);
  const Stream stream(context.stream);
  Batches batches(stream, context.plan);
  Kernels kernels;
  for (const Job* job = jobs; job != jobs + count; ++job) {
    const Program& program = *job->program;
    const Loop& loop = *job->loop;
    const Call& call = cached_call(
        program, loop, {}, /*is_batched=*/true, context, stream, kernels,
        [&](Lowering& lowering, const Program& prepared) { lowering.lower(Task(prepared, loop)); });
    if (call.launches().empty()) {
      run(program, loop, context);
    } else {
      batches.add(kernels[0], call.launches()[0], loop);
    }
  }
  batches.finish();
}

void run(const Scan& scan, const Context& context) {
  run_without_program(scan, {int(scan.op), int(scan.result), int(scan.terms), int(scan.factors)},
                      context);
}

void run(const LookUp& x, const Context& context) {
  run_without_program(x, {int(x.op), int(x.table), int(x.terms), int(x.indices), x.count, x.stride},
                      context);
}

}  // namespace elemwise::cuda
