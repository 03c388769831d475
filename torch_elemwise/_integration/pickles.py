"""The names under which pickles refer to our functions and classes."""

import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

# Pickles from the first release name these private modules, and others that still exist.
_FORMER_MODULES = (
    *("_elementwise", "_quantized", "_triangle", "_operations"),
    *("_lowering", "_lowering.decompose", "_tensorrt", "_tensorrt.report"),
)


def publish(names: Mapping[str, Any], results: Mapping[str, Sequence[type]]) -> None:
    """Gives each object its public name. The classes of a function's results go under its name."""
    former = types.ModuleType("torch_elemwise._former")
    vars(former).update(names, __path__=[])
    for value in names.values():
        value.__module__ = "torch_elemwise"
    for function, classes in results.items():
        for result in classes:
            result.__module__ = "torch_elemwise"
            result.__qualname__ = f"{function}.{result.__name__}"
            setattr(names[function], result.__name__, result)
            setattr(former, result.__name__, result)
    sys.modules.update({f"torch_elemwise.{name}": former for name in _FORMER_MODULES})
