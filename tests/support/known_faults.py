"""Inputs on which other libraries have gone wrong."""

import torch

from tests.support.checks import INF, NAN

f16, f32, i32, i64, u8 = torch.float16, torch.float32, torch.int32, torch.int64, torch.uint8

CASES = [
    ("floor_divide", i32, (-(2**31), -1), -(2**31)),
    ("floor_divide", i64, (-(2**63), -1), -(2**63)),
    ("remainder", i32, (-(2**31), -1), 0),
    ("remainder", i64, (-(2**63), -1), 0),
    ("remainder", f32, (2.0**127, 0.25), 0.0),
    ("remainder", f32, (-6.0, 3.0), 0.0),
    ("remainder", f32, (6.0, -3.0), -0.0),
    ("minimum", f32, (0.0, -0.0), -0.0),
    ("minimum", f32, (-0.0, 0.0), -0.0),
    ("maximum", f32, (-0.0, 0.0), 0.0),
    ("pow", f32, (-0.0, 0.5), 0.0),
    ("pow", f32, (-INF, 0.5), INF),
    ("floor_divide", f32, (1.0, 0.1), 9.0),
    ("minimum", f32, (NAN, 2.0), NAN),
    ("clamp", f32, (NAN, 0.0, 6.0), NAN),
    ("floor_divide", i32, (7, 2), 3),
    ("remainder", i32, (2**31 - 1, 32), 31),
    ("add", i64, (1, 2**53 + 1), 2**53 + 2),
]


def at(position, value, dtype):
    tensor = torch.ones(67, dtype=dtype)
    tensor[position] = value
    return tensor
