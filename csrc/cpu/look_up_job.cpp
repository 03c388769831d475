#include "cpu/look_up_job.h"

#include <cstring>
#include <ostream>

#include "cpu/planes.h"
#include "cpu/table_prefetch.h"

namespace elemwise::cpu {
namespace {

// So many elements take about as long as waking a thread, if each has an index or if rows share
// one.
constexpr int64_t kGrain = 1 << 13, kGrainOfRows = 1 << 15;
// With shorter rows, reading every index on each thread would cost more than the threads gain.
constexpr int64_t kShortestSharedRow = 16;
// A gather fetches about so far ahead, but only rows that fit in the first-level cache.
constexpr int64_t kBytesAhead = 2048, kLongestFetchedRow = 16 << 10;

using GatherKernel = bool (*)(const LookUp&, const Plane&);

template <class T>
T element_at(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// A negative index becomes larger than any count.
template <class Index>
uint64_t index_at(const char* from) {
  return int64_t{element_at<Index>(from)};
}

// With `kIsUsual`, the result and the indices are dense along a row, and the table stays.
template <class T, class Index, bool kIsUsual>
bool gather_elements(const LookUp& look_up, const Plane& plane) {
  const auto [result, table, indices] = plane.operands;
  const int64_t to_step = kIsUsual ? sizeof(T) : result.col_stride,
                from_step = kIsUsual ? 0 : table.col_stride,
                index_step = kIsUsual ? sizeof(Index) : indices.col_stride;
  const int64_t stride = look_up.stride, rows = plane.rows, cols = plane.cols;
  const uint64_t count = look_up.count;
  const NextRowPrefetch prefetch(look_up, table, cols);
  for (int64_t row = 0; row < rows; ++row) {
    char* const to = result.data + row * result.row_stride;
    const char* const from = table.data + row * table.row_stride;
    const char* const chosen = indices.data + row * indices.row_stride;
#pragma GCC unroll 4
    for (int64_t col = 0; col < cols; ++col) {
      const uint64_t index = index_at<Index>(chosen + col * index_step);
      if (index >= count) return false;
      if (kIsUsual) prefetch(from, col);
      std::memcpy(to + col * to_step, from + (col * from_step + int64_t(index) * stride),
                  sizeof(T));
    }
  }
  return true;
}

// Copies a row of more than one cache line, and meanwhile fetches a later one, since the processor
// cannot guess where that starts.
void copy_long_row(char* to, const char* from, int64_t bytes, const char* later) {
  const uintptr_t ahead = kFollowsStreams ? 0 : kBytesAhead;
  for (int64_t at = 0; at < bytes - 64; at += 64) {
    __builtin_prefetch(later + at);
    __builtin_prefetch(reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(to + at) + ahead), 1);
    std::memcpy(to + at, from + at, 64);
  }
  __builtin_prefetch(later + bytes - 64);
  std::memcpy(to + bytes - 64, from + bytes - 64, 64);
}

// A row is copied as two pieces that may overlap, unless `kPiece` is 0.
template <class Index, int kPiece>
bool gather_rows(const LookUp& look_up, const Plane& plane) {
  const Matrix result = plane.operands[0], table = plane.operands[1], indices = plane.operands[2];
  const int64_t stride = look_up.stride, rows = plane.rows, bytes = plane.cols * result.col_stride;
  const uint64_t count = look_up.count;
  const auto chosen = [&](int64_t row) -> const char* {
    const uint64_t index = index_at<Index>(indices.data + row * indices.row_stride);
    return index < count ? table.data + (row * table.row_stride + int64_t(index) * stride)
                         : nullptr;
  };
  const int64_t rows_ahead = kPiece == 0 ? ceil_div(kBytesAhead, bytes) : 0;
  for (int64_t row = 0; row < rows; ++row) {
    char* const to = result.data + row * result.row_stride;
    const char* const from = chosen(row);
    if (from == nullptr) return false;
    if constexpr (kPiece != 0) {
      std::memcpy(to, from, kPiece);
      std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
    } else if (bytes > kLongestFetchedRow) {
      std::memcpy(to, from, bytes);
    } else {
      const char* const later = chosen(std::min(row + rows_ahead, rows - 1));
      copy_long_row(to, from, bytes, later ? later : from);
    }
  }
  return true;
}

template <class Index, int kPiece = 64>
GatherKernel kernel_for_rows(int64_t bytes) {
  if (bytes > 2 * kPiece) return gather_rows<Index, 0>;
  if constexpr (kPiece > 1) {
    if (bytes <= kPiece) return kernel_for_rows<Index, kPiece / 2>(bytes);
  }
  return gather_rows<Index, kPiece>;
}

template <class T, class Index>
bool gather(const LookUp& look_up, const Plane& plane) {
  const auto [result, table, indices] = plane.operands;
  const bool is_dense = result.col_stride == sizeof(T);
  if (is_dense && table.col_stride == sizeof(T) && indices.col_stride == 0)
    return kernel_for_rows<Index>(plane.cols * sizeof(T))(look_up, plane);
  if (is_dense && table.col_stride == 0 && indices.col_stride == sizeof(Index))
    return gather_elements<T, Index, true>(look_up, plane);
  return gather_elements<T, Index, false>(look_up, plane);
}

template <class Index>
constexpr GatherKernel kGathers[] = {gather<uint8_t, Index>, gather<uint16_t, Index>,
                                     gather<uint32_t, Index>, gather<uint64_t, Index>};

bool has_rows(const Loop& loop) { return loop.operands[2].strides[0] == 0; }

int threads_for(const Loop& loop, const Pool& pool) {
  const bool has_long_rows = has_rows(loop) && loop.sizes[0] >= kShortestSharedRow;
  return busy_threads(loop, pool, has_long_rows ? kGrainOfRows : kGrain);
}

bool run_gather(const LookUp& look_up, const Pool& pool, std::ostream* plan) {
  const Loop& loop = look_up.loop;
  if (plan != nullptr) *plan << "gather of " << (has_rows(loop) ? "rows\n" : "elements\n");
  const GatherKernel kernel =
      (look_up.indices == DType::kInt32 ? kGathers<int32_t>
                                        : kGathers<int64_t>)[__builtin_ctz(size_of(look_up.table))];
  const Planes planes(loop, loop.all_dims(), threads_for(loop, pool));
  return run_each(pool, planes.task_count(), [&](int64_t task) {
    return planes.walk(task, [&](const Plane& plane) { return kernel(look_up, plane); });
  });
}

// Puts first the dimensions along which the operands lie closest. Those along which terms are added
// up keep their order, so the sums do not depend on the layout.
void order_for_scatter(const LookUp& look_up, Loop& into) {
  const Loop& loop = look_up.loop;
  const auto is_summed = [&](int dim) { return loop.operands[0].strides[dim] == 0; };
  const auto distance = [&](int dim) {
    const auto along = [&](int operand, DType dtype) {
      return std::abs(loop.operands[operand].strides[dim]) >> __builtin_ctz(size_of(dtype));
    };
    return along(0, look_up.table) + along(1, look_up.terms) + along(2, look_up.indices);
  };
  int order[kMaxRank];
  for (int dim = 0; dim < loop.rank; ++dim) {
    int at = dim;
    for (; at > 0 && distance(dim) < distance(order[at - 1]) &&
           !(is_summed(dim) && is_summed(order[at - 1]));
         --at)
      order[at] = order[at - 1];
    order[at] = dim;
  }
  reorder(loop, order, into);
  into.simplify(Loop::kNoLeader);
}

// For a table of halves: makes the rows of the planes run along the indexed dimension, and their
// columns along another. Either may be missing from the loop.
void put_indexed_second(Loop& loop) {
  const int64_t* const strides = loop.operands[0].strides;
  const int indexed = std::find(strides, strides + loop.rank, 0) - strides;
  if (indexed == loop.rank || loop.rank == 1) {
    for (int i = 0; i < loop.operand_count; ++i) loop.operands[i].strides[loop.rank] = 0;
    loop.sizes[loop.rank++] = 1;
  }
  std::swap(loop.sizes[indexed], loop.sizes[1]);
  for (int i = 0; i < loop.operand_count; ++i)
    std::swap(loop.operands[i].strides[indexed], loop.operands[i].strides[1]);
}

// No two tasks share an element of the table. They have different parts of the loop or, where it
// has too few such parts, different ranges of indices.
bool run_scatter_add(const LookUp& look_up, const KernelSet& kernels, const Pool& pool,
                     std::ostream* plan) {
  Loop loop;
  order_for_scatter(look_up, loop);
  if (is_half(look_up.table)) put_indexed_second(loop);
  if (plan != nullptr) {
    *plan << "scattered sum of " << (has_rows(loop) ? "rows" : "elements") << " for "
          << kernels.name << "\n";
  }
  const int threads = threads_for(loop, pool);
  // Every row of a table of halves is written, so each thread had better take one range of them.
  const Planes planes(loop, loop.varying_dims(0) & ~uint64_t{is_half(look_up.table)}, threads);
  const int64_t parts = planes.task_count();
  const int64_t ranges = has_rows(loop) && loop.sizes[0] >= kShortestSharedRow
                             ? std::max<int64_t>(threads / parts, 1)
                             : 1;
  return run_each(pool, parts * ranges, [&](int64_t task) {
    const int64_t width = ceil_div(look_up.count, ranges), begin = task / parts * width;
    return planes.walk(task % parts, [&](const Plane& plane) {
      return kernels.scatter_add(look_up, plane, {begin, std::min(begin + width, look_up.count)});
    });
  });
}

}  // namespace

bool run(const LookUp& look_up, const KernelSet& kernels, const Pool& pool, std::ostream* plan) {
  return look_up.op == LookUp::Op::kGather ? run_gather(look_up, pool, plan)
                                           : run_scatter_add(look_up, kernels, pool, plan);
}

}  // namespace elemwise::cpu
