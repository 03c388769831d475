#include "cpu/look_up_job.h"

#include <cstring>
#include <ostream>

#include "cpu/planes.h"

namespace elemwise::cpu {
namespace {

// So many elements take about as long as waking a thread, if each has an index or if rows share
// one.
constexpr int64_t kGrain = 1 << 13, kGrainOfRows = 1 << 15;
// With shorter rows, reading every index on each thread would cost more than the threads gain.
constexpr int64_t kShortestSharedRow = 16;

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
  for (int64_t row = 0; row < rows; ++row) {
    char* const to = result.data + row * result.row_stride;
    const char* const from = table.data + row * table.row_stride;
    const char* const chosen = indices.data + row * indices.row_stride;
#pragma GCC unroll 4
    for (int64_t col = 0; col < cols; ++col) {
      const uint64_t index = index_at<Index>(chosen + col * index_step);
      if (index >= count) return false;
      std::memcpy(to + col * to_step, from + (col * from_step + int64_t(index) * stride),
                  sizeof(T));
    }
  }
  return true;
}

// A row is copied as two pieces that may overlap, or by the C library if `kPiece` is 0.
template <class Index, int kPiece>
bool gather_rows(const LookUp& look_up, const Plane& plane) {
  // The processor cannot guess where a row starts, but it follows one from there.
  constexpr int64_t kRowsAhead = 4, kBytesAhead = 256;
  const auto [result, table, indices] = plane.operands;
  const int64_t stride = look_up.stride, rows = plane.rows, bytes = plane.cols * result.col_stride;
  const uint64_t count = look_up.count;
  const auto index_of = [&, indices = indices](int64_t row) {
    return index_at<Index>(indices.data + row * indices.row_stride);
  };
  for (int64_t row = 0; row < rows; ++row) {
    const uint64_t index = index_of(row);
    if (index >= count) return false;
    char* const to = result.data + row * result.row_stride;
    const char* const from = table.data + (row * table.row_stride + int64_t(index) * stride);
    if constexpr (kPiece != 0) {
      std::memcpy(to, from, kPiece);
      std::memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
    } else {
      if (const int64_t later = row + kRowsAhead; later < rows && index_of(later) < count) {
        const char* const next =
            table.data + (later * table.row_stride + int64_t(index_of(later)) * stride);
        for (int64_t at = 0; at < std::min(bytes, kBytesAhead); at += 64)
          __builtin_prefetch(next + at);
      }
      std::memcpy(to, from, bytes);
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

// No two tasks share an element of the table. They have different parts of the loop or, where it
// has too few such parts, different ranges of indices.
bool run_scatter_add(const LookUp& look_up, const KernelSet& kernels, const Pool& pool,
                     std::ostream* plan) {
  Loop loop;
  order_for_scatter(look_up, loop);
  if (plan != nullptr) {
    *plan << "scattered sum of " << (has_rows(loop) ? "rows" : "elements") << " for "
          << kernels.name << "\n";
  }
  const int threads = threads_for(loop, pool);
  const Planes planes(loop, loop.varying_dims(0), threads);
  const int64_t parts = planes.task_count();
  const int64_t ranges = has_rows(loop) && loop.sizes[0] >= kShortestSharedRow
                             ? std::max<int64_t>(threads / parts, 1)
                             : 1;
  const auto kernel = kernels.scatter_add;
  return run_each(pool, parts * ranges, [&](int64_t task) {
    const int64_t width = ceil_div(look_up.count, ranges), begin = task / parts * width;
    return planes.walk(task % parts, [&](const Plane& plane) {
      return kernel(look_up, plane, {begin, begin + width});
    });
  });
}

}  // namespace

bool run(const LookUp& look_up, const KernelSet& kernels, const Pool& pool, std::ostream* plan) {
  return look_up.op == LookUp::Op::kGather ? run_gather(look_up, pool, plan)
                                           : run_scatter_add(look_up, kernels, pool, plan);
}

}  // namespace elemwise::cpu
