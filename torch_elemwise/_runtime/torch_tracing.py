"""The private torch APIs that tracing a function takes, in eager code and under Dynamo."""

import contextlib
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, _compile
from torch.autograd import forward_ad
from torch.utils import _device, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Where a module keeps what its __getattr__ finds, and the hooks that a call of it runs.
MODULE_STORES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)
# A call of a module runs its attribute OWN_CALL if it has one, and else the hooks and `forward`.
MODULE_CALL, MODULE_CALL_IMPL = torch.nn.Module.__call__, torch.nn.Module._call_impl
OWN_CALL = "_compiled_call_impl"
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
is_under_fx = torch.fx._symbolic_trace.is_fx_symbolic_tracing
is_under_jit = torch._C._is_tracing  # torch.jit.trace, which makes each size a tensor
no_torch_functions = torch._C.DisableTorchFunction
function_mode_is_on = torch._C._is_torch_function_mode_enabled
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
count_function_modes = torch._C._len_torch_function_stack
set_grad_enabled = torch._C._set_grad_enabled
assert_true = torch._assert
# The code of each function that a context manager of PyTorch's has decorated.
DECORATED_CODE = torch.no_grad()(lambda: None).__code__


def remove_function_mode(mode: Any) -> None:
    """Wherever on the stack it is, if at all: an interrupt may have left any state behind."""
    if count_function_modes():
        top = pop_function_mode()
        if top is not mode:
            remove_function_mode(mode)
            push_function_mode(top)


@contextlib.contextmanager
def without_default_device() -> Iterator[None]:
    """Sets aside the modes of `torch.set_default_device` and `with torch.device(...)`."""
    aside = []
    while count_function_modes() and isinstance(
        torch.overrides._get_current_function_mode(), _device.DeviceContext
    ):
        aside.append(pop_function_mode())
    try:
        yield
    finally:
        while aside:
            push_function_mode(aside.pop())


def call_before_dynamo_compiles(callback: Callable[[Any], None]) -> None:
    """Registers a callback if Dynamo has been imported. `torch.compiler.reset` forgets it."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler and callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def finish_interrupted_mode_switches(interrupt: BaseException) -> None:
    """PyTorch sets a mode aside in a generator, which would put it back when it is collected."""
    manager = contextlib._GeneratorContextManager
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_code in (manager.__enter__.__code__, manager.__exit__.__code__):
            frame.f_locals["self"].gen.close()


def sees_torch_functions(kind: Any) -> bool:
    return (
        kind is not Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl
    )


def has_own_torch_function(kind: Any) -> bool:
    stock = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return (
        sees_torch_functions(kind) and getattr(kind.__torch_function__, "__func__", 0) is not stock
    )


def is_ordinary(tensor: Any) -> bool:
    """Whether a factory gives a tensor of its kind here, as it does a fake one during export."""
    return type(tensor) in (Tensor, torch.nn.Parameter) or is_traced(tensor)


def is_traced(value: Any) -> bool:
    """Says whether a value is one of the tensors with which export and torch.compile trace."""
    return type(value).__module__.startswith("torch._subclasses")


@functools.lru_cache(maxsize=1024)
def _autograd_function_with(code: types.CodeType) -> str:
    pending: list[Any] = [torch.autograd.Function]
    while pending:
        kind = pending.pop()
        if getattr(inspect.unwrap(vars(kind).get("forward", int)), "__code__", None) is code:
            return kind.__name__
        pending += kind.__subclasses__()
    return ""


def running_autograd_functions(frame: Any, outermost: types.CodeType) -> tuple[str, list[Any]]:
    """The name of an autograd.Function whose forward is running, and the variables of all such."""
    name = ""
    values: list[Any] = []
    while frame is not None and frame.f_code is not outermost:
        if found := _autograd_function_with(frame.f_code):
            name = found
            for value in frame.f_locals.values():
                values += value if type(value) is tuple else [value]
        frame = frame.f_back
    return name, values


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def constant_under_dynamo(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the seconds of importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile(function: _Function) -> _Function:
    """Does what ``torch.compiler.disable`` does, but imports Dynamo only at the first call."""
    return _compile._disable_dynamo(function)  # type: ignore[return-value]


def never_compile_alone(function: Callable[..., Any], with_callees: bool = True) -> None:
    """Dynamo may inline the function, but where it is called for real, so is all that it calls.

    Without `with_callees`, Dynamo still compiles those.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(
        skip, skip if with_callees else frames._FrameAction.DEFAULT
    )
    frames.set_code_exec_strategy(function.__code__, strategy)


def self_under_dynamo(depth: int) -> Any:
    """Gives the `self` of the method that Dynamo is tracing, or of the one so many calls above."""
    frame: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    for _ in range(depth):
        frame = frame.parent
    return frame.symbolic_locals["self"].value


def show_to_modes_under_dynamo(functions: Iterable[Callable[..., Any]], is_shown: bool) -> None:
    """Dynamo hides some functions from __torch_function__ that eager mode shows to it."""
    from torch._dynamo.variables.torch import get_overridable_functions

    shown, stock = get_overridable_functions(), get_overridable_functions.__wrapped__()
    (shown.update if is_shown else shown.difference_update)(set(functions) - stock)


def dynamo_graph() -> torch.fx.Graph:
    """The one that Dynamo is adding to, which inside checkpoint or torch.cond is a subgraph."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.graph


def finish_dynamo_graph_with(function: Callable[[torch.fx.GraphModule], None]) -> None:
    output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    if function not in output.register_finalizer_fns:
        output.add_graph_finalizer(function)


def harmlessly(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function whose side effects Dynamo is to allow inside checkpoint and torch.cond."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
        function, *args
    )


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def varies_under_dynamo(value: Any) -> bool:
    """Whether a number is symbolic. Code that Dynamo traces sees it as an int or a float."""
    if not isinstance(value, (int, float)):
        return False
    return not torch.fx.experimental.symbolic_shapes.has_static_value(value)
