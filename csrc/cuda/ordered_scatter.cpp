#include "cuda/ordered_scatter.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAFunctions.h>

#include "ir/failures.h"

namespace elemwise::cuda {
namespace {

at::ScalarType scalar_type_of(DType dtype) {
#define X(name, T, bytes, text, Scalar) at::ScalarType::Scalar,
  constexpr at::ScalarType kTypes[] = {ELEMWISE_DTYPES(X)};
#undef X
  return kTypes[int(dtype)];
}

// An operand as a tensor. Since that has no negative strides, some dimensions may be flipped.
class View {
 public:
  View(char* data, DType dtype) : data_(data), dtype_(dtype) {}

  void add_dim(int64_t size, int64_t stride_in_bytes) {
    if (stride_in_bytes < 0) {
      flipped_.push_back(sizes_.size());
      data_ += (size - 1) * stride_in_bytes;
    }
    sizes_.push_back(size);
    strides_.push_back(std::abs(stride_in_bytes) / size_of(dtype_));
  }

  // Gives the elements in their true order, which may take a copy.
  at::Tensor read() const { return flipped_.empty() ? memory() : memory().flip(flipped_); }

  // Takes the changes to what `read` gave.
  void write_back(const at::Tensor& read) const {
    if (!flipped_.empty()) memory().copy_(read.flip(flipped_));
  }

 private:
  at::Tensor memory() const {
    const c10::Device device(c10::kCUDA, c10::cuda::current_device());
    return at::for_blob(data_, sizes_)
        .strides(strides_)
        .options(at::device(device).dtype(scalar_type_of(dtype_)))
        .target_device(device)
        .make_tensor();
  }

  char* data_;
  const DType dtype_;
  at::DimVector sizes_, strides_, flipped_;
};

}  // namespace

// The dimensions along which neither the indices nor the indexed position change come last, and
// are not indexed, so that an embedding's gradient sorts one key for each row.
void scatter_add_in_order(const LookUp& look_up) {
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  const Loop& loop = look_up.loop;
  const Strided &of_table = loop.operands[0], &of_terms = loop.operands[1],
                &of_indices = loop.operands[2];
  View table(of_table.data, look_up.table), terms(of_terms.data, look_up.terms),
      indices(of_indices.data, look_up.indices);
  table.add_dim(look_up.count, look_up.stride);
  at::DimVector shared;  // the indices' dimensions that the table has too
  int indexed_rank = 0;
  for (const bool takes_indexed : {true, false}) {
    for (int dim = loop.rank - 1; dim >= 0; --dim) {
      const bool is_in_table = of_table.strides[dim] != 0;
      if (takes_indexed != (of_indices.strides[dim] != 0 || !is_in_table)) continue;
      terms.add_dim(loop.sizes[dim], of_terms.strides[dim]);
      if (is_in_table) table.add_dim(loop.sizes[dim], of_table.strides[dim]);
      if (!takes_indexed) continue;
      indices.add_dim(loop.sizes[dim], of_indices.strides[dim]);
      if (is_in_table) shared.push_back(indexed_rank);
      ++indexed_rank;
    }
  }
  if (indexed_rank == 0) indices.add_dim(1, 0);  // PyTorch would read one of rank 0 on the host
  const at::Tensor chosen = indices.read().to(at::kLong), sums = table.read();
  // `index_put_` would count a negative index from the end.
  at::_assert_async(chosen.ge(0).logical_and(chosen.lt(look_up.count)).all(),
                    failure_of(Op::check_index));
  c10::List<std::optional<at::Tensor>> positions{chosen};
  for (int64_t dim : shared) {
    at::DimVector shape(indexed_rank, 1);
    shape[dim] = chosen.size(dim);
    positions.push_back(at::arange(shape[dim], chosen.options()).view(shape));
  }
  sums.index_put_(positions, terms.read().to(sums.scalar_type()), /*accumulate=*/true);
  table.write_back(sums);
}

}  // namespace elemwise::cuda
