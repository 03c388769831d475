"""The public functions, the way to their kernels, and their results for fake tensors."""

from torch_elemwise._ir import statements  # noqa: F401  (it completes the op table)
from torch_elemwise._ir.table import OPS
from torch_elemwise._ops import elementwise, functions, quantized, triangle

_defined = vars(elementwise) | vars(functions) | vars(triangle) | vars(quantized)
_defined |= quantized.QUANTIZED_FORMS
FUNCTIONS = {name: _defined[name] for name in OPS}
