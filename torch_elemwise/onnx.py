"""Export to ONNX, in standard ops only."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from torch_elemwise._export.files import staged as _staged
from torch_elemwise._ops.calls import OVERLOADS as _OVERLOADS

try:
    import onnxscript as _onnxscript  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"torch_elemwise.onnx needs {error.name}, which is not installed: "
        "pip install onnx onnxscript"
    ) from error

from torch_elemwise._export.onnx import translation as _translation

__all__ = ["export", "translation_table"]

_DEFAULT_OPSET = 20


def translation_table(opset_version: int = _DEFAULT_OPSET) -> dict[Any, Callable[..., Any]]:
    """The ``custom_translation_table`` for a ``torch.onnx.export`` call with this opset."""
    table = {op: _translation.translation(name, opset_version) for name, op in _OVERLOADS.items()}
    return table | {torch.ops.aten.scalar_tensor.default: _translation.scalar_tensor}


def export(
    model: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    **options: Any,
) -> "torch.onnx.ONNXProgram":
    """Write a model that uses our ops to an ONNX file. Takes ``torch.onnx.export``'s keywords.

    If it fails, existing files stay as they were.
    """
    if not options.pop("dynamo", True):
        raise ValueError(
            "torch_elemwise.onnx.export cannot take dynamo=False: the TorchScript exporter has no "
            "translations of our ops"
        )
    opset_version = options.pop("opset_version", None) or _DEFAULT_OPSET
    table = translation_table(opset_version) | (options.pop("custom_translation_table", None) or {})
    with _staged(path) as draft:
        program = torch.onnx.export(
            model,
            args,
            draft,
            dynamo=True,
            opset_version=opset_version,
            custom_translation_table=table,
            **options,
        )
    assert program is not None
    return program
