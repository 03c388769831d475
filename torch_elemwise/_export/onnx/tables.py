"""Tables of translations, and what a model with block formats needs for its own.

The exporter shows a translation no values of weights, and fixes the opset before it traces. So the
first op of a block format stops an export, which starts again once both have been found.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from onnxscript import ir
from torch import Tensor
from torch.export import ExportedProgram

from torch_elemwise._execute import block_ops
from torch_elemwise._export.onnx import dynamic, translation
from torch_elemwise._export.onnx.graph import OPSET_OF_BLOCKS, OPSET_OF_DTYPE
from torch_elemwise._export.weights import weights_of
from torch_elemwise._ops.calls import OVERLOADS
from torch_elemwise._runtime.torch_compilers import onnx_exporter_with
from torch_elemwise._runtime.torch_private import map_leaves


class _NeedsWeights(Exception):
    pass


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _NeedsWeights


def table(
    opset_version: int, weights: Mapping[str, Tensor] | None
) -> dict[Any, Callable[..., Any]]:
    """If `weights` is None, an op of a block format raises what `needs_weights` knows."""
    found = {op: translation.translation(name, opset_version) for name, op in OVERLOADS.items()}
    for name, op in block_ops.OVERLOADS.items():
        found[op] = (
            _stop
            if weights is None
            else translation.block_translation(name, opset_version, weights)
        )
    found[torch.ops.aten.scalar_tensor.default] = translation.scalar_tensor
    found[torch.ops.aten.linear.default] = dynamic.linear
    found[torch.ops.aten.layer_norm.default] = translation.layer_norm
    # A frozen layer shows these, which exist only once PT2E has been imported.
    if hasattr(pt2e := torch.ops.quantized_decomposed, "dequantize_per_tensor"):
        found[pt2e.dequantize_per_tensor.tensor] = translation.dequantize_per_tensor
        found[pt2e.dequantize_per_channel.default] = translation.dequantize_per_channel
    return found


def dtypes_known(opset_version: int) -> AbstractContextManager[None]:
    """The exporter lacks E8M0, and writes a version of the file format that has no E2M1."""
    ir_version = 12 if opset_version >= 24 else 11 if opset_version == 23 else 0
    return onnx_exporter_with({torch.float8_e8m0fnu: ir.DataType.FLOAT8E8M0}, ir_version)


def needs_weights(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, _NeedsWeights) or needs_weights(error.__cause__)
    )


def needs_of(model: Any, args: Any, kwargs: Any) -> tuple[int, dict[str, Tensor]]:
    """The least opset with blocks and with the dtypes that the model passes on, and its weights."""
    if not isinstance(model, ExportedProgram):
        model = torch.export.export(model, tuple(args), kwargs)
    model = model.run_decompositions({})  # which shows the buffers that change
    weights, examples = weights_of(model), list[Any]()
    for node in model.graph.nodes:
        is_absorbed = all(user.target in block_ops.OVERLOADS.values() for user in node.users)
        if not (node.name in weights and is_absorbed):
            map_leaves(examples.append, node.meta.get("val"))
    dtypes = {x.dtype for x in examples if isinstance(x, Tensor)}
    opsets = [opset for dtype, opset in OPSET_OF_DTYPE.items() if dtype in dtypes]
    return max(opset.version for opset in (OPSET_OF_BLOCKS, *opsets)), weights
