"""The two ways in to the pass."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from torch_elemwise._export.originals import inherit_graph, remember_graph
from torch_elemwise._optimize.capture import own_module
from torch_elemwise._optimize.direct import call_directly
from torch_elemwise._optimize.freezing.freeze import freeze_weights
from torch_elemwise._optimize.freezing.weights import is_frozen
from torch_elemwise._optimize.lower import lower
from torch_elemwise._optimize.nodes import is_quantization, op_name
from torch_elemwise._optimize.report import Report
from torch_elemwise._optimize.rewrite import rewrite
from torch_elemwise._optimize.saved import partition
from torch_elemwise._optimize.simplify import remove_idle_nodes
from torch_elemwise._optimize.splits import DECOMPOSITIONS, split_nodes
from torch_elemwise._optimize.translate import PER_CHANNEL, PER_TENSOR
from torch_elemwise._runtime import torch_compilers


def optimize(
    exported: ExportedProgram | GraphModule, *, freeze: bool = False
) -> tuple[GraphModule, Report]:
    """Fuse the ops of an exported model.

    Chains of elementwise ops, reductions and views are fused, and PT2E's quantize and dequantize
    nodes become our quantized ops. Everything else stays PyTorch's.

    :param exported: The result of ``torch.export.export``, or a ``GraphModule`` from its
        ``module()``, from ``convert_pt2e`` or from this function. It is not changed.
    :param freeze: If true, the weights count as constants, for inference. Batch norms and constant
        subgraphs are then folded, weights are packed, and PT2E's layers run in int8.
    :returns: A module that shares the parameters of ``exported``, and a report. Print the report to
        see what was fused, and what was left alone and why.
    """
    module, report = own_module(exported), Report()
    quantizers = {op_name(node) for node in module.graph.nodes if is_quantization(node)}
    is_exportable = quantizers <= {*PER_CHANNEL, *PER_TENSOR}  # the exporter knows no others
    if not inherit_graph(module, exported) and quantizers and is_exportable:
        remember_graph(module)
    if freeze and not is_frozen(module):
        remove_idle_nodes(module.graph)
        freeze_weights(module, report)
    split_nodes(module.graph)
    rewrite(module, report)
    call_directly(module)
    return module, report


@functools.cache
def _warn_once_of(setting: str) -> None:
    warnings.warn(f'torch.compile(backend="elemwise") ignores {setting}', stacklevel=2)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """``torch.compile(model, backend="elemwise")``, through the package's entry point."""
    if mode not in (None, "default"):
        _warn_once_of(f"mode={mode!r}")
    for name in options or ():
        _warn_once_of(f"the option {name!r}")

    def compile_graph(graph: GraphModule) -> Callable[[list[Any]], Any]:
        rewrite(graph, Report(), is_final=True)
        return lower(graph)

    return torch_compilers.compile_forward_and_backward(
        module, example_inputs, compile_graph, DECOMPOSITIONS, partition
    )
