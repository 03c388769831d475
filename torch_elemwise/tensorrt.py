"""Export to TensorRT. Importing this registers converters for our ops with torch-tensorrt."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from torch_elemwise._export.files import staged as _staged
from torch_elemwise._export.tensorrt.report import tensorrt_support as _tensorrt_support

try:
    import torch_tensorrt as _torch_tensorrt
except ModuleNotFoundError as error:
    raise ImportError(
        f"torch_elemwise.tensorrt needs {error.name}, which is not installed: "
        "pip install torch-tensorrt (or, for RTX GPUs, pip install torch-tensorrt-rtx)"
    ) from error
except RuntimeError as error:
    raise ImportError(
        f"torch-tensorrt failed to start: {error}\nWith no GPU, use torch_elemwise.onnx.export and "
        "build the file with TensorRT-RTX."
    ) from error

from torch_elemwise._export.tensorrt import converters as _converters
from torch_elemwise._export.tensorrt import frontend as _frontend

__all__ = ["compile", "export_engine"]

_converters.register()


def compile(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any],
    *,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> torch.fx.GraphModule:
    """Give a module that runs the model in TensorRT, and warn of any nodes that stay in PyTorch.

    :param model: A module or an exported program.
    :param args: Example inputs, each a tensor or a ``torch_tensorrt.Input``.
    :param dynamic_shapes: The sizes that may vary, as ``torch.export.export`` takes them.
    :param settings: Keywords of ``torch_tensorrt.dynamo.compile``. ``min_block_size`` defaults to
        1.
    """
    exported = _frontend.exported_program(model, args, dynamic_shapes, settings)
    compiled = _torch_tensorrt.dynamo.compile(exported, args, **{"min_block_size": 1, **settings})
    if left := _frontend.left_in_pytorch(compiled):
        warnings.warn(f"These nodes stay in PyTorch:{_frontend.indented(left)}", stacklevel=2)
    return compiled


def export_engine(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> None:
    """Write the whole model to ``path``, as one serialized TensorRT engine.

    The other arguments are those of ``compile``. It raises if any node does not convert. If it
    fails, an existing file stays as it was.
    """
    with _staged(path) as draft:
        exported = _frontend.exported_program(model, args, dynamic_shapes, settings)
        if refused := [node for node in _tensorrt_support(exported).nodes if not node.converted]:
            raise RuntimeError(
                "An engine must hold the whole model, but these nodes would stay in PyTorch:"
                f"{_frontend.indented(refused)}"
            )
        args, kwargs = _frontend.with_ranges(exported, args, settings.pop("kwarg_inputs", None))
        try:
            engine = _torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
                exported, args, kwarg_inputs=kwargs, **settings
            )
        except _torch_tensorrt.dynamo.conversion.UnsupportedOperatorException as error:
            # Its own message is the whole module, and only its cause names the op.
            raise RuntimeError(f"An engine must hold the whole model. {error.__cause__}") from error
        draft.write_bytes(engine)
