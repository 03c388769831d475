#include "cpu/hot_call.h"

#include <utility>

#include "cpu/job_key.h"
#include "cpu/target.h"

namespace elemwise::cpu {

std::shared_ptr<HotCall> HotCall::find(const Program& program, const Loop& loop,
                                       const KernelSet& kernels, int threads) {
  constexpr int kSlotBits = 10;
  struct Slot {
    uint64_t last_hash = 0;
    std::vector<int64_t> key;
    std::shared_ptr<HotCall> call;
  };
  static thread_local std::vector<Slot> slots(1 << kSlotBits);
  const JobKey key(program, loop, {kernels, true}, threads);
  const uint64_t hash = key.hash();
  Slot& slot = slots[hash >> (64 - kSlotBits)];
  const bool has_come_again = std::exchange(slot.last_hash, hash) == hash;
  if (key.equals(slot.key)) return slot.call;
  const auto call = std::make_shared<HotCall>(program, loop, kernels, threads);
  if (has_come_again && jit::can_compile())
    slot = {hash, {key.words.begin(), key.words.end()}, call};
  return call;
}

HotCall::HotCall(const Program& program, const Loop& loop, const KernelSet& kernels, int threads)
    : kernels_(kernels),
      threads_(threads),
      prepared_(prepare(program, GeneratedTarget())),
      sweeps_(jit::sweep_job_for(prepared_, loop, kernels, threads)) {}

const jit::SweepJob* HotCall::sweeps() const {
  if (sweeps_) sweeps_->use_constants_of(prepared_);
  return sweeps_.get();
}

const ProgramJob& HotCall::tiles(const Program& program, const Loop& loop) {
  if (!tiles_) tiles_ = std::make_unique<Tiles>(loop);
  for (int i = 0; i < loop.operand_count; ++i)
    tiles_->loop.operands[i].data = loop.operands[i].data;
  if (!tiles_->job || tiles_->job->depends_on_values())
    tiles_->job.emplace(program, tiles_->loop, Engine(kernels_, true), threads_);
  return *tiles_->job;
}

}  // namespace elemwise::cpu
