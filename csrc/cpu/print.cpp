// The CPU's part of a printed plan: the kernels that a job has chosen, and its tiles.
#include "cpu/program_job.h"

namespace elemwise::cpu {
namespace {

void print_instruction(std::ostream& out, const Instruction& value, int index) {
  out << name_of(value.dtype) << " = ";
  if (value.kind == Node::Kind::kConstant)
    out << Number::load(&value.element, value.dtype).to_string();
  if (value.kind == Node::Kind::kInput) out << "operand " << value.operand;
  if (!value.is_step()) return;
  if (value.nth_result != 0) {
    out << "another result of v" << index - value.nth_result;
  } else {
    out << value.kernel_name;
    if (value.op != Op::cast) out << "(" << info(value.op).name << ")";
    out << " of";
    for (int i = 0; i < value.arity; ++i) out << " v" << value.args[i];
  }
  if (value.is_output())
    out << (value.is_summed ? ", summed" : ",") << " into operand " << value.operand;
}

}  // namespace

void ProgramJob::print(std::ostream& out) const {
  out << "kernels for " << kernels_.name << "\n";
  for (size_t i = 0; i < lowered_.instructions.size(); ++i) {
    const Instruction& value = lowered_.instructions[i];
    print_instruction(out << "  v" << i << ": ", value, i);
    const Placement place = schedule_ ? schedule_->placements[i] : Placement();
    if (place.buffered && value.operand >= 0) out << ", through a buffer";
    if (place.partner >= 0) out << ", interleaved with v" << place.partner;
    out << (place.buffered && place.is_cached ? ", kept for later tiles\n" : "\n");
  }
  if (!schedule_) return void(out << "no tiles\n");
  const Tiling& tiling = schedule_->tiling;
  out << (tiling.transposed     ? "transposed "
          : tiling.col_dims > 1 ? "flattened "
                                : "")
      << "tiles of ";
  out << tiling.row_extent << " by " << tiling.whole_cols(loop_) * tiling.col_extent << "\n";
}

}  // namespace elemwise::cpu
