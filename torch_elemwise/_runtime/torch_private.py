"""The private torch APIs that Python uses, but for those of tracing. Each feature tests its own."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


def route_packet(name: str, function: Callable[..., object]) -> None:
    """Make ``torch.ops.elemwise.<name>(...)`` call ``function``; ``.default`` is not affected.

    The schemas take only tensors, and this is how the call accepts numbers. An overload for each
    mix of tensors and numbers would cost microseconds for each one tried.
    """
    getattr(torch.ops.elemwise, name)._op = function


def _name_in(namespace: str, function: object) -> str | None:
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if not isinstance(function, torch._ops.OpOverloadPacket):
        return None
    found, _, name = function._qualified_op_name.partition("::")
    return name if found == namespace else None


def name_if_ours(function: object) -> str | None:
    """The op's name, for ``torch.ops.elemwise.<name>`` and for its overload."""
    return _name_in("elemwise", function)


def name_if_aten(function: object) -> str | None:
    return _name_in("aten", function)


# An autograd function that works at one level of torch.func's transforms, as an ATen op's does.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction


# Whether a transform of torch.func is running.
transforms_are_active = torch._C._are_functorch_transforms_active


def apply(function: Any, *arguments: object) -> Any:
    """Applies a SingleLevelFunction."""
    if not transforms_are_active():
        return function.apply(*arguments)
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def outer_tangents_enabled() -> AbstractContextManager[None]:
    """A function's jvp runs with forward mode off, which would make jacfwd(jacfwd(f)) zero."""
    return forward_ad._set_fwd_grad_enabled(True)


def primal(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without its tangent at the current level, or itself if it has none."""
    unpacked = forward_ad.unpack_dual(tensor)
    return tensor if unpacked.tangent is None else unpacked.primal


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def hides_derivatives() -> bool:
    """Whether a tensor may have a derivative here, though it does not require a gradient."""
    return forward_ad._current_level >= 0 or transforms_are_active()


def first_partial(result: Any) -> float:
    """The derivative of an op on one element by the operand that needs one, without the engine."""
    with torch.no_grad():
        found = result.grad_fn(torch.ones_like(result))
    return next(x for x in (found if isinstance(found, tuple) else [found]) if x is not None).item()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Tensors are plain CPU ones in here, whichever modes and transforms the caller is under."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        yield


def without_wrappers(tensor: torch.Tensor) -> torch.Tensor:
    """Those of torch.func."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


any_requires_grad = torch._C._any_requires_grad
# The tensor that one is a view of for autograd, or None.
base_of = operator.attrgetter("_base")


def restore_version(tensor: torch.Tensor, version: int, views: Sequence[torch.Tensor]) -> None:
    """Lets whatever has saved a tensor read it after a change to its history alone.

    A view takes up its base's history when it is read at a new version, so the tensor's `views`
    are read before the version goes back, and after.
    """
    for view in views:
        _ = view.grad_fn
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
    for view in views:
        _ = view.grad_fn


def why_not_writable(tensor: torch.Tensor, is_recorded: bool) -> str | None:
    """What PyTorch would have against an in-place op, which autograd records or not."""
    layout = zip(tensor.shape, tensor.stride(), strict=True)
    if any(known_equal(stride, 0) and assumed(size > 1) for size, stride in layout):
        return "a tensor whose elements share memory"
    with unobserved():
        is_inference = tensor.is_inference()
    if is_inference and not torch.is_inference_mode_enabled():
        return "an inference tensor outside inference mode"
    base = tensor if tensor._base is None else tensor._base
    if is_recorded and base.requires_grad and base.is_leaf:
        return "a leaf tensor that requires a gradient, or to a view of one; use torch.no_grad()"
    is_special = is_recorded and base is not tensor and type(tensor) is torch.Tensor
    if is_special and torch._C._autograd._get_creation_meta(tensor).name != "DEFAULT":
        return "a view for which autograd cannot record a write"
    return None


def known_equal(a: Any, b: Any) -> bool:
    """Says whether two sizes are equal, as far as that shows without a guard of PyTorch's."""
    return is_known(a == b)


def is_known(condition: Any) -> bool:
    """Says whether a condition on sizes holds, as far as that shows without such a guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def assumed(condition: Any) -> bool:
    """A condition on sizes. It is guarded on if it can be, and false if it depends on data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def formula_of(size: Any) -> Any:
    """Gives the SymPy expression of one of PyTorch's symbolic sizes."""
    return size.node.expr


def traced_literal(tensor: torch.Tensor) -> bool | int | float | None:
    """The number from which the graph that is being traced made `tensor`, if it is a constant."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    slot = None if mode is None else get_proxy_slot(tensor, mode.tracer, None)
    if slot is None:
        return None
    node: Any = slot.proxy.node
    while node.target is torch.ops.aten.alias.default:  # checkpointing adds these
        node = node.args[0]
    is_box = node.target is torch.ops.aten.scalar_tensor.default
    return node.args[0] if is_box and isinstance(node.args[0], (bool, int, float)) else None


def inductor_uses_cuda_graphs() -> bool:
    from torch._inductor import config

    return config.triton.cudagraphs


def inductor_misreads_dtypes() -> bool:
    """A package from AOTInductor 2.11 hands an op int16 for int8, and so on. 2.14 is right."""
    from torch._inductor.virtualized import V

    return torch.__version__ < "2.14" and V.aot_compilation is True


def call_in_inductor(op: Any, is_read_at_launch: Callable[[torch.Tensor], bool]) -> None:
    """Inductor is to call the op itself, and to capture no graph where it reads such a tensor."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False, override_decomp=True)
    fallback = lowering.lowerings[op]

    @functools.wraps(fallback)
    def lower(*args: Any, **kwargs: Any) -> Any:
        values = [node.meta.get("val") for node in V.graph.current_node.all_input_nodes]
        if any(isinstance(x, torch.Tensor) and is_read_at_launch(x) for x in values):
            graph = V.graph
            while hasattr(graph, "parent"):
                graph = graph.parent
            graph.disable_cudagraphs_reason = f"{op}, which reads a 0-dim CPU tensor at launch"
        return fallback(*args, **kwargs)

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


def handle_dtensors(op: Any, handler: Callable[..., Any]) -> None:
    """Unlike register_sharding, this can give each rank arguments of its own."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher._custom_op_handlers[op] = handler


def replicates_implicitly() -> bool:
    from torch.distributed.tensor import DTensor

    return bool(DTensor._op_dispatcher._allow_implicit_replication)


def require(condition: Any, message: str) -> None:
    """Raises now, or at run time if the condition depends on data."""
    torch._check(condition, lambda: message)


def schema_of(target: object) -> Any:
    """None for anything but an overload of an op."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


builtins_of_functional = torch._C._nn
convert = torch.ops.aten._to_copy.default
unsafe_view = torch.ops.aten._unsafe_view.default
prelu_kernel = torch.ops.aten._prelu_kernel.default
prelu_kernel_backward = torch.ops.aten._prelu_kernel_backward.default
check_metadata = torch.ops.aten._assert_tensor_metadata.default


def checks_inputs(node: torch.fx.Node) -> bool:
    """Whether it is the call with which an exported module guards its inputs' shapes."""
    return node.op == "call_module" and node.target == "_guards_fn"


def sets_grad_mode(target: object) -> bool:
    return getattr(target, "__name__", "") == "wrap_with_set_grad_enabled"


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def example_number(value: Any) -> Any:
    """Gives a number's value for the example inputs, with no guard, or 1 if it depends on data."""
    if isinstance(value, (bool, int, float)):
        return value
    return value.node.pytype(1 if value.node.hint is None else value.node.hint)


def has_example(value: Any) -> bool:
    """Says whether a value is a number that does not depend on data."""
    if isinstance(value, (torch.SymBool, torch.SymInt, torch.SymFloat)):
        return value.node.hint is not None
    return isinstance(value, (bool, int, float))


def compute_formula(formula: Any, known: dict[Any, torch.fx.Node]) -> Any:
    """Adds the nodes that compute a formula from those of its symbols, and gives the last."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    symbols = {x: torch.fx.Proxy(known[x]) for x in formula.free_symbols}
    found = sympy_interp(PythonReferenceAnalysis, symbols, formula)
    return found.node if isinstance(found, torch.fx.Proxy) else found


def example_layout_of(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """Gives a tensor's shape and strides, with the example's value for each symbolic one."""
    return [*map(example_number, tensor.shape)], [*map(example_number, tensor.stride())]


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

    def compile_boxed(graph: torch.fx.GraphModule, _: Any) -> Any:
        boxed: Any = functools.partial(compile_graph(graph))
        boxed._boxed_call = True
        return boxed

    return aot_autograd(
        fw_compiler=compile_boxed,
        partition_fn=partition,
        keep_inference_input_mutations=True,
        decompositions=decompositions,
    )(module, inputs)


def real_tensors() -> AbstractContextManager[Any]:
    """Suspends the fake tensor mode under which torch.compile calls a back end."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Visits a call's arguments in the order of an exported graph's inputs."""
    from torch.utils._pytree import tree_map

    return tree_map(function, tree)


def autocasts(op: str, device: torch.device) -> bool:
    """Whether autocast is on for the device, and has a rule for ATen's op of this name."""
    key = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}.get(device.type)
    if key is None or not torch.is_autocast_enabled(device.type):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key)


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


def implementation_of(op: Any) -> Callable[..., Any]:
    """The one in other ops, of an op that has the same for every device."""
    keys = torch._C.DispatchKey
    key = keys.CompositeImplicitAutograd if is_composite(op) else keys.CompositeExplicitAutograd

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # or a mode would call the op anew
            return op._op_dk(key, *args, **kwargs)

    return call


class _CopyingCasts(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.to.dtype and args[1] == torch.float32:
            return torch.ops.aten._to_copy.default(args[0], dtype=torch.float32)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def keeping_casts_to_float32() -> Iterator[None]:
    """Makes a trace record such a cast even of a float32 tensor."""
    with torch._C._AutoDispatchBelowAutograd(), _CopyingCasts():  # above that, `to` is resolved
        yield


# The number of writes to a tensor that PyTorch has counted. It raises for an inference tensor.
version_of = operator.attrgetter("_version")


def entries_on_path(module: torch.nn.Module, path: str) -> list[tuple[dict[str, Any], str]]:
    """The dictionary and key that hold each part of a dotted name, as far as the parts exist."""
    entries = []
    for key in path.split("."):
        holders = module._modules, module._parameters, module._buffers, vars(module)
        holder: Any = next((x for x in holders if key in x), None)
        if holder is None:
            break
        entries.append((holder, key))
        module = holder[key]
    return entries


def after_deepcopy(module: torch.fx.GraphModule, hook: Callable[[Any], None]) -> None:
    """The hook gets each deep copy of the module, whose submodules are built anew."""
    module._register_deepcopy_hook(hook)


def run_deepcopy_hooks(module: torch.fx.GraphModule) -> None:
    """Tells the hooks of `after_deepcopy` that this module is a new copy."""
    for hook in module._deepcopy_hooks:
        hook(module)


def fake_mode_of(values: Sequence[Any]) -> Any:
    """Gives the mode of the first fake tensor among the values, or None."""
    from torch._subclasses import FakeTensor

    return next((x.fake_mode for x in values if isinstance(x, FakeTensor)), None)


@contextlib.contextmanager
def computing_examples(mode: Any) -> Iterator[None]:
    """Makes ops give a mode's fake tensors, even where they read a submodule's real ones."""
    from unittest import mock

    from torch._dispatch.python import enable_python_dispatcher

    with mode, mock.patch.object(mode, "allow_non_fake_inputs", True), enable_python_dispatcher():
        yield


def suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    """The memory format that a convolution sees in a tensor's strides, at the example's sizes."""
    from torch._prims_common import suggest_memory_format

    shape, strides = example_layout_of(tensor)
    return suggest_memory_format(torch.empty_strided(shape, strides, device="meta"))
