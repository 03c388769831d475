#include "cpu/copy_job.h"

#include <ostream>

#include "cpu/invoke.h"
#include "cpu/program_job.h"

namespace elemwise::cpu {
namespace {

// So few elements are copied one by one in less time than it takes to plan tiles.
constexpr int64_t kFewElements = 1024;

const Node& source_of(const Program& program, int output) {
  return program.nodes[program.nodes[program.outputs[output]].args[0]];
}

const int64_t* strides_of(const Node& source, const Loop& loop) {
  static constexpr int64_t kOfAConstant[kMaxRank] = {};
  return source.kind == Node::Kind::kInput ? loop.operands[source.operand].strides : kOfAConstant;
}

// Says whether an output has less than a cache line here and there, as an edge of an image has.
bool is_thin(const Loop& loop, const int64_t* strides) {
  constexpr int64_t kLine = 64;
  return strides[0] >= kLine ||
         (loop.rank > 1 && loop.sizes[0] * strides[0] < kLine && strides[1] >= 2 * kLine);
}

// A bool may hold any byte, which a copy makes 0 or 1. An output that replaces an input could spoil
// a later copy.
bool only_copies(const Program& program, const Loop& loop) {
  const int outputs = program.outputs.size();
  for (int i = 0; i < outputs; ++i) {
    const Node &step = program.nodes[program.outputs[i]], &source = source_of(program, i);
    if (step.op != Op::cast || source.is_step() || source.is_iota || source.dtype != step.dtype ||
        step.dtype == DType::kBool ||
        (step.type != step.dtype && step.type != compute_type(step.dtype)))
      return false;
    for (int input = outputs; input < loop.operand_count; ++input) {
      if (loop.operands[input].data == loop.operands[i].data) return false;
    }
  }
  return true;
}

}  // namespace

bool CopyJob::suits(const Program& program, const Loop& loop) {
  if (loop.row_rank != 0 || program.summed != 0 || !only_copies(program, loop)) return false;
  const int64_t count = loop.element_count();
  if (count <= kFewElements) return true;
  bool are_thin = true, are_contiguous = true, has_flip = false;
  for (int i = 0; i < int(program.outputs.size()); ++i) {
    const Node& source = source_of(program, i);
    const int64_t size = size_of(source.dtype), *const from = strides_of(source, loop);
    are_thin &= is_thin(loop, loop.operands[i].strides);
    are_contiguous &= loop.operands[i].strides[0] == size && std::abs(from[0]) <= size;
    has_flip |= from[0] < 0 || (loop.rank > 1 && from[1] < 0);
  }
  // Tiles stream long rows faster, but would first gather short ones that are flipped.
  return are_thin || (are_contiguous &&
                      (count <= kFewestForAThread || (has_flip && loop.sizes[0] < kMaxBlock)));
}

// It is the outermost that divides about evenly, or else the longest.
int CopyJob::divided_dim() const {
  constexpr int64_t kLongEnough = 32;
  int best = loop_.rank - 1;
  for (int dim = best - 1; dim >= 0 && loop_.sizes[best] < kLongEnough; --dim)
    best = loop_.sizes[dim] > loop_.sizes[best] ? dim : best;
  return best;
}

int64_t CopyJob::grain() const {
  return ceil_div(grain_elements(0), loop_.element_count() / task_count());
}

bool CopyJob::run(int64_t begin, int64_t end) const {
  const int dim = divided_dim();
  int64_t sizes[kMaxRank];
  std::copy_n(loop_.sizes, loop_.rank, sizes);
  sizes[dim] = end - begin;
  for (int i = 0; i < int(program_.outputs.size()); ++i) {
    const Node& source = source_of(program_, i);
    uint64_t element = source.element;
    const Strided& to = loop_.operands[i];
    char* const from = source.kind == Node::Kind::kInput ? loop_.operands[source.operand].data
                                                         : reinterpret_cast<char*>(&element);
    const int64_t* const strides = strides_of(source, loop_);
    copy_box(copy_kernel(kernels_, source.dtype), source.dtype, loop_.rank, sizes,
             to.data + begin * to.strides[dim], to.strides, from + begin * strides[dim], strides);
  }
  return true;
}

void CopyJob::print(std::ostream& out) const {
  out << "plain copies for " << kernels_.name << "\n";
}

}  // namespace elemwise::cpu
