// What the calls from Python tell te.profile and torch.profiler, and ask te.disabled.
#pragma once

#include "python/bindings.h"
#include "torch/profile.h"

namespace elemwise {

// Whether a te.disabled block covers this call. It needs the GIL, and may throw inside a block.
bool fusion_is_disabled();

// Is held around one call of a fused function, or several that run together. `label` is a Label of
// _fusion/labels.py.
class CallScope {
 public:
  explicit CallScope(PyObject* label, int64_t calls = 1);

 private:
  const LabelScope scope_;
};

// Tells the profiles that a function has run as plain Python. `reason` is a str.
void note_plain_call(PyObject* label, PyObject* reason);

// Gives the label for a run of one of our ops that is no part of a labelled call: that of the
// graph's node which calls it, or else the op's own. It gives null if there is no need for one.
const Label* label_for_run(std::string_view op);

}  // namespace elemwise
