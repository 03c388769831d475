"""What PyTorch's functions, tensor methods and ATen ops come to in our ops.

They share their names and arguments, so one table serves te.fuse and te.optimize. An entry gets a
Speller, which makes one of our ops, and then the call's arguments.
"""

from torch_elemwise._spellings.pointwise import (
    activations,
    backward,
    direct,
    division,
    losses,
    special,
)
from torch_elemwise._spellings.speller import Spelling

SPELLINGS = direct.SPELLINGS | division.SPELLINGS | special.SPELLINGS | activations.SPELLINGS
SPELLINGS |= losses.SPELLINGS | backward.SPELLINGS

_WIDENED_ON_CUDA = {"acos", "arccos", "asin", "arcsin", "tan", "sinh", "cosh", "erfinv", "softplus"}
_WIDENED_ON_CUDA |= {"exp", "expm1", "log", "log1p", "log2", "log10", "rsqrt", "reciprocal"}
_WIDENED_ON_CUDA |= {"special_erfinv", "special_expm1", "special_log1p"}
_WIDENED_ON_CUDA |= {"pow", "rpow", "square", "rdiv", "rtruediv"}


def _reflected(spelling: Spelling) -> Spelling:
    return lambda op, input, other, **options: spelling(op, other, input, **options)


# Python's binary operators, by their names without underscores.
_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "div": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "special_gammaln": "lgamma",
    "special_psi": "digamma",
    "sgn": "sign",
    "conj": "positive",
    "conj_physical": "positive",
    "_conj_physical": "clone",
    "resolve_conj": "positive",
    "resolve_neg": "positive",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
    "as_tensor": "to",
    "type_as": "to",
}
_ALIASES |= {f"arc{x}": f"a{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_ALIASES |= {f"special_{x}": x for x in ("erf", "erfc", "erfinv", "exp2", "expm1", "log1p")}
_ALIASES |= {f"special_{x}": x for x in ("digamma", "logit", "round", "sinc", "xlogy")}
SPELLINGS |= {alias: SPELLINGS[name] for alias, name in _ALIASES.items()}
# Apart from the others, or torch.rand would pass for the reflected `&`.
_DUNDERS = {name: SPELLINGS[name] for name in ("gt", "ge", "lt", "le", "eq", "ne", "neg", "abs")}
_DUNDERS |= {"invert": SPELLINGS["bitwise_not"], "pos": SPELLINGS["positive"]}
for _operator, _name in _OPERATORS.items():
    _DUNDERS[_operator] = _DUNDERS[f"i{_operator}"] = SPELLINGS[_name]
    _DUNDERS[f"r{_operator}"] = _reflected(SPELLINGS[_name])

# The ops whose result jumps at some values of an operand, beside the comparisons and the casts.
_JUMPS = """angle binary_cross_entropy ceil floor floor_divide fmod frac hinge_embedding_loss
logical_and logical_not logical_or logical_xor poisson_nll_loss remainder round sign threshold
trunc"""
_JUMPING = [SPELLINGS[name] for name in _JUMPS.split()] + [_DUNDERS["rfloordiv"], _DUNDERS["rmod"]]
_COMPARING = [SPELLINGS[name] for name in ("gt", "ge", "lt", "le", "eq", "ne")]
_CASTING = [SPELLINGS[name] for name in ("to", "type", "tensor", "copy", "fill", *direct.CASTS)]


def look_up(name: str) -> tuple[Spelling | None, bool]:
    """The entry for a function, method or ATen op of this name, and whether it works in place."""
    if name == "detach_":  # it changes a tensor's history, and not its values
        return None, True
    if not name.startswith("__"):
        return SPELLINGS.get(name.removesuffix("_")), name.endswith("_")
    name = name.strip("_")
    return _DUNDERS.get(name), name.startswith("i") and name[1:] in _OPERATORS


def is_widened_by_autocast(name: str, device: str) -> bool:
    """Whether autocast runs a spelling in float32 on this type of device."""
    name = name.removeprefix("__").removesuffix("__")
    return name in losses.WIDENED.get(device, ()) or (device == "cuda" and name in _WIDENED_ON_CUDA)


def jumps(name: str) -> bool:
    """Says whether a small change in an operand of this op can make a large one in its result."""
    return look_up(name)[0] in _JUMPING


def compares(name: str) -> bool:
    return look_up(name)[0] in _COMPARING


def casts(name: str) -> bool:
    return name == "cast" or look_up(name)[0] in _CASTING
