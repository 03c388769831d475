// Stand-ins are the tensors without memory that a fused function gets for what it computes.
#pragma once

#include "python/bindings.h"

namespace elemwise {

// Makes a stand-in with no dimensions.
py::object new_stand_in(c10::ScalarType dtype, c10::Device device);

bool is_stand_in(PyObject* object);

}  // namespace elemwise
