// Keeps what has been worked out for the calls of hot programs. Preparing a program and finding its
// job take as long as the work on some 10,000 elements, and a function may have hundreds of passes.
#pragma once

#include "cpu/jit/sweep_job.h"
#include "cpu/program_job.h"

namespace elemwise::cpu {

// It stands for one program, with the values of its constants, and for one geometry.
class HotCall {
 public:
  // Gives one for this thread. It is kept only once its call has come again, so a call whose
  // constants or sizes always change displaces no other.
  static std::shared_ptr<HotCall> find(const Program& program, const Loop& loop,
                                       const KernelSet& kernels, int threads);

  HotCall(const Program& program, const Loop& loop, const KernelSet& kernels, int threads);

  // Null if the call does not suit sweeps.
  const jit::SweepJob* sweeps() const;
  // For a call that has no rows: gives its tiles, at the addresses of `loop`.
  const ProgramJob& tiles(const Program& program, const Loop& loop);

 private:
  struct Tiles {
    explicit Tiles(const Loop& loop) : loop(loop) {}

    Loop loop;
    std::optional<ProgramJob> job;
  };

  const KernelSet& kernels_;
  const int threads_;
  const Program prepared_;
  const std::shared_ptr<jit::SweepJob> sweeps_;  // calls with other constants share it
  std::unique_ptr<Tiles> tiles_;
};

}  // namespace elemwise::cpu
