// The kernel that adds terms to the elements of a table that indices name.
#pragma once

#include "cpu/kernels/stored.h"

namespace elemwise::ELEMWISE_TARGET {

template <class Terms>
ELEMWISE_INLINE void add_term(char* sum, const char* term) {
  store(sum, load<typename Terms::T>(sum) + Terms::load_one(term));
}

template <class Terms>
ELEMWISE_INLINE void add_row(char* sums, int64_t sum_step, const char* terms, int64_t term_step,
                             int64_t cols) {
  using V = typename Terms::V;
  constexpr int64_t kSumSize = sizeof(Lane<V>);
  int64_t col = 0;
  const auto in_vectors = [&](auto terms_at) ELEMWISE_LAMBDA {
    for (; col + kLanes<V> <= cols; col += kLanes<V>)
      store(sums + col * kSumSize, load<V>(sums + col * kSumSize) + terms_at(col));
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
  // The processor cannot guess where a row starts, but it follows one from there.
  constexpr int64_t kRowsAhead = 4, kBytesAhead = 256;
  const Matrix table = plane.operands[0], terms = plane.operands[1], indices = plane.operands[2];
  const int64_t count = look_up.count, stride = look_up.stride, rows = plane.rows,
                cols = plane.cols, fetched = lesser(cols * table.col_stride, kBytesAhead);
  const auto index_of = [&](int64_t row) ELEMWISE_LAMBDA {
    return int64_t{load<Index>(indices.data + row * indices.row_stride)};
  };
  const auto is_own = [&](int64_t index) ELEMWISE_LAMBDA {
    return index >= own.begin && index < lesser(own.end, count);
  };
  const auto sums_of = [&](int64_t row, int64_t index) ELEMWISE_LAMBDA {
    return table.data + (row * table.row_stride + index * stride);
  };
  for (int64_t row = 0; row < rows; ++row) {
    if (const int64_t later = row + kRowsAhead; later < rows && is_own(index_of(later))) {
      for (int64_t at = 0; at < fetched; at += 64)
        __builtin_prefetch(sums_of(later, index_of(later)) + at, /*rw=*/1);
    }
    const int64_t index = index_of(row);
    if (index < 0 || index >= count) return false;
    if (!is_own(index)) continue;
    add_row<Terms>(sums_of(row, index), table.col_stride, terms.data + row * terms.row_stride,
                   terms.col_stride, cols);
  }
  return true;
}

template <class Terms, class Index>
bool scatter_elements(const LookUp& look_up, const cpu::Plane& plane) {
  const Matrix table = plane.operands[0], terms = plane.operands[1], indices = plane.operands[2];
  const int64_t count = look_up.count, stride = look_up.stride, rows = plane.rows,
                cols = plane.cols;
  for (int64_t row = 0; row < rows; ++row) {
    char* const sums = table.data + row * table.row_stride;
    const char* const from = terms.data + row * terms.row_stride;
    const char* const chosen = indices.data + row * indices.row_stride;
    for (int64_t col = 0; col < cols; ++col) {
      const int64_t index = load<Index>(chosen + col * indices.col_stride);
      if (uint64_t(index) >= uint64_t(count)) return false;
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
