"""What is public is on record in tests/saved, and what is on record still works."""

import functools
import importlib
import inspect
import pkgutil
import re

import torch

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.as_a_user import ROOT
from tests.support.tensorrt_setup import engines_recorded, needs_rtx

# Each file has what one release added or changed, and never changes afterwards.
RECORD = [
    line
    for path in sorted((ROOT / "tests/saved").glob("interface_*.txt"))
    for line in path.read_text().splitlines()
    if not line.startswith("#")
]
TENSORRT = "torch_elemwise.tensorrt"


def is_public(name):
    return not name.startswith("_")


def described(path, value, as_in=None):
    """With `as_in`, it leaves out the keywords and defaults that this older line does not have."""
    if isinstance(value, te.ElementWiseOperation):
        return f"{path} = {value.value}"
    parameters = []
    for x in inspect.signature(value).parameters.values():
        if as_in and not re.search(rf"\b{x.name}=", as_in):
            if x.kind == x.KEYWORD_ONLY and x.default is not x.empty:
                continue
            x = x.replace(default=x.empty)
        parameters.append(x.replace(annotation=x.empty))
    return path + re.sub("<object object at .*?>", "...", str(inspect.Signature(parameters)))


def lines_of(path, value):
    """Describes a function or a class, with its public members."""
    if value is te.ElementWiseOperation:
        return [described(f"{path}.{x.name}", x) for x in value]
    members = {f"{path}.{name}": x for name, x in vars(value).items() if is_public(name)}
    # The classes under a function's name are there for pickles, and users do not call them.
    lines = [name if inspect.isclass(x) else described(name, x) for name, x in members.items()]
    return [described(path, value), *lines]


def lines_of_module(name):
    module = importlib.import_module(name)
    return [line for x in module.__all__ for line in lines_of(f"{name}.{x}", getattr(module, x))]


def attributes_of_results():
    results = {
        "fuse()": te.fuse(torch.neg),
        "fuse(fallback=True)": te.fuse(torch.neg, fallback=True),
        "profile()": te.profile(),
        "optimize.Report": te.optimize.Report(),
        "tensorrt_support.SupportReport": te.tensorrt_support.SupportReport(()),
        "tensorrt_support.NodeSupport": te.tensorrt_support.NodeSupport("neg", "neg", None),
    }
    return [
        f"torch_elemwise.{path}.{name}"
        for path, result in results.items()
        for name in filter(is_public, dir(result))
    ]


def schemas():
    found = map(str, torch._C._jit_get_all_schemas())
    return [schema for schema in found if schema.startswith("elemwise::")]


def check_against_the_record(present, is_in_scope):
    missing = sorted(set(present) - set(RECORD))
    assert not missing, "make these private, or add them to the next release:\n" + "\n".join(
        missing
    )
    # Only a function may differ from an older line, by new keywords and defaults.
    functions = {found[1] for x in present if (found := re.match(r"([\w.]+)\(", x))}
    for line in sorted(set(filter(is_in_scope, RECORD)) - set(present)):
        path = line.partition("(")[0]
        assert path in functions, f"{line} has changed or is gone"
        value = functools.reduce(getattr, path.split(".")[1:], te)
        assert described(path, value, as_in=line) == line


def test_names_and_signatures():
    found = [x.name for x in pkgutil.iter_modules(te.__path__) if is_public(x.name)]
    modules = {f"torch_elemwise.{x}" for x in found if not x.startswith("libelemwise")}
    lines = [line for x in {"torch_elemwise", *modules} - {TENSORRT} for line in lines_of_module(x)]
    check_against_the_record(
        lines + attributes_of_results(), re.compile(r"torch_elemwise\.(?!tensorrt\.)").match
    )


@needs_rtx
def test_names_and_signatures_for_tensorrt():
    with engines_recorded():
        check_against_the_record(lines_of_module(TENSORRT), lambda x: x.startswith(f"{TENSORRT}."))


def test_schemas():
    check_against_the_record(schemas(), lambda line: line.startswith("elemwise::"))
