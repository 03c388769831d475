"""Makes a spelling of a formula on terms, which is computed in float32 for halves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch_elemwise._ir.table import compute_type
from torch_elemwise._ir.terms import Term
from torch_elemwise._spellings.speller import Speller, Spelling, Unfusable, Value, is_tensor

Formula = Callable[..., Term]


def _term(op: Speller, argument: Any) -> Any:
    dtype = compute_type(op.dtype)
    if isinstance(argument, Value):
        is_ready = is_tensor(argument) and argument.dtype == dtype and not op.may_be_autocast
        return Term(op, argument if is_ready else op("cast", argument, dtype=dtype), dtype)
    return Term(op, 0, dtype).constant(argument) if isinstance(argument, int | float) else argument


def spelled(formula: Formula, *like: str) -> Spelling:
    """Tensors and numbers reach the formula as terms, and flags as they are.

    The result has the shape and strides of a sum of the arguments `like`, or else of all.
    """
    signature = inspect.signature(formula)
    flags = {name for name, x in signature.parameters.items() if x.annotation is bool}

    def spelling(op: Speller, *args: Any, **kwargs: Any) -> Value:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        terms = {name: x if name in flags else _term(op, x) for name, x in given.items()}
        value = formula(**terms).value
        return op.like_a_sum(value, *[given[name] for name in like or given])

    first = inspect.Parameter("op", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [first, *signature.parameters.values()]
    spelling.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return spelling


FOR_FLOATS: set[Spelling] = set()


def of_floats(spelling: Spelling) -> Spelling:
    """For an op of which PyTorch would compute some steps in its first operand's integers."""

    @functools.wraps(spelling)
    def checked(op: Speller, *args: Any, **kwargs: Any) -> Any:
        if not (*args, *kwargs.values())[0].dtype.is_floating_point:
            raise Unfusable("its input is not a float")
        return spelling(op, *args, **kwargs)

    FOR_FLOATS.add(checked)
    return checked


def table_of(*formulas: Formula) -> dict[str, Spelling]:
    return {formula.__name__: spelled(formula) for formula in formulas}


def with_slopes(value: Term, *pairs: tuple[Term, Term]) -> Term:
    """`value`, whose derivative by each of one or two operands is given.

    This serves where the chain rule through `value` would differ from PyTorch at a kink or a pole.
    """
    op: Any = value.target
    atoms = [x.value for pair in pairs if not pair[0].is_constant for x in pair]
    return Term(op, op("with_slopes", value.value, *[*atoms, None, None][:4]), value.dtype)
