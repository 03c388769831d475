"""The rules of the ops that exist only as statements; see docs/reference/program-text.md."""

from torch_elemwise._ir import definitions, minifloats
from torch_elemwise._ir import derivatives as d
from torch_elemwise._ir.rules import define
from torch_elemwise._ir.table import STEPS, Rule

_EVERYWHERE = ("cpu", "cuda")
_RULES = {
    "clamp_open": Rule((d.open_clamp_value, d.clamp_min, d.clamp_max), definitions.clamp),
    "clamp_split": Rule(
        (d.split_clamp_value, d.split_clamp_min, d.split_clamp_max), definitions.clamp
    ),
    "add_mul": Rule(
        (d.passed, lambda g, r, z, x, y: g * y, lambda g, r, z, x, y: g * x),
        lambda z, x, y: define("mul_add", x, y, z),
    ),
    "copysign": Rule((d.copysign, None)),
    "with_slopes": Rule(
        (None, d.given_slope(2), None, d.given_slope(4), None),
    ),
    "detach": Rule((None,)),
    "update": Rule((None, d.passed), linear_in=[(1, 1)]),
    **dict.fromkeys(
        ("rounded", "contiguous", "channels_last"), Rule((d.passed,), linear_in=[(1,)])
    ),
}
for _name, _rule in _RULES.items():
    STEPS[_name].rule = _rule._replace(inlined_on=_EVERYWHERE)
STEPS["lgamma"].rule = Rule((lambda g, r, x: g * x.digamma(),), inlined_on=("cuda",))
STEPS["digamma"].rule = Rule((lambda g, r, x: g * d.trigamma(x),))
# These partials serve only for tangents. A gradient depends on the shapes; see gradients.py.
STEPS["sum"].rule = Rule((d.tangent_of_sum,), linear_in=[(1,)])
STEPS["amax"].rule = STEPS["amin"].rule = Rule((d.tangent_of_extreme,))
STEPS["pack"].rule = Rule((None,))
for _name in ("encode_e2m1", "decode_e2m1", "encode_e8m0", "decode_e8m0"):
    STEPS[_name].rule = Rule((None,), getattr(minifloats, _name))
# Where a program is exported, nothing can raise. What reads the check then gives NaN, if it can.
for _op in (x for x in STEPS.values() if x.family == "check"):
    _op.rule = Rule(definition=lambda condition: condition)
