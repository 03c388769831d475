"""Finds the buffers of modules, a write to which must not change an earlier call's gradients."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn


def buffers_among(inputs: Mapping[int, Any], function: Any, args: Any, kwargs: Any) -> set[int]:
    """Finds the slots of the buffers of the modules that a function is given or refers to."""
    holders = [*args, *kwargs.values(), getattr(function, "__self__", function)]
    with contextlib.suppress(TypeError, ValueError):  # it is no Python function, or a cell is empty
        variables = inspect.getclosurevars(inspect.unwrap(function))
        holders += [*variables.nonlocals.values(), *variables.globals.values()]
    known = {id(x) for holder in holders if isinstance(holder, nn.Module) for x in holder.buffers()}
    return {slot for slot, tensor in inputs.items() if id(tensor) in known}
