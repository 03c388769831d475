"""Makes a twin of a function's code in which each call goes through the model's router.

That is how a helper such as a rotary embedding is reached, with no change to any global or class.
The twin is compiled from the function's source, and only if that source still compiles to the
function's own code. It has the same variables, lines and file, and nothing else of the file is run.
"""

import __future__

import ast
import builtins
import functools
import linecache
import warnings
from collections.abc import Container, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from torch_elemwise._runtime import torch_tracing
from torch_elemwise._runtime.extension import _C

# A constant that stands for the extension until the twin has been compiled.
_PLACEHOLDER = "<torch_elemwise call site>"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# The rest of PyTorch calls its arguments under checkpoints and compilers, which repeat the call.
_ROUTED_IN_TORCH = ("torch.nn.", "torch.utils._contextlib")


def _first_line(node: ast.stmt) -> int:
    return min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=32)
def _outline(source: str) -> tuple[list[ast.stmt], list[range]]:
    """Lists the imports of a file's top level, and the lines of each statement there."""
    statements = ast.parse(source).body
    nodes = (y for x in statements if not isinstance(x, _DEFINITIONS) for y in ast.walk(x))
    imports: list[ast.stmt] = [x for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)]
    return imports, [range(_first_line(x), (x.end_lineno or 0) + 1) for x in statements]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _compiled(statements: Sequence[ast.stmt], model: CodeType) -> CodeType | None:
    """Compiles some statements, and gives the function's code that starts at the line of `model`.

    It gets the name of `model`, since PyTorch renames the wrappers that its decorators make.
    """
    flags = model.co_flags & __future__.annotations.compiler_flag
    whole = compile(ast.Module([*statements], []), model.co_filename, "exec", flags, True)
    for code in _codes_in(whole):
        if code.co_firstlineno == model.co_firstlineno and code.co_name.isidentifier():
            return code.replace(co_name=model.co_name)
    return None


def _with_extension(code: CodeType) -> CodeType:
    def replaced(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _with_extension(constant)
        return _C if isinstance(constant, str) and constant == _PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _call_of(
    name: str, args: list[ast.expr], keywords: list[ast.keyword], place: ast.expr
) -> ast.expr:
    """Makes a call of a function of the extension, in the place of an expression."""
    start: Any = dict.fromkeys(("lineno", "end_lineno"), place.lineno)
    start |= dict.fromkeys(("col_offset", "end_col_offset"), place.col_offset)
    callee = ast.Attribute(ast.Constant(_PLACEHOLDER, **start), name, ast.Load(), **start)
    return ast.copy_location(ast.Call(callee, args, keywords), place)


class _Rewriter(ast.NodeTransformer):
    """Turns `f(x)` into `_C.call_from_site(f, x)`, which evaluates them in the same order.

    It also turns `self.weight` into `_C.attribute_of(self, "weight")`, for each of `members`. That
    saves more time than routing a call takes, so a model with nothing to fuse keeps its speed.
    """

    def __init__(self, code: CodeType, members: Container[str], has_sites: bool) -> None:
        self._members, self._has_sites, self._self = members, has_sites, code.co_varnames[:1]
        # A call such as `x.view(...)` is most likely of a tensor's method.
        self._variables = {*code.co_varnames, *code.co_cellvars} - {*self._self}
        # An inner function may be handed to a compiler, as that of flex_attention is.
        self._enters_functions = code is torch_tracing.MODULE_CALL_IMPL.__code__

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, (*_DEFINITIONS, ast.Lambda)) and not self._enters_functions:
            return node
        is_site = self._has_sites and isinstance(node, ast.Call) and self._is_site(node.func)
        match node := self.generic_visit(node):
            case ast.Call(callee, args, keywords) if is_site and (args or keywords):
                return _call_of("call_from_site", [callee, *args], keywords, node)
            case ast.Attribute(ast.Name(owner), name, ast.Load()) if (
                owner in self._self and name in self._members
            ):
                arguments = [node.value, ast.copy_location(ast.Constant(name), node)]
                return _call_of("attribute_of", arguments, [], node)
        return node

    def _is_site(self, callee: ast.expr) -> bool:
        if isinstance(callee, ast.Name):
            return not hasattr(builtins, callee.id)
        while isinstance(callee, ast.Attribute):
            callee = callee.value
        if isinstance(callee, ast.Call):  # as in `super().forward(x)` and `MSELoss()(x, y)`
            return isinstance(callee.func, ast.Name)
        return isinstance(callee, ast.Name) and callee.id not in self._variables


@functools.lru_cache(maxsize=1024)
def _twin_of(
    code: CodeType, file: str, members: frozenset[str], has_sites: bool
) -> CodeType | None:
    """Takes the file too, since codes are equal whatever theirs is."""
    lines = linecache.getlines(file)
    imports, spans = _outline("".join(lines))
    span = next((x for x in spans if code.co_firstlineno in x), None)
    if span is None:
        return None
    text = "\n" * (span.start - 1) + "".join(lines[span.start - 1 : span.stop - 1])
    statements = ast.parse(text).body
    # Python compiles `a.b()` otherwise if `a` is imported, which a notebook does not tell it.
    for context in (imports, []):
        if _compiled([*context, *statements], code) == code:
            break
    else:
        return None
    functions = (y for x in statements for y in ast.walk(x) if isinstance(y, ast.FunctionDef))
    for function in functions:
        if _first_line(function) == code.co_firstlineno:
            rewriter: Any = _Rewriter(code, members, has_sites)
            function.body = list(map(rewriter.visit, function.body))
            twin = _compiled([*context, *statements], code)
            return twin and _with_extension(twin)
    return None


def routed_code(function: FunctionType, module: nn.Module, has_parts: bool) -> CodeType | None:
    """Gives the twin for a function that takes a module, or None if it must run as it is.

    Without `has_parts`, and in PyTorch's own layers, its calls are not worth routing.
    """
    code, home = function.__code__, str(function.__globals__.get("__name__"))
    if home.startswith(("torch.", "torch_elemwise.")) and not home.startswith(_ROUTED_IN_TORCH):
        return None
    is_layer = home.startswith("torch.nn.") and next(module.children(), None) is None
    has_sites = function is torch_tracing.MODULE_CALL_IMPL or (has_parts and not is_layer)
    stores = [vars(module).get(x, ()) for x in torch_tracing.MODULE_STORES]
    members = frozenset(x for x in code.co_names if any(x in store for store in stores))
    if not (has_sites or members):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has seen those of the source already
            return _twin_of(code, code.co_filename, members, has_sites)
    except (SyntaxError, ValueError):  # the file has changed
        return None
