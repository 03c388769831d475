"""Wraps torch's private APIs for ops, autograd and graphs. Each feature tests those it uses."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from torch_elemwise._runtime.torch_sizes import assumed, known_equal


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


def first_partial(result: Any, operand: torch.Tensor) -> float:
    """The derivative of an op on one element by the operand that needs one, without the engine."""
    if torch._C._current_graph_task_id() != -1:  # a node then computes only what that task needs
        return torch.autograd.grad(result, operand)[0].item()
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


def requires_grad_at_any_level(tensor: torch.Tensor) -> bool:
    """Under torch.func, `requires_grad` speaks only for the innermost transform."""
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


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


def handle_dtensors(op: Any, handler: Callable[..., Any]) -> None:
    """Unlike register_sharding, this can give each rank arguments of its own."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher._custom_op_handlers[op] = handler


def replicates_implicitly() -> bool:
    from torch.distributed.tensor import DTensor

    return bool(DTensor._op_dispatcher._allow_implicit_replication)


def schema_of(target: object) -> Any:
    """None for anything but an overload of an op."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


builtins_of_functional = torch._C._nn
convert = torch.ops.aten._to_copy.default
unsafe_view = torch.ops.aten._unsafe_view.default
pack_int4 = torch.ops.aten._convert_weight_to_int4pack_for_cpu.default
prelu_kernel = torch.ops.aten._prelu_kernel.default
prelu_kernel_backward = torch.ops.aten._prelu_kernel_backward.default
check_metadata = torch.ops.aten._assert_tensor_metadata.default
INPUT_CHECK = "_guards_fn"


def checks_inputs(node: torch.fx.Node) -> bool:
    """Whether it is the call with which an exported module guards its inputs' shapes."""
    return node.op == "call_module" and node.target == INPUT_CHECK


def is_exports(hook: object) -> bool:
    """Says whether a module's hook is one of those with which export checks a call's inputs."""
    return getattr(hook, "__module__", "") == "torch.export._unlift"


def takes_flat_inputs(module: torch.fx.GraphModule) -> bool:
    """Says whether an exported module's arguments are positional, and each is one graph input."""
    positions = tuple(range(len(module.graph.find_nodes(op="placeholder"))))
    structure = getattr(module, "_in_spec", None)
    return structure is not None and structure.unflatten(positions) == (positions, {})


def graph_with_signature_of(source: torch.fx.Graph) -> torch.fx.Graph:
    """Gives an empty graph whose code treats its arguments and its result as another's does."""
    graph = torch.fx.Graph()
    graph.set_codegen(source._codegen)
    return graph


def sets_grad_mode(target: object) -> bool:
    return getattr(target, "__name__", "") == "wrap_with_set_grad_enabled"


def is_composite(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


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


def implementation_of(op: Any) -> Callable[..., Any]:
    """The one in other ops, of an op that has the same for every device."""
    keys = torch._C.DispatchKey
    key = keys.CompositeImplicitAutograd if is_composite(op) else keys.CompositeExplicitAutograd

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # or a mode would call the op anew
            return op._op_dk(key, *args, **kwargs)

    return call


no_dispatch_modes = _disable_current_modes


class IdleMode(TorchDispatchMode):
    """A dispatch mode that runs each op as it is."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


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
    """The dictionary and key that hold each part of a dotted name, as far as the parts exist.

    The first part that is missing has the dictionary that a plain attribute would go to.
    """
    entries = []
    for key in path.split("."):
        holders = module._modules, module._parameters, module._buffers, vars(module)
        holder: Any = next((x for x in holders if key in x), vars(module))
        entries.append((holder, key))
        if key not in holder:
            break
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


# As a decorator it also covers each step of a generator, as torch.no_grad does.
DecoratorContextManager = torch.utils._contextlib._DecoratorContextManager


below_autograd = torch._C._AutoDispatchBelowAutograd
no_autocast = torch._C._DisableAutocast
# Whether the running backward pass leaves its graph for another.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def release_saved_tensors(ctx: Any) -> None:
    """Lets a backward function free what it has saved, unless the graph is kept."""
    ctx.maybe_clear_saved_tensors()


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    """Says whether a tensor is of a subclass that computes its own ops, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
