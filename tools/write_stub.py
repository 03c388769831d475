"""Prints __init__.pyi, through which editors see the names that come from the op table."""

import ast
import inspect
import textwrap

import torch_elemwise
from torch_elemwise._ops.quantized import QUANTIZED_FORMS

_ENUM_MODULE = "torch_elemwise._ops.tensorrt_names"
_HEADER = f'''"""{torch_elemwise.__doc__}"""

# Written by the build.
import torch
from torch import Tensor

from torch_elemwise import optim as optim
from torch_elemwise._ops.elementwise import Operand
from torch_elemwise._ops.quantized import Rounding

__version__: str
__all__ = {sorted(torch_elemwise.__all__)}
'''


def _declaration(name: str) -> str:
    value = getattr(torch_elemwise, name)
    if name not in QUANTIZED_FORMS:
        # An import leads "go to definition" to the source.
        module = value.__globals__["__name__"] if inspect.isfunction(value) else _ENUM_MODULE
        return f"from {module} import {value.__name__} as {name}"
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    assert isinstance(function, ast.FunctionDef)
    function.name, function.body = name, [ast.Expr(ast.Constant(value.__doc__))]
    return ast.unparse(function)


if __name__ == "__main__":
    print(_HEADER, *map(_declaration, torch_elemwise.__all__), sep="\n")
