#include "cpu/jit/sweep_job.h"

#include <ostream>
#include <unordered_map>
#include <utility>

#include "cpu/job_key.h"
#include "cpu/program_job.h"
#include "cpu/stretches.h"
#include "ir/print.h"

namespace elemwise::cpu::jit {
namespace {

// An address may leave its operand, as that of a prefetch does, or pass 0, as that of an iota does.
void advance(char*& data, int64_t bytes) {
  data = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(data) + bytes);
}

const Node& output_of(const Sweep& sweep, size_t i) {
  return sweep.spec.program.nodes[sweep.spec.program.outputs[i]];
}

// Describes the kernel that combines one row of partial results with another.
KernelSpec fold_of(const Node& reduction, const KernelSet& kernels) {
  KernelSpec spec;
  spec.kernels = &kernels;
  const DType type = reduction.type;
  spec.program.outputs = {
      spec.program.step(reduction.op, type, type, {spec.program.input(1, type)})};
  spec.columns = {Columns::kDense, Columns::kDense};
  spec.fit(kPartials, 2 * kPartials, false);
  return spec;
}

}  // namespace

// One sweep over one batch. The reductions come first among a sweep's operands.
class SweepJob::Call {
 public:
  Call(const Sweep& sweep, const Compiled& compiled, char* const* origins, char* memory,
       bool is_last)
      : sweep_(sweep),
        compiled_(compiled),
        sizes_(is_last ? sweep.walk.last_sizes : sweep.walk.sizes),
        count_(sweep.places.size()),
        memory_(memory) {
    for (int i = 0; i < count_; ++i) {
      const Place& place = sweep.places[i];
      data_[i] = (place.is_operand() ? origins[place.operand] : memory) + place.offset;
    }
  }

  bool run(const Batch& batch) {
    if (sweep_.parts.size() == 0) return walk(sweep_.walk.rank - 1, 1, [&] { return rows(); });
    if (batch.across != 0) return across_rows(batch);
    return walk(sweep_.walk.rank - 1, 0, [&] { return row_in_stretches(); });
  }

 private:
  const int64_t* strides(int dim) const { return &compiled_.strides[dim * count_]; }

  template <class Inner>
  bool walk(int dim, int inner_dim, const Inner& inner) {
    if (dim == inner_dim) return inner();
    bool ok = true;
    const int64_t* const steps = strides(dim);
    for (int64_t left = sizes_[dim]; left != 0; --left) {
      ok &= walk(dim - 1, inner_dim, inner);
      const int64_t times = left == 1 ? 1 - sizes_[dim] : 1;
      for (int i = 0; i < count_; ++i) advance(data_[i], times * steps[i]);
    }
    return ok;
  }

  bool call(char* const* data, const int64_t* row_strides, int64_t rows, int64_t cols) const {
    return compiled_.kernel(data, row_strides, rows, cols);
  }

  bool rows() const { return call(data_, strides(1), sizes_[1], sizes_[0]); }

  // The stretches are the kernel's rows.
  bool row_in_stretches() const {
    const int64_t whole = sizes_[0] / kReducedStretch, rest = sizes_[0] % kReducedStretch;
    const int reductions = sweep_.parts.size();
    char* data[kMostOperands];
    std::copy_n(data_, count_, data);
    for (int i = 0; i < reductions; ++i) data[i] = memory_ + sweep_.parts[i];
    bool ok = call(data, strides(0), whole, kReducedStretch);
    if (rest != 0) {
      for (int i = 0; i < count_; ++i) advance(data[i], whole * strides(0)[i]);
      ok &= call(data, strides(0), 1, rest);
    }
    for (int i = 0; i < reductions; ++i) {
      const Node& node = output_of(sweep_, i);
      combine_stretches(node.op, node.type, memory_ + sweep_.parts[i], whole + (rest != 0),
                        data_[i]);
    }
    return ok;
  }

  // The kernel's rows are positions, and each of 32 in turn has its own row of partial results. The
  // first of those rows ends up with the totals.
  bool across_rows(const Batch& batch) {
    const int64_t cols = sizes_[0], length = sizes_[1],
                  stretches = ceil_div(length, kReducedStretch);
    const int64_t padded = round_up(sweep_.walk.sizes[0], kPartials);
    const int64_t cols_in_row = sweep_.walk.sizes[0] / batch.extent;
    const int reductions = sweep_.parts.size();
    const bool has_parts = stretches * cols_in_row > 1;
    bool ok = true;
    for (int64_t stretch = 0; stretch < stretches; ++stretch) {
      const int64_t positions = std::min(length - stretch * kReducedStretch, kReducedStretch);
      int64_t used = kPartials;
      while (used / 2 >= positions) used /= 2;
      for (int i = 0; i < reductions; ++i) start_partials(i, used * padded);
      ok &= add_to_partials(stretch * kReducedStretch, positions);
      for (int i = 0; i < reductions; ++i) {
        fold_partials(i, used, padded);
        if (has_parts)
          in_words(i, [&](auto* totals, auto* parts) {
            for (int64_t col = 0; col < cols; ++col) parts[col * stretches + stretch] = totals[col];
          });
      }
    }
    for (int i = 0; has_parts && i < reductions; ++i) {
      const Node& node = output_of(sweep_, i);
      in_words(i, [&](auto* totals, auto* parts) {
        for (int64_t col = 0; col < cols; col += cols_in_row) {
          combine_stretches(node.op, node.type, reinterpret_cast<char*>(parts + col * stretches),
                            cols_in_row * stretches, reinterpret_cast<char*>(totals + col));
          std::fill_n(totals + col + 1, cols_in_row - 1, totals[col]);
        }
      });
    }
    return ok;
  }

  // All positions of a few partial results come first, so that those stay in the first-level cache.
  bool add_to_partials(int64_t first, int64_t positions) const {
    constexpr int64_t kBytesAtOnce = 8192;
    const int reductions = sweep_.parts.size();
    const int64_t* const steps = strides(1);
    int64_t together = kPartials;
    while (together > 1 && together * reductions * steps[0] > kBytesAtOnce) together /= 2;
    char* data[kMostOperands];
    bool ok = true;
    for (int64_t partial = 0; partial < kPartials; partial += together) {
      for (int64_t position = partial; position < positions; position += kPartials) {
        for (int i = 0; i < count_; ++i)
          advance(data[i] = data_[i], (i < reductions ? partial : first + position) * steps[i]);
        ok &= call(data, steps, std::min(together, positions - position), sizes_[0]);
      }
    }
    return ok;
  }

  // Calls `use` with a reduction's totals and its stretches' results, as integers of their size.
  template <class Use>
  void in_words(int reduction, const Use& use) const {
    char *const totals = data_[reduction], *const parts = memory_ + sweep_.parts[reduction];
    if (sweep_.places[reduction].element_size == 4)
      return use(reinterpret_cast<uint32_t*>(totals), reinterpret_cast<uint32_t*>(parts));
    use(reinterpret_cast<uint64_t*>(totals), reinterpret_cast<uint64_t*>(parts));
  }

  void start_partials(int reduction, int64_t count) const {
    const Node& node = output_of(sweep_, reduction);
    if (node.op == Op::sum)
      return void(std::memset(data_[reduction], 0, count * size_of(node.type)));
    const uint64_t neutral = neutral_element(node.op, node.type);
    in_words(reduction, [&](auto* partials, auto*) { std::fill_n(partials, count, neutral); });
  }

  void fold_partials(int reduction, int64_t rows, int64_t cols) const {
    constexpr int64_t kNoStrides[2] = {};
    const int64_t size = sweep_.places[reduction].element_size;
    for (int64_t half = rows / 2 * cols; half >= cols; half /= 2) {
      char* const halves[] = {data_[reduction], data_[reduction] + half * size};
      compiled_.folds[reduction](halves, kNoStrides, 1, half);
    }
  }

  const Sweep& sweep_;
  const Compiled& compiled_;
  const int64_t* const sizes_;
  const int count_;
  char* const memory_;
  char* data_[kMostOperands];
};

std::unique_ptr<SweepJob> SweepJob::make(SweepPlan given, const Loop& loop) {
  std::unique_ptr<SweepJob> job(new SweepJob(std::move(given)));
  const Batch& batch = job->plan_.batch;
  int cost = 0;
  job->compiled_.reserve(job->plan_.sweeps.size());
  for (const Sweep& sweep : job->plan_.sweeps) {
    Compiled& compiled = job->compiled_.emplace_back();
    if (!(compiled.kernel = kernel_for(sweep.spec))) return nullptr;
    const size_t count = sweep.places.size();
    compiled.strides.reserve(sweep.walk.rank * count);
    for (int dim = 0; dim < sweep.walk.rank; ++dim) {
      const int along = sweep.walk.dims[dim];
      for (const Place& place : sweep.places)
        compiled.strides.push_back(along < 0 ? 0 : place.strides[along]);
    }
    // In place of the columns' strides come those from one stretch to the next.
    for (size_t i = 0; i < count; ++i) {
      const int64_t size = sweep.places[i].element_size;
      const Columns columns =
          i < sweep.spec.columns.size() ? sweep.spec.columns[i] : Columns::kDense;
      int64_t& stride = compiled.strides[i];
      stride = i < sweep.parts.size()         ? size
               : columns == Columns::kDoubled ? size * kReducedStretch / 2
               : columns == Columns::kParity  ? 0
                                              : stride * kReducedStretch;
    }
    for (size_t i = 0; batch.across != 0 && i < sweep.parts.size(); ++i) {
      compiled.strides[count + i] = round_up(sweep.walk.sizes[0], kPartials) * compiled.strides[i];
      if (!compiled.folds.emplace_back(
              kernel_for(fold_of(output_of(sweep, i), *sweep.spec.kernels))))
        return nullptr;
    }
    cost += sweep.dims == batch.dims ? cost_of(sweep.spec.program) : 0;
  }
  job->task_count_ = ceil_div(loop.sizes[batch.dim], batch.extent) *
                     (loop.element_count() / loop.count_before(batch.dim + 1));
  job->grain_ = std::max<int64_t>(grain_elements(cost) / batch.count(batch.dims), 1);
  return job;
}

void SweepJob::use_constants_of(const Program& program) {
  for (size_t i = 0; i < compiled_.size(); ++i) {
    KernelSpec& spec = plan_.sweeps[i].spec;
    bool differs = false;
    for (const auto& [own, source] : plan_.sweeps[i].constants) {
      const uint64_t element = program.nodes[source].element;
      differs |= std::exchange(spec.program.nodes[own].element, element) != element;
    }
    if (differs) compiled_[i].kernel.constants = spec.constants();
  }
}

bool SweepJob::run(const Loop& loop, int64_t begin, int64_t end) const {
  const Batch& batch = plan_.batch;
  char* const memory = plan_.memory_bytes == 0 ? nullptr : working_memory(plan_.memory_bytes);
  const int64_t along = ceil_div(loop.sizes[batch.dim], batch.extent);
  const int64_t planes = task_count_ / along;
  char* origins[kMaxOperands];
  bool ok = true;
  for (int64_t task = begin; task < end;) {
    int64_t index = batch.goes_outwards ? task / planes : task % along;
    int64_t plane = batch.goes_outwards ? task % planes : task / along;
    for (int i = 0; i < loop.operand_count; ++i)
      origins[i] =
          loop.operands[i].data + index * batch.extent * loop.operands[i].strides[batch.dim];
    for (int dim = batch.dim + 1; plane != 0; plane /= loop.sizes[dim++]) {
      for (int i = 0; i < loop.operand_count; ++i)
        origins[i] += plane % loop.sizes[dim] * loop.operands[i].strides[dim];
    }
    for (const int64_t last = batch.goes_outwards ? index + 1 : along; index < last && task < end;
         ++index, ++task) {
      for (size_t i = 0; i < compiled_.size(); ++i) {
        const Sweep& sweep = plan_.sweeps[i];
        if (task == begin || !sweep.is_invariant)
          ok &= Call(sweep, compiled_[i], origins, memory, index + 1 == along).run(batch);
      }
      for (int i = 0; i < loop.operand_count; ++i)
        advance(origins[i], batch.extent * loop.operands[i].strides[batch.dim]);
    }
  }
  return ok;
}

void SweepJob::print(std::ostream& out) const {
  constexpr const char* kColumns[] = {"", " repeated", " doubled", " as parity", " reversed"};
  for (const Sweep& sweep : plan_.sweeps) {
    const KernelSpec& spec = sweep.spec;
    out << "generated for " << spec.kernels->name << ", rows of " << sweep.walk.sizes[0] << ", on";
    for (size_t i = 0; i < sweep.places.size(); ++i) {
      const Place& place = sweep.places[i];
      out << " [" << (i < spec.columns.size() ? "" : "prefetch ");
      place.is_operand() ? out << "operand " << place.operand : out << "buffer at " << place.offset;
      out << (i < spec.columns.size() ? kColumns[int(spec.columns[i])] : "");
      out << (i < spec.program.outputs.size() && spec.program.summed >> i & 1 ? " summed]" : "]");
    }
    out << "\n" << spec.program;
  }
  const Batch& batch = plan_.batch;
  out << "batches of " << batch.count(batch.dims) << (batch.across ? ", across rows\n" : "\n");
}

std::shared_ptr<SweepJob> sweep_job_for(const Program& program, const Loop& loop,
                                        const KernelSet& kernels, int threads) {
  constexpr size_t kMostJobs = 256;
  struct Entry {
    std::vector<int64_t> key;
    std::shared_ptr<SweepJob> job;
  };
  static thread_local std::unordered_map<uint64_t, Entry> jobs;
  const JobKey key(program, loop, {kernels, true}, threads, is_literal);
  const uint64_t hash = key.hash();
  if (const auto found = jobs.find(hash); found != jobs.end() && key.equals(found->second.key))
    return found->second.job;
  std::optional<SweepPlan> plan = plan_sweeps(program, loop, kernels, threads);
  Entry entry{{key.words.begin(), key.words.end()},
              plan ? SweepJob::make(std::move(*plan), loop) : nullptr};
  if (plan && !entry.job) return nullptr;
  if (jobs.size() == kMostJobs) jobs.clear();
  return (jobs[hash] = std::move(entry)).job;
}

}  // namespace elemwise::cpu::jit
