#include "cuda/recipe.h"

#include "cuda/forms.h"

namespace elemwise::cuda {
namespace {

// Whether a node may be one of the masks and shifts with which a kernel takes pairs out of bytes.
bool may_split_bytes(const Program& program, const Node& node) {
  return node.kind == Node::Kind::kConstant && size_of(node.dtype) == 1 && program.has_iota();
}

bool is_marked(const std::vector<bool>& marks, size_t id) { return id < marks.size() && marks[id]; }

// Appends a program to a key, with the values of the constants for which `is_fixed(id)`.
template <class Test>
void append_code(std::string& key, const Program& program, Test is_fixed) {
  append_steps(key, program);
  for (size_t id = 0; id < program.nodes.size(); ++id) {
    if (program.nodes[id].kind != Node::Kind::kConstant) continue;
    key += is_fixed(id);
    if (is_fixed(id)) append_bytes(key, &program.nodes[id].element, 1);
  }
}

}  // namespace

Recipe::Recipe(const Stage& stage, bool is_batched)
    : algorithm(stage.task.algorithm),
      program(stage.task.program),
      tiling(stage.layout.tiling),
      guard(stage.task.guard),
      is_batched(is_batched) {
  for (const Operand* operand : stage.task.operands()) {
    dtypes.push_back(operand->dtype);
    Form& form = forms.emplace_back();
    if (!stage.layout.is_general) form = form_of(stage.task, *operand, tiling.run);
    // These kernels are to serve many calls, wherever their iotas start.
    if (operand->is_iota() && (stage.layout.is_general || is_batched)) form.role = Role::kIota;
  }
  if (guard >= 0) forms[program.outputs.size()].is_guarded = true;
  for (const Node& node : program.nodes) {
    is_fixed.push_back((tiling.fixed_sizes[0] == 2 && may_split_bytes(program, node)) ||
                       (node.kind == Node::Kind::kConstant && !stage.layout.is_general &&
                        is_marked(stage.task.shifts_and_masks, node.operand)));
  }
}

std::string Recipe::key() const {
  std::string key;
  append_code(key, program, [&](NodeId id) -> bool { return is_fixed[id]; });
  append_bytes(key, &algorithm, 1);
  append_bytes(key, &guard, 1);
  key += is_batched;
  append_bytes(key, &tiling, 1);
  append_bytes(key, forms.data(), forms.size());
  append_bytes(key, dtypes.data(), dtypes.size());
  return key;
}

std::string code_of(const Program& prepared) {
  const std::vector<bool> marks = shifts_and_masks_of(prepared);
  std::string code;
  append_code(code, prepared, [&](NodeId id) {
    return may_split_bytes(prepared, prepared.nodes[id]) || is_marked(marks, id);
  });
  return code;
}

void append_steps(std::string& key, const Program& program) {
  SmallVector<int32_t, 512> words;
  words.push_back(program.nodes.size());
  words.push_back(program.outputs.size());
  for (NodeId output : program.outputs) words.push_back(output);
  for (const Node& node : program.nodes) {
    const int32_t head = int(node.kind) | int(node.dtype) << 2;
    if (!node.is_step()) {
      const int operand = node.kind == Node::Kind::kInput ? node.operand : 0;
      words.push_back(head | node.is_iota << 6 | operand << 7);
      continue;
    }
    words.push_back(head | int(node.type) << 6 | int(node.op) << 10 | node.range.ties_away << 18 |
                    node.span << 19);
    for (int i = 0; i < node.arity(); ++i) words.push_back(node.args[i]);
    if (node.op != Op::quantize && node.op != Op::quantize_by) continue;
    words.push_back(node.range.min);
    words.push_back(node.range.max);
  }
  append_bytes(key, words.begin(), words.size());
}

}  // namespace elemwise::cuda
