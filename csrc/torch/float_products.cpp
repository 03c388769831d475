#include "torch/float_products.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <array>
#include <mutex>
#include <set>

#include "ir/ceil_div.h"

// PyTorch exports this, but ships no header for it. Its ops for oneDNN cannot write to a tensor.
namespace at::native {
[[gnu::weak]] TORCH_API void mkldnn_matmul(const Tensor& left, const Tensor& right,
                                           const Tensor& out, float beta, float alpha);
}

namespace elemwise {
namespace {

// The side of a widened tile. MKL is much slower on narrow ones.
constexpr int64_t kTileSide = 1024;
constexpr size_t kMostExactShapes = 48;

bool is_transposed(const at::Tensor& x) { return x.stride(0) == 1 && x.stride(1) != 1; }

// With a lower precision, PyTorch itself chooses between its kernels.
bool allows_onednn() {
  const at::Context& context = at::globalContext();
  const auto precision =
      context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return at::native::mkldnn_matmul != nullptr && context.userEnabledMkldnn() &&
         precision != at::Float32Precision::BF16 && precision != at::Float32Precision::TF32;
}

// Says whether these sizes are among the first few that oneDNN has been asked for.
bool is_early_shape(const std::array<int64_t, 3>& sizes) {
  static std::mutex mutex;
  static std::set<std::array<int64_t, 3>> shapes;
  const std::lock_guard lock(mutex);
  if (shapes.size() < kMostExactShapes) shapes.insert(sizes);
  return shapes.count(sizes) != 0;
}

// Rounds up to one of 8 lengths in each power of two.
int64_t padded_length(int64_t length) {
  int64_t step = 8;
  while (16 * step < length) step *= 2;
  return round_up(length, step);
}

// Gives a copy with further rows of zeros.
at::Tensor with_rows(const at::Tensor& matrix, int64_t rows) {
  at::Tensor padded = at::empty({rows, matrix.size(1)}, matrix.options());
  padded.slice(0, 0, matrix.size(0)).copy_(matrix);
  padded.slice(0, matrix.size(0)).zero_();
  return padded;
}

// oneDNN keeps over half a megabyte for each of up to 1,024 shapes. So once it has met a few, the
// dimension that goes with the batch is padded: the rows, or for a weight's gradient the terms.
void accumulate_by_onednn(at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                          bool adds) {
  const bool pads_terms = is_transposed(left);
  const int64_t length = left.size(pads_terms), padded = padded_length(length);
  if (padded == length || is_early_shape({left.size(0), left.size(1), right.size(1)}))
    return at::native::mkldnn_matmul(left, right, out, adds, 1);
  if (pads_terms) {
    return at::native::mkldnn_matmul(with_rows(left.t(), padded).t(), with_rows(right, padded), out,
                                     adds, 1);
  }
  const at::Tensor sums = at::empty({padded, out.size(1)}, out.options());
  at::native::mkldnn_matmul(with_rows(left, padded), right, sums, 0, 1);
  adds ? out.add_(sums.slice(0, 0, length)) : out.copy_(sums.slice(0, 0, length));
}

// Adds the product to `out`, or else replaces what that holds.
void accumulate(at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool adds,
                bool prefers_onednn) {
  if (prefers_onednn && out.is_contiguous() && allows_onednn()) {
    accumulate_by_onednn(out, left, right, adds);
  } else {
    at::addmm_out(out, out, left, right, int(adds));
  }
}

// Gives the length of the fewest equal parts that fit a tile.
int64_t part_length(int64_t size) {
  return std::min(size, round_up(ceil_div(size, ceil_div(size, kTileSide)), 32));
}

// Memory for the float32 form of one tile of a matrix.
class WideTile {
 public:
  WideTile(const at::Tensor& matrix, int64_t rows, int64_t cols)
      : matrix_(matrix),
        rows_(rows),
        cols_(cols),
        memory_(at::empty({rows * cols}, matrix.options().dtype(at::kFloat))) {}

  at::Tensor part_of(const at::Tensor& whole, int64_t row, int64_t col) const {
    return whole.slice(0, row, row + rows_).slice(1, col, col + cols_);
  }

  // Gives the memory in the shape of the tile that starts there, and in the matrix's layout.
  at::Tensor unset(int64_t row, int64_t col) const {
    const int64_t rows = std::min(rows_, matrix_.size(0) - row);
    const int64_t cols = std::min(cols_, matrix_.size(1) - col);
    return is_transposed(matrix_) ? memory_.as_strided({rows, cols}, {1, rows})
                                  : memory_.as_strided({rows, cols}, {cols, 1});
  }

  const at::Tensor& widened(int64_t row, int64_t col) {
    if (row != row_ || col != col_) held_ = unset(row, col).copy_(part_of(matrix_, row, col));
    row_ = row, col_ = col;
    return held_;
  }

 private:
  const at::Tensor& matrix_;
  int64_t rows_, cols_, row_ = -1, col_ = -1;
  at::Tensor memory_, held_;
};

// The plans' route for oneDNN, for Python that has to add a product to a sum in place.
void multiply_by_onednn(at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                        const std::optional<at::Tensor>& bias) {
  for (const at::Tensor& x : {out, left, right})
    TORCH_CHECK(x.dim() == 2 && x.scalar_type() == at::kFloat, "it takes matrices of float32");
  TORCH_CHECK(
      out.size(0) == left.size(0) && left.size(1) == right.size(0) && right.size(1) == out.size(1),
      "the shapes do not fit");
  multiply_floats(out, left, right, bias.value_or(at::Tensor()), true);
}

}  // namespace

void multiply_floats(at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                     const at::Tensor& bias, bool prefers_onednn) {
  if (bias.defined()) out.copy_(bias);
  accumulate(out, left, right, bias.defined(), prefers_onednn);
}

void multiply_widened(at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                      const at::Tensor& bias, bool prefers_onednn) {
  const int64_t rows = part_length(out.size(0));
  const int64_t cols = part_length(out.size(1));
  const int64_t terms = part_length(left.size(1));
  WideTile sums(out, rows, cols), lefts(left, rows, terms), rights(right, terms, cols);
  const at::Tensor biases = bias.defined() ? bias.expand_as(out) : bias;
  for (int64_t row = 0; row < out.size(0); row += rows) {
    for (int64_t col = 0; col < out.size(1); col += cols) {
      at::Tensor own = sums.unset(row, col);
      if (bias.defined()) own.copy_(sums.part_of(biases, row, col));
      for (int64_t term = 0; term < left.size(1); term += terms) {
        accumulate(own, lefts.widened(row, term), rights.widened(term, col),
                   bias.defined() || term > 0, prefers_onednn);
      }
      sums.part_of(out, row, col).copy_(own);
    }
  }
}

TORCH_LIBRARY_FRAGMENT(_elemwise, library) {
  library.def("multiply_by_onednn(Tensor(a!) out, Tensor left, Tensor right, Tensor? bias) -> ()");
  library.impl("multiply_by_onednn", c10::DispatchKey::CPU, TORCH_FN(multiply_by_onednn));
}

}  // namespace elemwise
