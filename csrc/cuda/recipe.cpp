#include "cuda/recipe.h"

#include "cuda/forms.h"

namespace elemwise::cuda {

Recipe::Recipe(const Stage& stage)
    : algorithm(stage.task.algorithm),
      program(stage.task.program),
      tiling(stage.layout.tiling),
      guard(stage.task.guard) {
  for (const Operand* operand : stage.task.operands()) {
    dtypes.push_back(operand->dtype);
    Form& form = forms.emplace_back();
    if (!stage.layout.is_general) {
      form = form_of(stage.task, *operand, tiling.run);
    } else if (operand->is_iota()) {
      form.role = Role::kIota;
    }
  }
  if (guard >= 0) forms[program.outputs.size()].is_guarded = true;
}

bool Recipe::is_fixed(const Node& node) const {
  return tiling.fixed_sizes[0] == 2 && may_be_fixed(program, node);
}

std::string Recipe::key() const {
  std::string key;
  append_steps(key, program);
  for (const Node& node : program.nodes) key += is_fixed(node) ? char(node.element) : 0;
  append_bytes(key, &algorithm, 1);
  append_bytes(key, &guard, 1);
  append_bytes(key, &tiling, 1);
  append_bytes(key, forms.data(), forms.size());
  append_bytes(key, dtypes.data(), dtypes.size());
  return key;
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
