"""Hooks our ops into Inductor, AOTAutograd and the ONNX exporter, through their private APIs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch


def inductor_uses_cuda_graphs() -> bool:
    from torch._inductor import config

    return config.triton.cudagraphs


def inductor_misreads_dtypes() -> bool:
    """A package from AOTInductor 2.11 hands an op int16 for int8, and so on. 2.14 is right."""
    from torch._inductor.virtualized import V

    return torch.__version__ < "2.14" and V.aot_compilation is True


class _Quoted(str):
    """A text that stays on one line when a node is printed, as Inductor does in its comments."""

    def _custom_fx_repr_fn(self) -> str:
        return repr(self)


def call_in_inductor(
    op: Any, is_read_at_launch: Callable[[torch.Tensor], bool], by_packet: bool
) -> None:
    """Inductor is to call the op itself, and to capture no graph where it reads such a tensor.

    With `by_packet`, its Python calls the op's packet, and so passes the dispatcher by.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False, override_decomp=True)
    fallback = lowering.lowerings[op]

    @functools.wraps(fallback)
    def lower(*args: Any, **kwargs: Any) -> Any:
        node = V.graph.current_node
        node.args = tuple([_Quoted(x) if isinstance(x, str) else x for x in node.args])
        values = [x.meta.get("val") for x in node.all_input_nodes]
        if any(isinstance(x, torch.Tensor) and is_read_at_launch(x) for x in values):
            graph = V.graph
            while hasattr(graph, "parent"):
                graph = graph.parent
            graph.disable_cudagraphs_reason = f"{op}, which reads a 0-dim CPU tensor at launch"
        count = len(V.graph.operations)
        results = fallback(*args, **kwargs)
        if by_packet and not V.graph.cpp_wrapper:
            name = f"torch.ops.{op.overloadpacket}"
            calls: list[Any] = V.graph.operations[count:]
            for call in calls:
                if getattr(call, "op_overload", None) is op:
                    call.python_kernel_name = name
        return results

    lowering.lowerings[op] = lower


def decompose_in_inductor(op: Any, function: Callable[..., Any]) -> None:
    """`function` may return NotImplemented, and the op then stays in the graph."""
    from torch._inductor import decomposition

    decomposition.decompositions[op] = function
    decomposition.fast_random_decomps()[op] = function  # a cached copy


def extend_cache_keys(suffix_for: Callable[[torch.fx.GraphModule], str]) -> None:
    """Appends to the key under which torch.compile keeps what it has made of a captured graph."""
    from torch._functorch._aot_autograd import autograd_cache

    key_of = autograd_cache.autograd_cache_key

    def extended_key_of(module: Any, *args: Any, **kwargs: Any) -> tuple[str, list[str]]:
        key, notes = key_of(module, *args, **kwargs)
        return key + suffix_for(getattr(module, "gm", module)), notes

    autograd_cache.autograd_cache_key = extended_key_of  # type: ignore[assignment]


def partition_by_min_cut(joint: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """Splits a joint graph so that the backward half computes pointwise work again."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(joint, inputs, **options)


def forbid_recomputing(node: torch.fx.Node) -> None:
    """Makes the partitioner save a node that the backward pass needs, unless it is marked."""
    from torch.utils.checkpoint import CheckpointPolicy

    node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def compile_forward_and_backward(
    module: torch.fx.GraphModule,
    inputs: Any,
    compile_graph: Callable[[Any], Any],
    decompositions: Any,
    partition: Callable[..., Any],
) -> Callable[..., Any]:
    """Hands `compile_graph` the ATen graphs of a graph that Dynamo has captured.

    It gives a function that takes the graph's inputs as one list, which it may empty.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config

    def compile_boxed(graph: torch.fx.GraphModule, _: Any) -> Any:
        boxed: Any = functools.partial(compile_graph(graph))
        boxed._boxed_call = True
        return boxed

    compiler = aot_autograd(
        fw_compiler=compile_boxed,
        partition_fn=partition,
        keep_inference_input_mutations=True,
        decompositions=decompositions,
    )
    # By default the backward pass is traced under the forward's autocast, which would take the
    # gradients of a part that turns autocast off in halves. Eager code runs it outside.
    is_default = config.backward_pass_autocast == "same_as_forward"
    with config.patch({"backward_pass_autocast": "off"} if is_default else {}):
        return compiler(module, inputs)


@contextlib.contextmanager
def onnx_exporter_with(types: dict[torch.dtype, Any], ir_version: int) -> Iterator[None]:
    """Meanwhile it knows more dtypes, and its files have at least this version of ONNX's format."""
    from unittest import mock

    from torch.onnx._internal.exporter import _constants, _core

    version = max(ir_version, _constants.ONNX_IR_VERSION)
    with (
        mock.patch.dict(_core._TORCH_DTYPE_TO_ONNX, types),
        mock.patch.object(_constants, "ONNX_IR_VERSION", version),
    ):
        yield
