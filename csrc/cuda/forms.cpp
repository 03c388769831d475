#include "cuda/forms.h"

#include <numeric>

namespace elemwise::cuda {
namespace {

int longest_packet(const Operand& operand, int elements) {
  return std::min(elements, kPacketBytes / size_of(operand.dtype));
}

// `alignment` divides the offset of each run's first element. A run that goes backwards ends, in
// memory, just past that element.
int packet_of(const Operand& operand, int elements, int64_t alignment, bool is_reversed = false) {
  const int size = size_of(operand.dtype);
  const int packet =
      std::gcd(std::gcd(alignment, longest_packet(operand, elements)),
               std::max(operand.address.alignment(is_reversed ? size : 0) / size, 1));
  // Packets of less than a word would have to be joined.
  return packet * size < 4 && packet != elements ? 1 : packet;
}

}  // namespace

Form form_of(const Task& task, const Operand& operand, int run) {
  const Dims &sizes = task.sizes, &strides = operand.strides;
  Form form;
  form.role = operand.role;
  form.partner = operand.partner;
  if (operand.role == Role::kColumnSums) {
    form.packet = packet_of(operand, run, task.length());
    return form;
  }
  for (int dim = 0; dim < task.rank(); ++dim) {
    const bool follows = dim != 0 && dim != task.row_rank;
    form.zero |= uint64_t{strides[dim] == 0} << dim;
    form.one |= uint64_t{strides[dim] == 1} << dim;
    form.minus_one |= uint64_t{strides[dim] == -1} << dim;
    form.joined |= uint64_t{follows && strides[dim] == strides[dim - 1] * sizes[dim - 1]} << dim;
  }
  int first = 0;
  while (first < task.row_rank && strides[first] == 0) ++first;
  const int64_t shared = task.count(0, first);
  form.unit = first == task.row_rank ? run : std::gcd(shared, run);
  if (form.unit == run || form.unit != shared || operand.spacing(first) != 1) return form;
  // An iota with packets is known to ascend.
  if (operand.is_iota() && form.is_reversed()) return form;

  int end = first + 1;
  while (end < task.row_rank && form.joined >> end & 1) ++end;
  if (end != task.row_rank && task.count(0, end) % run != 0) return form;
  const int64_t alignment =
      std::accumulate(strides.begin() + end, strides.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  form.packet =
      operand.is_iota() ? 1 : packet_of(operand, run / form.unit, alignment, form.is_reversed());
  return form;
}

int64_t adjacent_rows(const Task& task, const Operand& operand) {
  int64_t count = 1;
  for (int dim = task.row_rank; dim < task.rank() && operand.spacing(dim) == count; ++dim)
    count *= task.sizes[dim];
  return count;
}

bool has_columns_in_packets(const Task& task, const Operand& operand, int rows) {
  const int down = task.row_rank, bytes = rows * size_of(operand.dtype);
  bool does = operand.role == Role::kMemory && operand.spacing(0) > 1 &&
              operand.strides[down] == 1 && bytes >= 4 && task.sizes[down] % rows == 0 &&
              operand.address.alignment() >= std::min(bytes, kPacketBytes);
  for (int dim = 0; dim < task.rank(); ++dim)
    does &= dim == down || operand.strides[dim] % rows == 0;
  return does;
}

bool moves_in_packets(const Task& task, const Operand& operand, int run) {
  const Form form = form_of(task, operand, run);
  return form.unit == run || form.packet == longest_packet(operand, run / form.unit);
}

}  // namespace elemwise::cuda
