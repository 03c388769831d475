"""Export to ONNX, in standard ops only."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from torch_elemwise._export.files import staged as _staged
from torch_elemwise._export.originals import with_original_graphs as _with_original_graphs

try:
    import onnxscript as _onnxscript  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"torch_elemwise.onnx needs {error.name}, which is not installed: "
        "pip install onnx onnxscript"
    ) from error

from torch_elemwise._export.onnx import tables as _tables

__all__ = ["export", "translation_table"]

_DEFAULT_OPSET = 20


def translation_table(opset_version: int = _DEFAULT_OPSET) -> dict[Any, Callable[..., Any]]:
    """Give the ``custom_translation_table`` for your own call of ``torch.onnx.export``."""
    return _tables.table(opset_version, weights={})


def export(
    model: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    **options: Any,
) -> "torch.onnx.ONNXProgram":
    """Write a model that uses our ops to an ONNX file, and return the ``ONNXProgram``.

    ``model`` is a module or an exported program, and ``args`` are example inputs. The options are
    the keywords of ``torch.onnx.export``. If it fails, existing files stay as they were.
    """
    if not options.pop("dynamo", True):
        raise ValueError(
            "torch_elemwise.onnx.export cannot take dynamo=False: the TorchScript exporter has no "
            "translations of our ops"
        )
    chosen = options.pop("opset_version", None)
    own = options.pop("custom_translation_table", None) or {}

    def written(opset_version: int, weights: dict[str, torch.Tensor] | None) -> Any:
        table = _tables.table(opset_version, weights) | own
        with _staged(path) as draft, _tables.dtypes_known(opset_version):
            return torch.onnx.export(
                model,
                args,
                draft,
                dynamo=True,
                opset_version=opset_version,
                custom_translation_table=table,
                **options,
            )

    with _with_original_graphs(model) as model:
        try:
            return written(chosen or _DEFAULT_OPSET, None)
        except torch.onnx.OnnxExporterError as error:
            if not _tables.needs_weights(error):
                raise
        needed, weights = _tables.needs_of(model, args, options.get("kwargs"))
        return written(chosen or needed, weights)
