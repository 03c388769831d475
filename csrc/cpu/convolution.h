// The convolutions of frozen models that have little work for each weight or pixel, in float32 and
// channels-last. A *pointwise* one has a window of one pixel, and so is a matrix product. In a
// *depthwise* one each channel has its own window of weights. A *stem*, which is the first layer of
// a model, has a stride and very few inputs.
#pragma once

#include "cpu/convolution_kernels.h"
#include "cpu/pool.h"

namespace elemwise::cpu {

// Both take the name of a KernelSet. The result must not overlap anything that is read.
void run(const Pointwise& job, const char* instruction_set, const Pool& pool);
void run(const Windowed& job, const char* instruction_set, const Pool& pool);

}  // namespace elemwise::cpu
