"""Shows how calls are run: their programs, their loops, and the kernels that were chosen."""

from collections.abc import Callable
from typing import Any

from torch_elemwise._runtime.extension import _C


def plan_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Calls `function`, and gives the plan of each pass that our ops made meanwhile."""
    _C.keep_plans(True)
    try:
        function(*args, **kwargs)
    finally:
        plans = _C.keep_plans(False)
    return "\n".join(plans)
