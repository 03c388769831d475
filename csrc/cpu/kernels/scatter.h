// The kernel that adds terms to the elements of a table that indices name.
#pragma once

#include "cpu/kernels/stored.h"

namespace elemwise::ELEMWISE_TARGET {

template <class Terms>
ELEMWISE_INLINE void add_term(char* sum, const char* term) {
  store(sum, load<typename Terms::T>(sum) + Terms::load_one(term));
}

// It also fetches the row at `later`, whose elements have `kLaterSize` bytes. The processor cannot
// guess where that starts.
template <class Terms, int kLaterSize>
ELEMWISE_INLINE void add_row(char* sums, int64_t sum_step, const char* terms, int64_t term_step,
                             int64_t cols, const char* later) {
  using V = typename Terms::V;
  constexpr int64_t kSumSize = sizeof(Lane<V>);
  int64_t col = 0;
  const auto in_vectors = [&](auto terms_at) ELEMWISE_LAMBDA {
    for (; col + kLanes<V> <= cols; col += kLanes<V>) {
      prefetch_lines<1>(later, col * kLaterSize);
      store(sums + col * kSumSize, load<V>(sums + col * kSumSize) + terms_at(col));
    }
  };
  if (sum_step == kSumSize && term_step == Terms::kSize) {
    in_vectors([&](int64_t at) ELEMWISE_LAMBDA { return Terms::load_all(terms + at * term_step); });
  } else if (sum_step == kSumSize && term_step == 0) {
    const V term = splat<V>(Terms::load_one(terms));
    in_vectors([&](int64_t) ELEMWISE_LAMBDA { return term; });
  }
  for (; col < cols; ++col) add_term<Terms>(sums + col * sum_step, terms + col * term_step);
}

template <class Terms, class Index>
bool scatter_rows(const LookUp& look_up, const cpu::Plane& plane, cpu::IndexRange own) {
  const Matrix table = plane.operands[0], terms = plane.operands[1], indices = plane.operands[2];
  const int64_t count = look_up.count, stride = look_up.stride, rows = plane.rows,
                cols = plane.cols, rows_ahead = cols < 256 ? 4 : 1;
  const auto index_of = [&](int64_t row) ELEMWISE_LAMBDA {
    return int64_t{load<Index>(indices.data + row * indices.row_stride)};
  };
  const auto is_own = [&](int64_t index)
                          ELEMWISE_LAMBDA { return index >= own.begin && index < own.end; };
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t index = index_of(row);
    if (index < 0 || index >= count) return false;
    if (!is_own(index)) continue;
    char* const start = table.data + row * table.row_stride;
    const int64_t later = cols < kLanes<F32> ? index : index_of(lesser(row + rows_ahead, rows - 1));
    add_row<Terms, sizeof(typename Terms::T)>(
        start + index * stride, table.col_stride, terms.data + row * terms.row_stride,
        terms.col_stride, cols, start + (is_own(later) ? later : index) * stride);
  }
  return true;
}

template <DType kDType>
void round_row(char* to, int64_t step, const float* sums, int64_t cols) {
  using Table = Stored<kDType>;
  int64_t col = 0;
  for (; step == Table::kSize && col + kLanes<F32> <= cols; col += kLanes<F32>)
    Table::store_all(to + col * step, load<F32>(sums + col));
  for (; col < cols; ++col) Table::store_one(to + col * step, sums[col]);
}

// Sets each row of a table of halves to the sum of its terms, which it first links into a list. So
// no table of float32 has to be cleared, added to and rounded.
template <class Terms, class Index>
bool sum_rows(const LookUp& look_up, const cpu::Plane& plane, cpu::IndexRange own) {
  constexpr int64_t kColsAtOnce = 2048, kNone = -1;
  const Matrix table = plane.operands[0], terms = plane.operands[1], indices = plane.operands[2];
  const int64_t rows = plane.rows, cols = plane.cols,
                owned = greater<int64_t>(own.end - own.begin, 0);
  int64_t* const first = reinterpret_cast<int64_t*>(cpu::working_memory((owned + rows) * 8));
  int64_t* const next = first + owned;
  for (int64_t i = 0; i < owned; ++i) first[i] = kNone;
  for (int64_t row = rows - 1; row >= 0; --row) {
    const int64_t index = load<Index>(indices.data + row * indices.row_stride);
    if (index < 0 || index >= look_up.count) return false;
    if (index < own.begin || index >= own.end) continue;
    next[row] = first[index - own.begin];
    first[index - own.begin] = row;
  }
  const auto round =
      look_up.table == DType::kBFloat16 ? round_row<DType::kBFloat16> : round_row<DType::kFloat16>;
  alignas(kVectorBytes) float sums[kColsAtOnce];
  int64_t upcoming = 0;  // the next row of the table that has any terms
  for (int64_t i = 0; i < owned; ++i) {
    char* const to = table.data + (own.begin + i) * look_up.stride;
    if (first[i] == kNone && table.col_stride == 2) {
      memset(to, 0, 2 * cols);
      continue;
    }
    while (upcoming + 1 < owned && (upcoming <= i || first[upcoming] == kNone)) ++upcoming;
    for (int64_t col = 0; col < cols; col += kColsAtOnce) {
      const int64_t count = lesser(kColsAtOnce, cols - col);
      const char* const start = terms.data + col * terms.col_stride;
      memset(sums, 0, count * sizeof(float));
      for (int64_t row = first[i]; row != kNone; row = next[row]) {
        const int64_t later = next[row] != kNone ? next[row] : greater<int64_t>(first[upcoming], 0);
        add_row<Terms, Terms::kSize>(reinterpret_cast<char*>(sums), sizeof(float),
                                     start + row * terms.row_stride, terms.col_stride, count,
                                     start + later * terms.row_stride);
      }
      round(to + col * table.col_stride, table.col_stride, sums, count);
    }
  }
  return true;
}

template <class Terms, class Index>
bool scatter_elements(const LookUp& look_up, const cpu::Plane& plane) {
  const Matrix table = plane.operands[0], terms = plane.operands[1], indices = plane.operands[2];
  const int64_t count = look_up.count, stride = look_up.stride, rows = plane.rows,
                cols = plane.cols;
  const cpu::NextRowPrefetch prefetch(look_up, table, cols);
  for (int64_t row = 0; row < rows; ++row) {
    char* const sums = table.data + row * table.row_stride;
    const char* const from = terms.data + row * terms.row_stride;
    const char* const chosen = indices.data + row * indices.row_stride;
    for (int64_t col = 0; col < cols; ++col) {
      const int64_t index = load<Index>(chosen + col * indices.col_stride);
      if (uint64_t(index) >= uint64_t(count)) return false;
      prefetch(sums, col);
      add_term<Terms>(sums + (col * table.col_stride + index * stride),
                      from + col * terms.col_stride);
    }
  }
  return true;
}

template <DType kTerms>
bool scatter_terms(const LookUp& look_up, const cpu::Plane& plane, cpu::IndexRange own) {
  using Terms = Stored<kTerms>;
  const bool is_narrow = look_up.indices == DType::kInt32;
  if constexpr (kTerms != DType::kFloat64) {
    if (is_half(look_up.table)) {
      return is_narrow ? sum_rows<Terms, int32_t>(look_up, plane, own)
                       : sum_rows<Terms, int64_t>(look_up, plane, own);
    }
  }
  if (plane.operands[2].col_stride == 0) {
    return is_narrow ? scatter_rows<Terms, int32_t>(look_up, plane, own)
                     : scatter_rows<Terms, int64_t>(look_up, plane, own);
  }
  return is_narrow ? scatter_elements<Terms, int32_t>(look_up, plane)
                   : scatter_elements<Terms, int64_t>(look_up, plane);
}

bool scatter_add_kernel(const LookUp& look_up, const cpu::Plane& plane, cpu::IndexRange own) {
  return with_float_dtype(look_up.terms, [&](auto terms) ELEMWISE_LAMBDA {
    return scatter_terms<terms.value>(look_up, plane, own);
  });
}

}  // namespace elemwise::ELEMWISE_TARGET
