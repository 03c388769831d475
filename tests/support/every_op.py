"""Calls of every pointwise op of ATen, and of every activation and elementwise loss."""

import inspect
import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

# Every kink and bound of the calls below lies on one of these.
ORDINARY = [-7.5, -3.0, -1.5, -1.0, -0.5, -0.25, 0.0, 0.125, 0.25, 0.5, 0.75, 1.0, 2.0, 3.0, 6.0]
SPECIAL = [-math.inf, -0.0, math.inf, math.nan]
_NOT_POINTWISE = ("glu", "prelu", "nll_loss", "multi_margin_loss", "multilabel_margin_loss")


class Call(NamedTuple):
    name: str  # as the manual would list it
    label: str
    function: Callable  # of `arity` tensors
    arity: int
    masks: tuple = ()  # the positions of bool operands


def _aten_call(op, is_full):
    """With every optional number given, or none."""
    arguments = [
        x
        for x in op._schema.arguments
        if not x.has_default_value()
        or x.name == "reduction"
        or str(x.real_type) == "Optional[Tensor]"
        or (is_full and re.search("number|float", str(x.real_type)))
    ]
    tensors = [x.name for x in arguments if "Tensor" in str(x.real_type)]

    def function(*given):
        named, numbers = dict(zip(tensors, given, strict=True)), itertools.count(1)
        for x in (x for x in arguments if x.name not in tensors):
            kind = str(x.real_type)
            named[x.name] = 0.25 if "float" in kind else kind != "bool" and next(numbers)
            named[x.name] = {"rounding_mode": "trunc", "reduction": 0}.get(x.name, named[x.name])
        if name == "binary_cross_entropy_backward":
            named["self"] = named["self"].clamp(0.125, 0.875)
        if op._schema.is_mutable:
            named["self"] = named["self"].clone()
        return op(**named)

    name = op.overloadpacket.__name__
    name = name if name.startswith("__") else name.removesuffix("_")
    masks = tuple(i for i, x in enumerate(tensors) if x in ("condition", "mask"))
    label = f"{op}({', '.join(x.name for x in arguments)})"
    return Call(name.removeprefix("special_"), label, function, len(tensors), masks)


def aten_calls():
    """The backward ops of activations and losses count too, though few are tagged."""
    calls = {}
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if "::" in name:
            continue
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        forward = name.removesuffix("_backward")
        is_backward = name != forward and forward in FUNCTIONAL and forward not in _NOT_POINTWISE
        if not any(x.is_out for x in op._schema.arguments) and (
            torch.Tag.pointwise in op.tags or is_backward
        ):
            calls |= {x.label: x for x in (_aten_call(op, False), _aten_call(op, True))}
    return list(calls.values())


def _snake_case(name):
    spelled_out = {"BCELoss": "binary_cross_entropy", "CTCLoss": "ctc_loss"}
    spelled_out["BCEWithLogitsLoss"] = "binary_cross_entropy_with_logits"
    spelled_out["CrossEntropyLoss"] = "cross_entropy"
    found = [
        x
        for x in dir(F)
        if x[0] != "_" and name.lower() in (x.replace("_", ""), x.replace("_", "") + "loss")
    ]
    return spelled_out.get(name) or next(iter(found), None)


# Of each module in these two files, the function of the same name.
_MODULES = [*torch.nn.modules.activation.__all__, *torch.nn.modules.loss.__all__]
FUNCTIONAL = sorted(set(filter(None, map(_snake_case, _MODULES))))
_TENSORS = ("input", "input1", "input2", "target")
_OPTIONS = {
    "threshold": [{"threshold": 0.5, "value": -2}, {"threshold": 0.5, "value": 1, "inplace": True}],
    "elu": [{}, {"alpha": 0.3}, {"inplace": True}],
    "celu": [{}, {"alpha": -2.0}, {"alpha": 0.3, "inplace": True}],
    "selu": [{}, {"inplace": True}],
    "mish": [{}, {"inplace": True}],
    "gelu": [{}, {"approximate": "tanh"}],
    "softplus": [{}, {"beta": -2, "threshold": 3}],
    "hardshrink": [{}, {"lambd": 0.25}],
    "softshrink": [{}, {"lambd": 0.25}],
    "glu": [{"dim": 0}],
    "smooth_l1_loss": [{}, {"beta": 0.25}, {"beta": 0.0}],
    "huber_loss": [{}, {"delta": 0.25}],
    "kl_div": [{}, {"log_target": True}],
    "poisson_nll_loss": [{}, {"log_input": False, "full": True}],
    "gaussian_nll_loss": [{"var": 0.25}, {"var": 2.0, "full": True}],
    "margin_ranking_loss": [{}, {"margin": 0.5}],
    "hinge_embedding_loss": [{}, {"margin": 0.5}],
}
_MORE_TENSORS = {
    "binary_cross_entropy": [["weight"]],
    "binary_cross_entropy_with_logits": [["weight"], ["pos_weight"]],
}


def _functional_call(name, options, more=()):
    function = getattr(F, name)
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    tensors = [*([x for x in parameters if x in _TENSORS] or ["input"]), *more]
    options = options | ({"reduction": "none"} if "reduction" in parameters else {})

    def call(*given):
        named = dict(zip(tensors, given, strict=True))
        if name == "binary_cross_entropy":
            named = {key: x.clamp(0, 1) for key, x in named.items()}
        if name == "nll_loss":
            named["target"] = torch.arange(len(given[0])) * 5 % given[0].shape[1]
        if options.get("inplace"):
            named["input"] = named["input"].clone()
        if name == "glu":
            named["input"] = torch.cat([given[0], given[0] * 0.5])
        # PyTorch has no derivatives for these.
        named |= {key: named[key].detach() for key in more}
        return function(named.pop(tensors[0]), **named, **options)

    return Call(
        name, f"F.{name}({', '.join([*tensors, *map(str, options.items())])})", call, len(tensors)
    )


def functional_calls():
    for name in FUNCTIONAL:
        if name == "prelu":
            yield Call(name, "F.prelu", lambda x, w: F.prelu(x[None, :, :, None], w[:, 1]), 2)
            continue
        yield from (_functional_call(name, options) for options in _OPTIONS.get(name, [{}]))
        yield from (_functional_call(name, {}, more) for more in _MORE_TENSORS.get(name, []))


def refused_names():
    """The patterns in the manual's table of refusals."""
    text = (Path(__file__).parents[2] / "docs/reference/fusable-ops.md").read_text()
    table = text.partition("| Refused | Why |")[2].partition("\n\n")[0]
    return re.findall(r"`([\w*]+)`", "".join(row.split("|")[1] for row in table.splitlines()[2:]))


def operands(call, dtype, values=ORDINARY):
    """Matrices that hold every combination of the values. The first is transposed."""
    values = torch.tensor(values if dtype.is_floating_point else [-7, -2, -1, 0, 1, 2, 3, 31, 100])
    grids = torch.meshgrid([values] * max(call.arity, 2), indexing="ij")
    found = [x.reshape(len(values), -1).to(dtype) for x in grids[: call.arity]]
    found[0] = found[0].t().contiguous().t()
    return [x > 0 if i in call.masks else x.clone() for i, x in enumerate(found)]
