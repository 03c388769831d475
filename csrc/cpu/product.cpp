// An *output* is a column of the result, and its *terms* are what it adds up. Where the outputs are
// too few to keep all threads busy, the terms are cut into *slabs*, whose sums are added at the
// end. A task is a few outputs in one slab.
#include "cpu/product.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <memory>
#include <ostream>
#include <string_view>

#include "cpu/scratch.h"
#include "cpu/weight_reader.h"
#include "ir/ceil_div.h"

namespace elemwise::cpu {
namespace {

constexpr int kMostRows = kKernelRows[kKernelCount - 1];  // of a job
constexpr int64_t kFewestWeightsForAThread = 1 << 15;
// The floats of several rows of x that a panel may walk again for each row of weights.
constexpr int64_t kFloatsInCache = 8192;
constexpr int64_t kMostOutputsOfRows = 2048;
constexpr int64_t kMostKeptBytes = 1 << 22;  // of working memory, from one call to the next
// Rows of floats are this much longer than they need be, or they might share their cache sets.
constexpr int64_t kPadding = 16;

// Calls `visit` with each part of `span` that has `length` elements, and then with the rest.
template <class Visit>
void for_each_part(Span span, int64_t length, Visit visit) {
  for (int64_t at = span.begin; at < span.end; at += length)
    visit(Span{at, std::min(at + length, span.end)});
}

// Puts floats that are in lane order back into their own.
void undo_lane_order(float* values, int64_t count, int lanes) {
  for (float* step = values; step < values + count; step += lanes * kNibblesInALane) {
    float old[kLongestStep];
    std::copy_n(step, lanes * kNibblesInALane, old);
    for (int lane = 0; lane < lanes; ++lane) {
      for (int i = 0; i < kNibblesInALane; ++i)
        step[lane * kNibblesInALane + i] = old[i * lanes + lane];
    }
  }
}

struct alignas(64) Line {
  float floats[16];
};

struct ThreadMemory {
  StreamBuffers buffers[kMostStreams];
  float sums[kMostCols + kMostRows * kPadding];
};
static_assert(sizeof(ThreadMemory) <= Scratch::kTileBytes);
static_assert(kMostOutputsOfRows * kMostRows <= kMostCols);

class ProductJob {
 public:
  ProductJob(const Product& product, const ProductKernels& kernels, bool decodes);

  // False if a sum is not finite, and the weights were not decoded.
  bool run(const Pool& pool) const;
  void print(std::ostream& plan) const;

 private:
  // Gives the sums that a kernel writes for so many outputs.
  int64_t padded(int64_t count) const {
    return reader_.sums_rows() ? round_up(count, outputs_in_a_task_) : count;
  }
  void prepare_x();
  bool run_tasks(int64_t begin, int64_t end) const;
  void add_along_rows(Span outputs, Span terms, float* sums, int64_t stride, ThreadMemory&) const;
  void add_down_columns(Span outputs, Span terms, float* sums, int64_t stride, ThreadMemory&) const;
  void add_down_tiles(Span outputs, float* sums, int64_t stride) const;
  bool finish(Span outputs, float* sums, int64_t stride) const;
  void write(int row, Span outputs, float* sums) const;

  const Product& product_;
  const ProductKernels& kernels_;
  const WeightReader reader_;
  PanelKernel kernel_;
  void (*tile_kernel_)(const Tile&);
  int rows_;  // of the kernel, which may have more than x
  int64_t outputs_, terms_, panel_cols_, outputs_in_a_task_, slab_length_, slabs_;
  std::unique_ptr<Line[]> own_memory_;
  // These are shared by the threads.
  float *x_, *slab_sums_;
  int32_t* blocks_;
  int64_t slab_stride_;  // from one row of x to the next
};

ProductJob::ProductJob(const Product& product, const ProductKernels& kernels, bool decodes)
    : product_(product),
      kernels_(kernels),
      reader_(product.weights, product.sums_rows, kernels, decodes) {
  const Weights& weights = reader_.weights();
  const bool sums_rows = reader_.sums_rows();
  const int index =
      std::lower_bound(kKernelRows, kKernelRows + kKernelCount, product.rows) - kKernelRows;
  kernel_ = (sums_rows ? kernels.down_columns : kernels.along_rows)[int(reader_.reading())][index];
  tile_kernel_ = kernels.down_tile[index];
  rows_ = kKernelRows[index];
  outputs_ = sums_rows ? weights.cols : weights.rows;
  terms_ = sums_rows ? weights.rows : weights.cols;
  const int64_t floats = sums_rows || rows_ == 1 ? kMostCols : kFloatsInCache;
  panel_cols_ = reader_.decodes() ? kMostDecodedCols : floats / rows_ / kLongestStep * kLongestStep;
  const int vectors = reader_.is_tiled() ? kVectorsInATile : kFewestColumnVectors;
  outputs_in_a_task_ =
      sums_rows ? std::max(reader_.step(), vectors * kernels.lanes) : kernel_.streams;
  // Threads that share the columns out would each read only a short piece of every row.
  const int64_t wanted = reader_.is_tiled() ? 1
                         : sums_rows        ? std::min(terms_ / 256, 65536 / outputs_)
                                            : std::min(terms_ / 16384, 256 / outputs_);
  slab_length_ = round_up(ceil_div(terms_, std::max<int64_t>(wanted, 1)),
                          sums_rows ? kMostStreams : kLongestStep);
  slabs_ = ceil_div(terms_, slab_length_);

  slab_stride_ = slabs_ > 1 ? padded(outputs_) + kPadding : 0;
  const int64_t of_x = rows_ * round_up(terms_, kLongestStep);
  const int64_t of_slabs = slabs_ * rows_ * slab_stride_;
  const int64_t bytes = sizeof(float) * (of_x + of_slabs + reader_.block_entries());
  if (bytes > kMostKeptBytes) own_memory_.reset(new Line[ceil_div(bytes, sizeof(Line))]);
  x_ = own_memory_ ? own_memory_[0].floats : reinterpret_cast<float*>(working_memory(bytes));
  slab_sums_ = x_ + of_x;
  blocks_ = reinterpret_cast<int32_t*>(slab_sums_ + of_slabs);
  reader_.write_blocks(blocks_);
  prepare_x();
}

// Lets the rows take turns, by vectors or else by elements.
void ProductJob::prepare_x() {
  const Elements& x = product_.x;
  const int turn = reader_.sums_rows() ? 1 : kernels_.lanes;
  for_each_part({0, terms_}, kLongestStep, [&](Span part) {
    for (int row = 0; row < rows_; ++row) {
      float own[2 * kLongestStep];
      const int64_t count = row < product_.rows ? part.size() : 0;
      if (count != 0) {
        kernels_.widen(x.at(row, part.begin), x.dtype, x.col_stride, count, 1, own);
        reader_.scale_x(part, own);
      }
      std::fill(own + count, own + kLongestStep, 0.0f);
      float* const to = x_ + part.begin * rows_ + row * turn;
      if (turn == 1) {
        for (int i = 0; i < kLongestStep; ++i) to[i * rows_] = own[i];
      } else {
        kernels_.spread(own, reader_.is_in_lane_order(), to, rows_ * turn);
      }
    }
  });
}

// Each stream takes an equal run of the outputs, so the last runs may overlap.
void ProductJob::add_along_rows(Span outputs, Span terms, float* sums, int64_t stride,
                                ThreadMemory& memory) const {
  const int64_t length = ceil_div(outputs.size(), kernel_.streams);
  Panel panel;
  panel.x = x_ + terms.begin * rows_, panel.sums_stride = stride, panel.buffers = memory.buffers;
  for_each_part({0, length}, reader_.start(panel, terms, blocks_), [&](Span part) {
    panel.rows = part.size();
    for (int s = 0; s < kernel_.streams; ++s) {
      const int64_t first = std::min(s * length, outputs.size() - length) + part.begin;
      reader_.fill(panel, s, outputs.begin + first, terms);
      panel.streams[s].sums = sums + first, panel.streams[s].repeated = s * length - first;
    }
    kernel_.add_to_sums(panel);
  });
}

// Each stream takes an equal run of the terms, but the last may end early.
void ProductJob::add_down_columns(Span outputs, Span terms, float* sums, int64_t stride,
                                  ThreadMemory& memory) const {
  // With an odd length, fewer streams share their cache sets.
  const int64_t length = ceil_div(terms.size(), kernel_.streams) | 1;
  const int64_t of_last = terms.size() % length;
  Panel panel;
  panel.sums = sums, panel.sums_stride = stride, panel.buffers = memory.buffers;
  const int64_t most = reader_.start(panel, outputs, blocks_);
  for (const Span run : {Span{0, of_last}, Span{of_last, length}}) {
    panel.stream_count = ceil_div(terms.size() - run.begin, length);
    for_each_part(run, most, [&](Span part) {
      panel.rows = part.size();
      for (int s = 0; s < panel.stream_count; ++s) {
        const int64_t first = terms.begin + s * length + part.begin;
        reader_.fill(panel, s, first, outputs);
        panel.streams[s].x = x_ + first * rows_;
      }
      kernel_.add_to_sums(panel);
    });
  }
}

void ProductJob::add_down_tiles(Span outputs, float* sums, int64_t stride) const {
  const Weights& w = reader_.weights();
  for_each_part(outputs, outputs_in_a_task_, [&](Span cols) {
    tile_kernel_({.data = reinterpret_cast<const uint8_t*>(w.data.data) + cols.begin / 2 * w.rows,
                  .rows = w.rows,
                  .group_rows = w.block_rows,
                  .parameters = w.scale.at(0, cols.begin),
                  .dtype = w.scale.dtype,
                  .group_stride = w.scale.row_stride,
                  .x = x_,
                  .sums = sums + (cols.begin - outputs.begin),
                  .sums_stride = stride});
  });
}

bool ProductJob::run_tasks(int64_t begin, int64_t end) const {
  auto& memory = *reinterpret_cast<ThreadMemory*>(Scratch::of_this_thread().tiles);
  const bool sums_rows = reader_.sums_rows();
  const int64_t tasks = ceil_div(outputs_, outputs_in_a_task_);
  bool is_finite = true;
  for (int64_t slab = begin / tasks; slab * tasks < end; ++slab) {
    const Span terms{slab * slab_length_, std::min((slab + 1) * slab_length_, terms_)};
    const Span own{std::max<int64_t>(begin - slab * tasks, 0) * outputs_in_a_task_,
                   std::min((end - slab * tasks) * outputs_in_a_task_, outputs_)};
    for_each_part(own, sums_rows ? panel_cols_ : kMostOutputsOfRows, [&](Span outputs) {
      const int64_t count = padded(outputs.size());
      const int64_t stride = slabs_ > 1 ? slab_stride_ : count + kPadding;
      float* const sums =
          slabs_ > 1 ? slab_sums_ + slab * rows_ * stride + outputs.begin : memory.sums;
      for (int row = 0; row < rows_; ++row) std::fill_n(sums + row * stride, count, 0.0f);
      if (reader_.is_tiled()) {
        add_down_tiles(outputs, sums, stride);
      } else if (sums_rows) {
        add_down_columns(outputs, terms, sums, stride, memory);
      } else {
        for_each_part(terms, panel_cols_,
                      [&](Span part) { add_along_rows(outputs, part, sums, stride, memory); });
      }
      if (slabs_ == 1) is_finite &= finish(outputs, sums, stride);
    });
  }
  return is_finite;
}

// Takes the sums of the first slab, which those of the others follow.
bool ProductJob::finish(Span outputs, float* sums, int64_t stride) const {
  int not_finite = 0;
  for (int row = 0; row < product_.rows; ++row) {
    for_each_part(outputs, kLongestStep, [&](Span part) {
      float* const own = sums + row * stride + (part.begin - outputs.begin);
      const int64_t count = padded(part.size());
      for (int64_t slab = 1; slab < slabs_; ++slab) {
        const float* const more = own + slab * rows_ * stride;
        for (int64_t i = 0; i < count; ++i) own[i] += more[i];
      }
      if (reader_.is_in_lane_order() && reader_.sums_rows())
        undo_lane_order(own, count, kernels_.lanes);
      reader_.scale_sums(part, own);
      for (int64_t i = 0; i < part.size(); ++i) not_finite |= !(std::abs(own[i]) <= FLT_MAX);
      write(row, part, own);
    });
  }
  return reader_.decodes() || !not_finite;
}

void ProductJob::write(int row, Span outputs, float* sums) const {
  const Elements &bias = product_.bias, &out = product_.out;
  const int64_t count = outputs.size();
  if (const float alpha = product_.alpha; alpha != 1) {
    for (int64_t i = 0; i < count; ++i) sums[i] *= alpha;
  }
  if (bias.data != nullptr && product_.beta != 0) {
    float terms[2 * kLongestStep];
    kernels_.widen(bias.at(row, outputs.begin), bias.dtype, bias.col_stride, count, product_.beta,
                   terms);
    for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
  }
  kernels_.narrow(sums, count, out.at(row, outputs.begin), out.dtype, out.col_stride);
}

bool ProductJob::run(const Pool& pool) const {
  const int64_t weights = outputs_in_a_task_ * std::min(slab_length_, terms_);
  const bool is_finite = pool.run(
      slabs_ * ceil_div(outputs_, outputs_in_a_task_), ceil_div(kFewestWeightsForAThread, weights),
      [this](int64_t begin, int64_t end) { return run_tasks(begin, end); });
  if (slabs_ == 1) return is_finite;
  const auto finish_parts = [this](int64_t begin, int64_t end) {
    const Span outputs{begin * kLongestStep, std::min(end * kLongestStep, outputs_)};
    return finish(outputs, slab_sums_ + outputs.begin, slab_stride_);
  };
  const int64_t sums = slabs_ * product_.rows * kLongestStep;
  return pool.run(ceil_div(outputs_, kLongestStep), ceil_div(kFewestWeightsForAThread, sums),
                  finish_parts);
}

void ProductJob::print(std::ostream& plan) const {
#define X(name, ...) &#name[1],
  constexpr const char* kReadings[] = {ELEMWISE_READINGS(X)};
#undef X
  const char* const form = reader_.is_tiled()  ? "tiled"
                           : reader_.decodes() ? "decoded"
                                               : kReadings[int(reader_.reading())];
  plan << "product " << (reader_.sums_rows() ? "down the columns" : "along the rows") << " of "
       << form << " weights, rows " << rows_ << ", streams " << kernel_.streams << ", slabs "
       << slabs_ << '\n';
}

// Symmetric int8 weights often come with zero points, which would slow their kernel by a third.
bool has_idle_zero_points(const Weights& w, const Pool& pool) {
  constexpr int64_t kBytesInATask = 1024, kFewestTasks = 16;
  const Elements& points = w.zero_point;
  if (points.data == nullptr || points.dtype != DType::kInt8 || w.data.dtype != DType::kInt8)
    return false;
  const int64_t rows = points.row_stride == 0 ? 1 : ceil_div(w.rows, w.block_rows);
  const int64_t cols = points.col_stride == 0 ? 1 : ceil_div(w.cols, w.block_cols);
  if ((cols > 1 && points.col_stride != 1) || (rows > 1 && points.row_stride != cols)) return false;
  const auto are_zero = [&](int64_t begin, int64_t end) {
    const char* const first = points.data + begin * kBytesInATask;
    const int64_t count = std::min(end * kBytesInATask, rows * cols) - begin * kBytesInATask;
    return *first == 0 && memcmp(first, first + 1, count - 1) == 0;
  };
  return pool.run(ceil_div(rows * cols, kBytesInATask), kFewestTasks, are_zero);
}

// The kernels scale sums in place of weights, and pad with zeros. Beside an infinity or an overflow
// that may change a result, so a product that is not finite is computed again from decoded weights.
void run_group(const Product& product, const ProductKernels& kernels, const Pool& pool,
               std::ostream* plan) {
  for (const bool decodes : {false, true}) {
    const ProductJob job(product, kernels, decodes);
    if (plan != nullptr) job.print(*plan);
    if (job.run(pool)) return;
  }
}

}  // namespace

const ProductKernels& product_kernels_named(const char* instruction_set) {
  [[maybe_unused]] const std::string_view name = instruction_set;
#if defined(__x86_64__)
  if (name == "avx512") return kAvx512Products;
  if (name == "avx2") return kAvx2Products;
#elif defined(__aarch64__)
  if (name == "neon") return kNeonProducts;
#endif
  return kBaselineProducts;
}

int tile_cols(const char* instruction_set) {
  return kVectorsInATile * product_kernels_named(instruction_set).lanes;
}

void run(const Product& product, const char* instruction_set, const Pool& pool,
         std::ostream* plan) {
  // Each group of rows reads all weights, so there are as few as can be, of like sizes.
  const int64_t length = round_up(ceil_div(product.rows, ceil_div(product.rows, kMostRows)), 2);
  Product group = product;
  if (has_idle_zero_points(product.weights, pool)) group.weights.zero_point = {};
  for_each_part({0, product.rows}, length, [&](Span rows) {
    group.rows = rows.size();
    for (const auto x : {&Product::out, &Product::x, &Product::bias})
      (group.*x).data = (product.*x).at(rows.begin, 0);
    run_group(group, product_kernels_named(instruction_set), pool, plan);
  });
}

}  // namespace elemwise::cpu
