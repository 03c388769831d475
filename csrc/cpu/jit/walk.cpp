#include "cpu/jit/walk.h"

#include "ir/iota.h"

namespace elemwise::cpu::jit {
namespace {

class Joiner {
 public:
  Joiner(const Batch& batch, const std::vector<Place>& places) : batch_(batch), places_(places) {}

  Walk walk;

  void add_unit_dimension() {
    walk.dims[walk.rank] = -1;
    walk.sizes[walk.rank] = walk.last_sizes[walk.rank] = 1;
    ++walk.rank;
    is_open_ = false;
  }

  void add(int dim) {
    if (!continues(dim)) {
      add_unit_dimension();
      walk.dims[walk.rank - 1] = dim;
    }
    join(dim);
  }

  void join(int dim) {
    walk.sizes[walk.rank - 1] *= batch_.sizes[dim];
    walk.last_sizes[walk.rank - 1] *= dim == batch_.dim ? batch_.last_extent : batch_.sizes[dim];
    // Its size differs in the last batch, so nothing can continue it.
    is_open_ = dim != batch_.dim;
  }

  void close() { is_open_ = false; }

  Walk finished() {
    while (walk.rank < 2) add_unit_dimension();
    return walk;
  }

 private:
  bool continues(int dim) const {
    if (!is_open_) return false;
    const int last = walk.rank - 1;
    for (size_t i = 0; i < places_.size(); ++i) {
      const Place& place = places_[i];
      int64_t bytes = place.strides[walk.dims[last]] * walk.sizes[last];
      if (last == 0 && walk.columns[i] == Columns::kDoubled)
        bytes = place.element_size * walk.sizes[0] / 2;
      if (last == 0 && walk.columns[i] == Columns::kParity) bytes = 0;
      if (place.strides[dim] != bytes) return false;
    }
    return true;
  }

  const Batch& batch_;
  const std::vector<Place>& places_;
  bool is_open_ = false;
};

// Gives the layout along the dimension `pair`, of size 2, and the `next` together.
std::optional<Columns> columns_of_pairs(const Loop& loop, const Place& place, int pair, int next) {
  const int64_t within = place.strides[pair], between = place.strides[next],
                size = place.element_size;
  if (within == 0 && between == 0) return Columns::kRepeated;
  if (within == size && between == 2 * size) return Columns::kDense;
  if (within == -size && between == -2 * size) return Columns::kReversed;
  if (within == 0 && between == size && !place.is_iota) return Columns::kDoubled;
  if (place.is_iota && within == size && loop.varying_dims(place.operand) == 1u << pair &&
      reinterpret_cast<intptr_t>(loop.operands[place.operand].data) == kIotaOrigin)
    return Columns::kParity;
  return std::nullopt;
}

std::optional<Columns> columns_of(const Place& place, int dim) {
  if (place.strides[dim] == 0) return Columns::kRepeated;
  if (place.strides[dim] == place.element_size) return Columns::kDense;
  if (place.strides[dim] == -place.element_size) return Columns::kReversed;
  return std::nullopt;
}

}  // namespace

std::optional<Walk> find_walk(const Loop& loop, const Batch& batch,
                              const std::vector<Place>& places, Dims dims, Dims columns) {
  SmallVector<int, kMostBatchRank> order;
  for (int dim : batch.order) {
    if (dims >> dim & 1) order.push_back(dim);
  }
  if (order.size() == 0) return std::nullopt;
  const auto is_column = [&](int dim) { return columns == 0 || columns >> dim & 1; };
  const bool has_pairs = order.size() > 1 && batch.sizes[order[0]] == 2 && order[0] != batch.dim &&
                         is_column(order[1]);
  Joiner joiner(batch, places);
  for (const Place& place : places) {
    const std::optional<Columns> found =
        has_pairs ? columns_of_pairs(loop, place, order[0], order[1]) : columns_of(place, order[0]);
    if (!found) return std::nullopt;
    joiner.walk.columns.push_back(*found);
  }
  for (size_t i = 0; i < order.size(); ++i) {
    if (i != 0 && is_column(order[i]) != is_column(order[i - 1])) joiner.close();
    i == 1 && has_pairs ? joiner.join(order[i]) : joiner.add(order[i]);
  }
  if (columns != 0 && joiner.walk.sizes[0] != batch.count(columns)) return std::nullopt;
  return joiner.finished();
}

Walk walk_by_elements(const Batch& batch, const std::vector<Place>& places, Dims dims) {
  Joiner joiner(batch, places);
  for (size_t i = 0; i < places.size(); ++i) joiner.walk.columns.push_back(Columns::kRepeated);
  joiner.add_unit_dimension();
  for (int dim : batch.order) {
    if (dims >> dim & 1) joiner.add(dim);
  }
  return joiner.finished();
}

}  // namespace elemwise::cpu::jit
