"""Each op's derivative, and its definition for other compilers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_elemwise._gradients import formulas as d
from torch_elemwise._lowering import definitions
from torch_elemwise._terms import Term, where


class Rule(NamedTuple):
    # For each operand, (g, result, *operands) -> g times the partial derivative, in our ops and in
    # the compute type. That is both the operand's gradient and its share of the result's tangent.
    # None stands for a derivative of 0, and an op that gives bool has no entries.
    partials: tuple[Callable[..., Term] | None, ...] = ()
    # The op in terms of the primitives of _lowering/lower.py, unless it is one of them.
    definition: Callable[..., Term] | None = None
    # The devices on which Inductor gets that definition, to fuse with its neighbours. Elsewhere it
    # calls our kernel, which is faster or is right where its own code is not.
    inlined_on: tuple[str, ...] = ("cpu", "cuda")


def _passed(g: Term, *_: Term) -> Term:
    return g


def _of_sum(name: str, inlined_on: tuple[str, ...]) -> Rule:
    def partial(g: Term, result: Term, x: Term, y: Term) -> Term:
        outer: Any = RULES[name].partials[0]
        term: Term = outer(g, result, x + y)
        return term

    def definition(x: Term, y: Term) -> Term:
        return define(name, define("add", x, y))

    return Rule((partial, partial), definition, inlined_on)


def define(name: str, *operands: Term) -> Term:
    definition = RULES[name].definition
    return definition(*operands) if definition else getattr(operands[0], name)(*operands[1:])


_CUDA = ("cuda",)
RULES: dict[str, Rule] = {
    "add": Rule((_passed, _passed), definitions.add),
    "sub": Rule((_passed, lambda g, *_: -g)),
    "mul": Rule((lambda g, r, x, y: g * y, lambda g, r, x, y: g * x), definitions.mul),
    "div": Rule((lambda g, r, x, y: g / y, lambda g, r, x, y: -(g * (x / y / y)))),
    "floor_divide": Rule((None, None), definitions.floor_divide, ()),
    "remainder": Rule(
        (_passed, lambda g, r, x, y: -(g * x.floor_divide(y))), definitions.remainder, ()
    ),
    "pow": Rule((d.pow_base, d.pow_exponent), definitions.pow, _CUDA),
    "minimum": Rule(
        (lambda g, r, x, y: d.unless(x > y, g, x, y), lambda g, r, x, y: d.unless(x < y, g, x, y)),
        definitions.minimum,
    ),
    "maximum": Rule(
        (lambda g, r, x, y: d.unless(x < y, g, x, y), lambda g, r, x, y: d.unless(x > y, g, x, y)),
        definitions.maximum,
    ),
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne"), Rule()),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor", "logical_not"), Rule()),
    "add_relu": _of_sum("relu", ("cpu", "cuda")),
    "add_sigmoid": _of_sum("sigmoid", _CUDA),
    "add_tanh": _of_sum("tanh", _CUDA),
    "add_hardswish": _of_sum("hardswish", ("cpu", "cuda")),
    "neg": Rule((lambda g, *_: -g,)),
    "abs": Rule((lambda g, r, x: where(x > 0, g, where(x < 0, -g, 0)),)),
    "reciprocal": Rule((lambda g, r, x: -(g * (r * r)),), lambda x: 1 / x),
    "sqrt": Rule((lambda g, r, x: g / (r + r),)),
    "rsqrt": Rule((lambda g, r, x: g * -0.5 * r.pow(3),), lambda x: 1 / x.sqrt()),
    "exp": Rule((lambda g, r, x: g * r,), None, _CUDA),
    "log": Rule((lambda g, r, x: g / x,), None, _CUDA),
    "sin": Rule((lambda g, r, x: g * x.cos(),), None, _CUDA),
    "cos": Rule((lambda g, r, x: -(g * x.sin()),), None, _CUDA),
    "asin": Rule((lambda g, r, x: g / (-x).mul_add(x, 1).sqrt(),), None, _CUDA),
    "acos": Rule((lambda g, r, x: -g / (-x).mul_add(x, 1).sqrt(),), None, _CUDA),
    "erf": Rule((lambda g, r, x: g * (2 / math.sqrt(math.pi)) * (-x * x).exp(),), None, _CUDA),
    "ceil": Rule((None,), lambda x: x.ceil() if x.is_float else x),
    "floor": Rule((None,), lambda x: x.floor() if x.is_float else x),
    "round": Rule((None,), lambda x: x.round() if x.is_float else x),
    "relu": Rule((lambda g, r, x: where(r <= 0, 0, g),), lambda x: where(x <= 0, 0, x)),
    "sigmoid": Rule((lambda g, r, x: g * (1 - r) * r,), None, _CUDA),
    "tanh": Rule((lambda g, r, x: g * (-r).mul_add(r, 1),), None, _CUDA),
    "silu": Rule((d.silu,), definitions.silu, _CUDA),
    "gelu": Rule((d.gelu,), definitions.gelu, _CUDA),
    "gelu_tanh": Rule((d.gelu_tanh,), definitions.gelu_tanh, _CUDA),
    "hardswish": Rule((d.hardswish,), definitions.hardswish),
    "where": Rule(
        (None, lambda g, r, c, x, y: where(c, g, 0), lambda g, r, c, x, y: where(c, 0, g))
    ),
    "clamp": Rule((d.clamp_value, d.clamp_min, d.clamp_max), definitions.clamp),
    "mul_add": Rule(
        (lambda g, r, x, y, z: g * y, lambda g, r, x, y, z: g * x, _passed),
        lambda x, y, z: definitions.add(definitions.mul(x, y), z),
    ),
    "cast": Rule((_passed,)),
}
