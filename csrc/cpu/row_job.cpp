// Threads take *batches* of whole rows, which stay in the cache from the first round to the
// outputs. A row too long for that, or one of too few to share out, is cut into pieces instead.
// Either way a row is reduced in stretches, so the order depends on positions in the row alone.
#include "cpu/row_job.h"

#include <deque>
#include <forward_list>
#include <string>
#include <utility>

#include "cpu/job_key.h"
#include "cpu/phase_job.h"
#include "cpu/stretches.h"

namespace elemwise::cpu {
namespace {

using Kind = Holder::Kind;

constexpr int64_t kFewestToShare = 1 << 14;
constexpr int64_t kBatch = 1 << 15;
// Rows that lie side by side in memory are gathered this many at a time, for whole cache lines.
constexpr int64_t kTransposedRows = 16;
static_assert(kLongestSpannedRow <= kLongestWholeRow);

// Makes a row's totals from the results of its stretches. Only kMoments has `squares`.
void combine(const Reduction& reduction, const char* parts, const char* squares, int64_t count,
             char* const* totals) {
  const Reducer reducer = reduction.reducer;
  const Op op = adds_up(reducer) ? Op::sum : reducer == kLeast ? Op::amin : Op::amax;
  combine_stretches(op, reduction.totals.dtype, parts, count, totals[0]);
  if (reducer == kMoments) combine_stretches(op, reduction.totals.dtype, squares, count, totals[1]);
}

// All that follows from a program and a loop's geometry. One thread uses it, for call after call.
class RowJob {
 public:
  // It makes `prepared` if that is null.
  RowJob(const Program& program, const Loop& loop, const Engine& engine, const Pool& pool,
         std::shared_ptr<PreparedRow> prepared)
      : loop_(loop),
        engine_(engine),
        pool_(pool),
        length_(loop.row_length()),
        count_(loop.element_count() / length_),
        is_cut_(cuts_rows(program, loop, pool.threads)),
        prepared_(prepared ? prepared : std::make_shared<PreparedRow>(program, loop, is_cut_)),
        plan_(prepared_->plan) {
    if (!is_cut_) choose_batches();
  }

  void print(std::ostream& out) const {
    out << plan_;
    is_cut_ ? out << "rows in pieces of " << kPiece << "\n"
            : out << "batches of " << batch_rows_ << " rows\n";
  }

  // Takes the addresses of a loop with the same geometry.
  void move_to(const Loop& loop) {
    for (int i = 0; i < loop.operand_count; ++i) loop_.operands[i].data = loop.operands[i].data;
  }

  const std::shared_ptr<PreparedRow>& prepared() const { return prepared_; }
  bool is_cut() const { return is_cut_; }
  int64_t batch_count() const { return batch_count_; }
  int64_t grain() const { return std::max<int64_t>(kFewestToShare / (batch_rows_ * length_), 1); }

  bool run_in_pieces() const {
    bool ok = true;
    for (int64_t row = 0; row < count_; ++row) ok &= run_in_pieces(row);
    return ok;
  }

  // Each call must follow the making of the job, or `move_to`.
  bool run_batches(int64_t begin, int64_t end) {
    // An odd number of lines, so that the buffers do not share cache sets.
    const int64_t buffer_bytes = round_up(batch_rows_ * length_ * kWidest, 64) | 64,
                  totals_bytes = round_up(batch_rows_ * kWidest, 64),
                  all_buffers = plan_.buffer_count * buffer_bytes,
                  used = all_buffers + plan_.total_count * totals_bytes,
                  iota_bytes = round_up(length_ * kWidest, 64);
    char* const start = working_memory(used + prepared_->iotas.size() * iota_bytes);
    char* positions = start + used;
    for (const Node& iota : prepared_->iotas) {
      char*& data = loop_.operands[iota.operand].data;
      const int64_t step = size_of(iota.dtype);
      engine_.kernels.iota[int(iota.dtype)]({positions, 0, step}, {data, 0, step}, 1, length_);
      data = std::exchange(positions, positions + iota_bytes);
    }
    const Memory memory{start, start + all_buffers, buffer_bytes, totals_bytes};
    const int64_t size = loop_.sizes[cut_dim_], along = ceil_div(size, extent_);
    Box box(loop_);
    bool ok = true;
    for (int64_t batch = begin; batch < end; ++batch) {
      box.move_to(loop_, cut_dim_ + 1, batch / along);
      box.origin[cut_dim_] = batch % along * extent_;
      box.sizes[cut_dim_] = std::min(extent_, size - box.origin[cut_dim_]);
      std::forward_list<PhaseJob>& known = jobs_[box.sizes[cut_dim_] != extent_];
      auto last = known.before_begin();
      const auto run_phases = [&](const std::vector<Phase>& phases) {
        for (const Phase& phase : phases) {
          if (std::next(last) == known.end())
            known.emplace_after(last, phase, loop_, box, &prepared_->lowerings[&phase]);
          ok &= (++last)->run(box, memory, engine_);
        }
      };
      for (const Round& round : plan_.rounds) {
        run_phases(round.phases);
        for (const Reduction& reduction : round.reductions) {
          int64_t row = 0;
          reduce_rows(reduction, box, cut_dim_, memory.locate(reduction.terms, loop_, box), memory,
                      row);
        }
      }
      run_phases(plan_.outputs);
    }
    return ok;
  }

 private:
  // A batch has the whole of the dimensions before `cut_dim_`, and `extent_` of that one.
  void choose_batches() {
    int64_t wanted = std::max<int64_t>(kBatch / length_, 1);
    for (int i = 0; i < loop_.operand_count; ++i) {
      const int64_t *const strides = loop_.operands[i].strides, across = strides[loop_.row_rank];
      if (across != 0 && std::abs(across) < std::abs(strides[0]))
        wanted = std::max(wanted, std::min(kTransposedRows, kLongestWholeRow / length_));
    }
    for (cut_dim_ = loop_.row_rank;
         cut_dim_ + 1 < loop_.rank && loop_.sizes[cut_dim_] <= wanted / batch_rows_; ++cut_dim_)
      batch_rows_ *= loop_.sizes[cut_dim_];
    const int64_t size = loop_.sizes[cut_dim_];
    extent_ = ceil_div(size, ceil_div(size, wanted / batch_rows_));
    batch_count_ = count_ / (batch_rows_ * size) * ceil_div(size, extent_);
    batch_rows_ *= extent_;
  }

  // Gives results for each stretch of `args.cols` elements, which are one row or part of one.
  void reduce_stretches(const Reduction& reduction, ReduceArgs args) const {
    const ReduceKernel kernel = kernel_of(reduction);
    const int64_t size = size_of(reduction.totals.dtype), rest = args.cols % kReducedStretch;
    args.rows = args.cols / kReducedStretch;
    args.cols = kReducedStretch;
    args.terms.row_stride = kReducedStretch * size_of(args.terms.dtype);
    args.others.row_stride = args.others.repeated ? 0 : kReducedStretch * size;
    kernel(args);
    if (rest == 0) return;
    for (char*& totals : args.totals) totals += args.rows * size;
    args.terms.data += args.rows * args.terms.row_stride;
    args.others.data += args.rows * args.others.row_stride;
    args.rows = 1;
    args.cols = rest;
    kernel(args);
  }

  ReduceKernel kernel_of(const Reduction& reduction) const {
    return engine_.kernels.reduce[reduction.reducer][int(reduction.terms.dtype)];
  }

  // For one row of `cols` terms, which is the `row`-th of a box.
  ReduceArgs args_of(const Reduction& reduction, const Box& box, const Memory& memory, int64_t row,
                     char* terms, int64_t cols) const {
    const DType type = reduction.totals.dtype;
    const bool multiplies = reduction.reducer == kSumOfProducts;
    const int64_t size = size_of(type), others_stride = multiplies ? length_ * size : size;
    const auto at = [&](const Holder& holder, int64_t stride) {
      return holder.kind == Kind::kNone ? nullptr
                                        : memory.locate(holder, loop_, box) + row * stride;
    };
    const Holder& second = reduction.reducer == kMoments ? reduction.squares : reduction.totals;
    return {1,
            cols,
            {at(reduction.totals, size), at(second, size)},
            {terms, 0, reduction.terms.dtype, false},
            {at(reduction.others, others_stride), others_stride, type, !multiplies}};
  }

  // Gives a total for each row or span of a box, up to its dimension `dim`, from the `row`-th on.
  void reduce_rows(const Reduction& reduction, const Box& box, int dim, char* terms,
                   const Memory& memory, int64_t& row) const {
    const DType dtype = reduction.terms.dtype;
    const int innermost = reduction.totals.first_dim;
    const int64_t length = loop_.count_before(innermost);
    const auto stride_of = [&](int along) {
      return reduction.terms.kind == Kind::kBuffer
                 ? loop_.count_before(along) * size_of(dtype)
                 : loop_.operands[reduction.terms.index].strides[along];
    };
    int64_t rows = box.sizes[dim];
    while (dim > innermost && stride_of(dim) == stride_of(dim - 1) * box.sizes[dim - 1])
      rows *= box.sizes[--dim];
    const int64_t stride = stride_of(dim);
    if (dim == innermost && length <= kReducedStretch) {
      ReduceArgs args = args_of(reduction, box, memory, row, terms, length);
      args.rows = rows;
      args.terms.row_stride = stride;
      kernel_of(reduction)(args);
      row += rows;
      return;
    }
    for (; rows != 0; --rows, terms += stride) {
      if (dim != innermost) {
        reduce_rows(reduction, box, dim - 1, terms, memory, row);
        continue;
      }
      alignas(kWidest) char parts[2][kLongestWholeRow / kReducedStretch * kWidest];
      const ReduceArgs whole = args_of(reduction, box, memory, row, terms, length_);
      reduce_stretches(reduction, {1, length_, {parts[0], parts[1]}, whole.terms, whole.others});
      combine(reduction, parts[0], parts[1], ceil_div(length_, kReducedStretch), whole.totals);
      ++row;
    }
  }

  // Fills the buffers for the positions of a row from `begin` to `end`, by the largest boxes.
  bool fill_buffers(const Phase& phase, Box box, int64_t begin, int64_t end,
                    const Memory& memory) const {
    bool ok = true;
    for (int64_t position = begin; position < end;) {
      int64_t unit = 1, count = 1;
      for (int dim = 0; dim < loop_.row_rank; unit *= loop_.sizes[dim++]) {
        box.origin[dim] = position / unit % loop_.sizes[dim];
        const int64_t fitting =
            std::min(loop_.sizes[dim] - box.origin[dim], (end - position) / unit);
        box.sizes[dim] = count == unit ? std::max<int64_t>(fitting, 1) : 1;
        count *= box.sizes[dim];
      }
      const auto job = std::make_unique<PhaseJob>(phase, loop_, box);
      ok &= job->run(box, memory, engine_, position - begin);
      position += count;
    }
    return ok;
  }

  bool run_in_pieces(int64_t row) const {
    Box box(loop_);
    box.move_to(loop_, loop_.row_rank, row);
    const int64_t stretches = ceil_div(length_, kReducedStretch);
    std::vector<double> totals(plan_.total_count), parts;
    const Memory shared{nullptr, reinterpret_cast<char*>(totals.data()), 0, kWidest};
    bool ok = true;
    for (const Round& round : plan_.rounds) {
      for (const Phase& phase : round.phases) {
        if (phase.first_dim() != 0)
          ok &= std::make_unique<PhaseJob>(phase, loop_, box)->run(box, shared, engine_);
      }
      parts.resize(2 * round.reductions.size() * stretches);
      const auto parts_of = [&](size_t i, int result) {
        return reinterpret_cast<char*>(&parts[(2 * i + result) * stretches]);
      };
      ok &= pool_.run(ceil_div(length_, kPiece), 1, [&](int64_t first, int64_t last) {
        Memory memory = shared;
        memory.buffer_bytes = kPiece * kWidest + 64;
        memory.buffers = working_memory(plan_.buffer_count * memory.buffer_bytes);
        bool is_ok = true;
        for (int64_t begin = first * kPiece; begin < last * kPiece; begin += kPiece) {
          const int64_t end = std::min(begin + kPiece, length_);
          for (const Phase& phase : round.phases) {
            if (phase.first_dim() == 0) is_ok &= fill_buffers(phase, box, begin, end, memory);
          }
          for (size_t i = 0; i < round.reductions.size(); ++i) {
            const Reduction& reduction = round.reductions[i];
            const int64_t skipped = reduction.terms.kind == Kind::kOperand ? begin : 0;
            char* const terms = memory.locate(reduction.terms, loop_, box) +
                                skipped * size_of(reduction.terms.dtype);
            ReduceArgs args = args_of(reduction, box, memory, 0, terms, end - begin);
            const int64_t done = begin / kReducedStretch * size_of(reduction.totals.dtype);
            for (int result : {0, 1}) args.totals[result] = parts_of(i, result) + done;
            reduce_stretches(reduction, args);
          }
        }
        return is_ok;
      });
      for (size_t i = 0; i < round.reductions.size(); ++i) {
        const Reduction& reduction = round.reductions[i];
        combine(reduction, parts_of(i, 0), parts_of(i, 1), stretches,
                args_of(reduction, box, shared, 0, nullptr, 0).totals);
      }
    }
    for (const Phase& phase : plan_.outputs) {
      const auto made = std::make_unique<PhaseJob>(phase, loop_, box);
      const ProgramJob& job = made->at(box, shared, engine_, 0, pool_.threads);
      ok &= pool_.run(job.task_count(), job.grain(),
                      [&](int64_t begin, int64_t end) { return job.run(begin, end); });
    }
    return ok;
  }

  Loop loop_;
  const Engine engine_;
  const Pool pool_;
  const int64_t length_, count_;
  const bool is_cut_;
  const std::shared_ptr<PreparedRow> prepared_;
  const RowPlan& plan_;
  int cut_dim_ = 0;
  int64_t extent_ = 1, batch_rows_ = 1, batch_count_ = 0;
  // For batches of the full extent, and for the last along the cut dimension.
  std::forward_list<PhaseJob> jobs_[2];
};

// Planning takes as long as the work on some 10,000 elements, so each thread keeps its last jobs.
RowJob& job_for(const JobKey& key, const Program& program, const Loop& loop, const Engine& engine,
                const Pool& pool) {
  constexpr size_t kMostJobs = 16;
  struct Entry {
    std::vector<int64_t> words;
    size_t row_words;
    std::unique_ptr<RowJob> job;
  };
  static thread_local std::deque<Entry> cache;
  const int64_t *const begin = key.words.begin(), *const middle = begin + key.row_words;
  std::shared_ptr<PreparedRow> prepared;
  for (const auto& [words, row_words, job] : cache) {
    if (row_words != key.row_words || !std::equal(begin, middle, words.begin())) continue;
    if (std::equal(middle, key.words.end(), words.begin() + row_words, words.end())) {
      job->move_to(loop);
      return *job;
    }
    prepared = job->prepared();
  }
  if (cache.size() == kMostJobs) cache.pop_back();
  cache.push_front({{begin, key.words.end()},
                    key.row_words,
                    std::make_unique<RowJob>(program, loop, engine, pool, prepared)});
  return *cache.front().job;
}

}  // namespace

bool run_rows(const Program& program, const Loop& loop, const Engine& engine, const Pool& pool,
              std::ostream* plan) {
  const JobKey key(program, loop, engine, pool.threads);
  RowJob& rows = job_for(key, program, loop, engine, pool);
  if (plan != nullptr) rows.print(*plan);
  if (rows.is_cut()) return rows.run_in_pieces();
  if (pool.threads == 1 || rows.batch_count() <= rows.grain())
    return rows.run_batches(0, rows.batch_count());
  return pool.run(rows.batch_count(), rows.grain(), [&](int64_t begin, int64_t end) {
    return job_for(key, program, loop, engine, pool).run_batches(begin, end);
  });
}

}  // namespace elemwise::cpu
