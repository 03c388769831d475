"""Fast, exact elementwise, triangle and quantized ops, also registered as torch.ops.elemwise."""

# Editors and type checkers read __init__.pyi, which the build writes from these names.
from torch_elemwise import optim as optim
from torch_elemwise._accelerate import entry as _entry
from torch_elemwise._accelerate.entry import accelerate
from torch_elemwise._execute.block_ops import (
    dequantize_blocks,
    fake_quantize_blocks,
    quantize_blocks,
)
from torch_elemwise._export.decompose import decompose
from torch_elemwise._export.tensorrt import report as _support
from torch_elemwise._export.tensorrt.report import tensorrt_support
from torch_elemwise._fusion.disabling import disabled
from torch_elemwise._fusion.function import fuse
from torch_elemwise._integration import pickles as _pickles
from torch_elemwise._integration import registration as _registration
from torch_elemwise._ops import FUNCTIONS as _FUNCTIONS
from torch_elemwise._ops.tensorrt_names import (
    ElementWiseOperation,
    elementwise_binary,
    floordiv,
    op_and,
    op_or,
    op_xor,
)
from torch_elemwise._optimize.entry import optimize
from torch_elemwise._optimize.report import Report as _Report
from torch_elemwise._profile.entry import profile
from torch_elemwise._runtime import jit as _jit
from torch_elemwise._runtime.extension import library_path
from torch_elemwise._training.cross_entropy import linear_cross_entropy

__version__ = "0.3.0"
__all__ = [
    "ElementWiseOperation",
    "accelerate",
    "decompose",
    "dequantize_blocks",
    "disabled",
    "elementwise_binary",
    "fake_quantize_blocks",
    "floordiv",
    "fuse",
    "library_path",
    "linear_cross_entropy",
    "op_and",
    "op_or",
    "op_xor",
    "optimize",
    "profile",
    "quantize_blocks",
    "tensorrt_support",
]

globals().update(_FUNCTIONS)
__all__ += _FUNCTIONS
_jit.enable()
_registration.register()
_pickles.publish(
    {name: globals()[name] for name in __all__},
    {
        "accelerate": [_entry.RoutedCall, _entry.Router],
        "optimize": [_Report],
        "tensorrt_support": [_support.SupportReport, _support.NodeSupport],
    },
)
