"""What the two modes share under which a fused function's Python runs in eager code."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch.overrides import TorchFunctionMode

from torch_elemwise._fusion.refusals import refusal
from torch_elemwise._ops.dispatch import recording
from torch_elemwise._runtime import torch_tracing

_push_mode, _pop_mode = torch_tracing.push_function_mode, torch_tracing.pop_function_mode
_count_modes = torch_tracing.count_function_modes


class Recorder(TorchFunctionMode):
    """A mode that is also the tracer of rewrites.py."""

    def observe(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a function under this mode, which is gone afterwards whatever happens."""
        depth, self.given = _count_modes(), (function, args, kwargs)
        try:
            recording.trace = self
            _push_mode(self)
            return self.watch(function, args, kwargs)
        except KeyboardInterrupt as interrupt:
            torch_tracing.finish_interrupted_mode_switches(interrupt)
            raise
        finally:
            # No Python function is entered here, since an interrupt could land on that.
            recording.trace = None
            if _count_modes() > depth and (top := _pop_mode()) is not self:
                _push_mode(top)
                torch_tracing.remove_function_mode(self)

    def watch(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls the function. Only meanwhile does the mode record anything."""
        raise NotImplementedError

    def give_values(self, func: Any) -> None:
        """Gives the stand-ins their values for a call that has got past the mode, or raises."""
        raise NotImplementedError

    def enter(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def refuse(self, func: Any, cause: str) -> NoReturn:
        raise refusal(func, cause)
