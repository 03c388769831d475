// Runs trilu.
#pragma once

#include <optional>

#include "cpu/program_job.h"
#include "ir/triangle.h"

namespace elemwise::cpu {

// Has the interface of ProgramJob.
class TriangleJob {
 public:
  // `triangle` has a simplified batch, is not empty, and outlives the job.
  TriangleJob(const Triangle& triangle, const KernelSet& kernels);

  int64_t task_count() const;
  int64_t grain() const;
  bool run(int64_t begin, int64_t end) const;
  void print(std::ostream& out) const;

 private:
  // Rows of up to this many bytes are too short to be worth handling one by one.
  static constexpr int64_t kShortRow = 64;
  static constexpr int64_t kSmallMatrix = 1024;

  void plan_as_selection();
  bool has_contiguous_rows() const;
  void run_rows(int64_t matrix, int64_t first_row, int64_t rows) const;
  void run_contiguous(TriangleArgs args) const;
  void run_strided(const TriangleArgs& args) const;

  const Triangle& triangle_;
  const KernelSet& kernels_;

  // Small matrices are a program instead: where(column - row >= diagonal, x, fill).
  int64_t offsets_[kSmallMatrix];
  Loop loop_;
  std::optional<ProgramJob> selection_;
};

}  // namespace elemwise::cpu
