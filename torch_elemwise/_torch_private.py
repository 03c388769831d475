"""Every use of a private torch API from Python. tests/test_torch_private.py covers each."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])


def route_packet(name: str, function: Callable[..., object]) -> None:
    """Make ``torch.ops.elemwise.<name>(...)`` call ``function``; ``.default`` is not affected.

    The schemas take only tensors, and this is how the call accepts numbers. An overload for each
    mix of tensors and numbers would cost microseconds for each one tried.
    """
    getattr(torch.ops.elemwise, name)._op = function


def name_if_ours(function: object) -> str | None:
    """The op's name, for ``torch.ops.elemwise.<name>`` and for its overload."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if not isinstance(function, torch._ops.OpOverloadPacket):
        return None
    namespace, _, name = function._qualified_op_name.partition("::")
    return name if namespace == "elemwise" else None


def constant_under_dynamo(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the seconds of importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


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


def known_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal, as far as that shows without a guard."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(a == b)


def assumed(condition: Any) -> bool:
    """A condition on sizes. It is guarded on if it can be, and false if it depends on data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def decompose_in_inductor(op: Any, function: Callable[..., Any]) -> None:
    """`function` may return NotImplemented, and Inductor then calls the op itself."""
    from torch._inductor import decomposition

    decomposition.decompositions[op] = function
    decomposition.fast_random_decomps()[op] = function  # a cached copy


def handle_dtensors(op: Any, handler: Callable[..., Any]) -> None:
    """Unlike register_sharding, this can give each rank arguments of its own."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher._custom_op_handlers[op] = handler


def replicates_implicitly() -> bool:
    from torch.distributed.tensor import DTensor

    return bool(DTensor._op_dispatcher._allow_implicit_replication)


def offset_of_part(shape: Any, mesh: Any, placements: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)[1]


def require(condition: Any, message: str) -> None:
    """Raises now, or at run time if the condition depends on data."""
    torch._check(condition, lambda: message)
