// A random scan or look-up on random layouts, beside the same in a plain loop.
#pragma once

#include <optional>
#include <utility>

#include "buffer.h"
#include "cpu/look_up_job.h"
#include "cpu/scan_job.h"

namespace elemwise::testing {

class StandaloneTrial {
 public:
  StandaloneTrial(int seed, const cpu::KernelSet& kernels) : random_(seed), kernels_(kernels) {
    const bool is_shared = below(40) == 0;  // among the threads
    cols_ = is_shared ? pick({40, 301}) : pick({1, 2, 7, 8, 15, 16, 17, 33, 64, 65, 131, 700});
    rows_ = is_shared     ? 80'000 / cols_ / 6 * 6
            : cols_ > 100 ? pick({1, 2, 3, 18, cols_ < 200 ? 150 : 1})
                          : pick({1, 2, 3, 6, 8, 9, 16, 18, 42, cols_ < 10 ? 600 : 1});
    planes_ = rows_ % 6 == 0 ? pick({1, 2, 3}) : 1;
  }

  Buffer& result() { return *result_; }

  bool scan_agrees() {
    const DType wide = pick({DType::kInt64, DType::kFloat64, DType::kFloat32, DType::kFloat32});
    const auto dtype = [&] { return wide == DType::kFloat32 ? narrow_float() : wide; };
    const auto op = Scan::Op(below(wide == DType::kInt64 ? 4 : 6));
    const bool keeps_last = below(op == Scan::Op::kProduct ? 2 : 8) == 0;
    const bool is_in_place = !keeps_last && below(5) == 0;
    Buffer given = filled({dtype(), is_in_place ? whole_layout() : any_layout()});
    // Long products would otherwise all end up infinite.
    for (size_t at = 0; op == Scan::Op::kProduct && is_float(wide) && at < given.bytes.size();
         at += size_of(given.dtype)) {
      const double x = Number::load(&given.bytes[at], given.dtype).to_double();
      if (std::abs(x) <= 8) put(&given.bytes[at], given.dtype, Number(1 + x / 64));
    }
    Buffer factors = filled({dtype(), any_layout()});
    result_ =
        is_in_place ? given : filled({dtype(), keeps_last ? Layout::kColumn : whole_layout()});
    Buffer expected = result();
    for (int64_t row = 0; row < rows_; ++row)
      wide == DType::kInt64 ? scan_integers(op, row, given, expected)
                            : scan_floats(op, row, given, factors, expected);
    Loop loop;
    make(loop, {&result(), is_in_place ? &result() : &given, &factors});
    loop.operand_count = op == Scan::Op::kRecurrence ? 3 : 2;
    loop.row_rank = 1;
    cpu::run(Scan{op, result().dtype, given.dtype, factors.dtype, loop}, kernels_, kPool, nullptr);
    return op == Scan::Op::kLogSumExp ? is_close_to(expected) : is_equal_to(expected);
  }

  // The indices choose among the table's rows or among its columns.
  bool look_up_agrees() {
    const bool gathers = below(2), chooses_rows = below(2);
    const DType dtype = gathers    ? DType(below(kDTypeCount))
                        : below(4) ? narrow_float()
                                   : DType::kFloat64;
    const int64_t count = pick({1, 3, 50});
    const bool overwrites = !gathers && dtype != DType::kFloat64 && below(3) == 0;
    const DType half = pick({DType::kFloat16, DType::kBFloat16});
    Buffer table(gathers      ? dtype
                 : overwrites ? half
                              : compute_type(dtype),
                 whole_layout(), chooses_rows ? count : rows_, chooses_rows ? cols_ : count);
    table.flip(below(4));
    table.randomize(random_(), true);
    Buffer values = filled({dtype, gathers ? whole_layout() : any_layout()});
    Layout of_indices = below(2) ? pick({Layout::kColumn, Layout::kRow}) : any_layout();
    if (overwrites) {
      of_indices = chooses_rows ? Layout::kColumn : Layout::kRow;
      if (chooses_rows) planes_ = 1;
    }
    Buffer indices = filled({pick({DType::kInt32, DType::kInt64}), of_indices});
    for (size_t at = 0; at < indices.bytes.size(); at += size_of(indices.dtype))
      put(&indices.bytes[at], indices.dtype, Number(int64_t{below(count)}));
    Buffer expected = gathers ? values : table;
    Buffer zeros(DType::kFloat32, Layout::kDense, table.rows, table.cols);
    Buffer& sums = overwrites ? zeros : expected;
    for (int64_t i = 0; i < rows_ * cols_; ++i) {
      const int64_t row = i / cols_, col = i % cols_, index = int64_t(get(indices, row, col));
      const int64_t table_row = chooses_rows ? index : row, table_col = chooses_rows ? col : index;
      if (gathers) {
        std::memcpy(expected.at(row, col), table.at(table_row, table_col), size_of(dtype));
      } else {
        put(sums.at(table_row, table_col), sums.dtype,
            Number(get(sums, table_row, table_col) + get(values, row, col)));
      }
    }
    for (int64_t i = 0; overwrites && i < table.rows * table.cols; ++i) {
      const int64_t row = i / table.cols, col = i % table.cols;
      put(expected.at(row, col), half, Number(get(sums, row, col)));
    }
    const int64_t stride = std::exchange(chooses_rows ? table.row_stride : table.col_stride, 0);
    Loop loop;
    make(loop, {gathers ? &values : &table, gathers ? &table : &values, &indices});
    const LookUp look_up{gathers ? LookUp::Op::kGather : LookUp::Op::kScatterAdd,
                         table.dtype,
                         dtype,
                         indices.dtype,
                         count,
                         stride,
                         loop};
    if (!cpu::run(look_up, kernels_, kPool, nullptr)) return false;
    result_ = gathers ? values : table;
    const int row = below(rows_), col = below(cols_);
    put(indices.at(row, col), indices.dtype,
        Number(pick<int64_t>({-1, count, INT32_MAX, INT32_MIN})));
    return is_equal_to(expected) && !cpu::run(look_up, kernels_, kPool, nullptr);
  }

 private:
  // The later tasks run first, as they may on another thread.
  static constexpr cpu::Pool kPool{2, [](int64_t count, int64_t, const cpu::Pool::Work& work) {
                                     return work(count / 2, count) && work(0, count / 2);
                                   }};

  int below(int count) { return random_() % count; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  DType narrow_float() {
    return pick({DType::kFloat32, DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  }
  // Each element has memory of its own.
  Layout whole_layout() {
    return pick({Layout::kDense, Layout::kDense, Layout::kTransposed, Layout::kTransposed,
                 Layout::kPadded, Layout::kEvery3});
  }
  Layout any_layout() { return below(6) ? whole_layout() : pick({Layout::kRow, Layout::kColumn}); }

  // A call has the form in braces, whose parts every compiler draws in the same order.
  Buffer filled(std::pair<DType, Layout> form) {
    Buffer buffer(form.first, form.second, rows_, cols_);
    const bool is_bounded = below(3);
    buffer.flip(below(2) ? below(4) : 0);
    buffer.randomize(random_(), is_bounded);
    return buffer;
  }

  void make(Loop& loop, std::initializer_list<Buffer*> operands) const {
    loop.rank = planes_ == 1 ? 2 : 3;
    loop.sizes[0] = cols_;
    loop.sizes[1] = rows_ / planes_;
    loop.sizes[2] = planes_;
    for (Buffer* buffer : operands) {
      loop.operands[loop.operand_count++] = {
          buffer->at(0, 0),
          {buffer->col_stride, buffer->row_stride, buffer->row_stride * loop.sizes[1]}};
    }
  }

  static double get(Buffer& buffer, int64_t row, int64_t col) {
    return Number::load(buffer.at(row, col), buffer.dtype).to_double();
  }

  static void put(char* to, DType dtype, Number value) {
    const uint64_t element = value.to_element(dtype);
    std::memcpy(to, &element, size_of(dtype));
  }

  void scan_integers(Scan::Op op, int64_t row, Buffer& terms, Buffer& into) const {
    int64_t state = 0, x;
    for (int64_t col = 0; col < cols_; ++col) {
      std::memcpy(&x, terms.at(row, col), sizeof x);
      state = col == 0                   ? x
              : op == Scan::Op::kSum     ? int64_t(uint64_t(state) + uint64_t(x))
              : op == Scan::Op::kProduct ? int64_t(uint64_t(state) * uint64_t(x))
              : op == Scan::Op::kMaximum ? std::max(state, x)
                                         : std::min(state, x);
      std::memcpy(into.at(row, col), &state, sizeof state);
    }
  }

  static double largest(double a, double b) {
    return a != a || a > b || (a == b && std::signbit(b)) ? a : b;
  }

  static double step(Scan::Op op, double state, double x, double factor) {
    if (op == Scan::Op::kSum) return state + x;
    if (op == Scan::Op::kProduct) return state * x;
    if (op == Scan::Op::kMaximum) return largest(state, x);
    if (op == Scan::Op::kMinimum) return -largest(-state, -x);
    if (op == Scan::Op::kRecurrence) return factor == 0 ? x : std::fma(factor, state, x);
    return largest(state, x) + std::log1p(std::exp(state == x ? 0 : -std::abs(state - x)));
  }

  void scan_floats(Scan::Op op, int64_t row, Buffer& terms, Buffer& factors, Buffer& into) const {
    double state = 0;
    for (int64_t col = 0; col < cols_; ++col) {
      const double x = get(terms, row, col);
      state = col == 0 && op != Scan::Op::kSum ? x : step(op, state, x, get(factors, row, col));
      put_rounded(into, row, col, state);
    }
    if (op != Scan::Op::kProduct || into.col_stride != 0 || cols_ < 64) return;
    std::vector<double> partials(32, 1.0);
    for (int64_t col = 0; col < cols_; ++col) partials[col % 32] *= get(terms, row, col);
    for (int half = 16; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) partials[i] *= partials[i + half];
    }
    put_rounded(into, row, 0, partials[0]);
  }

  static void put_rounded(Buffer& into, int64_t row, int64_t col, double x) {
    put(into.at(row, col), into.dtype,
        Number(into.dtype == DType::kFloat64 ? x : double{float(x)}));
  }

  bool is_equal_to(const Buffer& expected) { return result().digest() == expected.digest(); }

  bool is_close_to(Buffer& expected) {
    const double error = expected.dtype == DType::kFloat64   ? 1e-13
                         : expected.dtype == DType::kFloat32 ? 0x1p-23
                                                             : 0x1p-7;
    for (int64_t i = 0; i < rows_ * cols_; ++i) {
      const double a = get(result(), i / cols_, i % cols_), b = get(expected, i / cols_, i % cols_);
      if (!(a == b || (a != a && b != b) || std::abs(a - b) <= error * (std::abs(b) + 1)))
        return false;
    }
    return true;
  }

  std::mt19937_64 random_;
  const cpu::KernelSet& kernels_;
  int rows_, cols_, planes_;
  std::optional<Buffer> result_;
};

}  // namespace elemwise::testing
