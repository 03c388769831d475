"""Seeded random expression graphs over every op that can be fused."""

import random
from typing import NamedTuple

import torch

import torch_elemwise as te
from tests.support.checks import ELEMENTWISE, random_values
from tests.support.oracle import DTYPES
from tests.support.strategies import SIZES
from torch_elemwise._ir.table import OPS

HALVES = (torch.float16, torch.bfloat16)
QUANTIZED = [name for name, op in OPS.items() if op.family.startswith("quant")]
NUMBERS = [0, 1, 2, 3, -1, 7, 300, True, 0.5, -0.0, 0.1, 2.0, -2.5, 131072.0, float("inf")]


class Value(NamedTuple):
    position: int  # among the inputs and then the steps


class Expression(NamedTuple):
    """Callable on its inputs, with or without te.fuse."""

    inputs: list
    steps: list
    outputs: list

    def __call__(self, *inputs):
        values = list(inputs)
        for name, operands, options in self.steps:
            operands = [values[x.position] if isinstance(x, Value) else x for x in operands]
            values.append(getattr(te, name)(*operands, **options))
        return tuple(values[position] for position in self.outputs)


def random_tensor(rng, shape, dtype):
    """It broadcasts to `shape`, and may be permuted, gapped or misaligned."""
    if rng.random() < 0.5:
        shape = [size if rng.random() < 0.6 else 1 for size in shape[rng.randint(0, len(shape)) :]]
    order = list(range(len(shape)))
    if rng.random() < 0.25:
        rng.shuffle(order)
    strides, stride, offset = [0] * len(shape), rng.choice([1] * 7 + [2]), rng.choice([0, 0, 1])
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * shape[dim] + rng.choice([0] * 5 + [3])
    length = offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return random_values(dtype, length, rng.randrange(999)).as_strided(shape, strides, offset)


def random_call(rng, values, names):
    def operand():
        if rng.random() < 0.2:
            return rng.choice(NUMBERS)
        return Value(max(rng.randrange(len(values)) for _ in range(2)))

    name = rng.choice(names)
    if name == "cast":
        return name, [operand()], {"dtype": rng.choice(DTYPES)}
    operands, options = [], {}
    for parameter in OPS[name].parameters:
        if parameter.name.endswith("scale"):
            operands.append(operand() if rng.random() < 0.2 else rng.choice([0.05, 0.5, 3]))
        elif parameter.name.endswith("zero_point"):
            operands.append(operand() if rng.random() < 0.1 else rng.choice([0, 0, 0, 5]))
        elif parameter.is_operand:
            operands.append(
                None if parameter.type == "Tensor?" and rng.random() < 0.2 else operand()
            )
        elif parameter.name == "rounding":
            options["rounding"] = rng.choice(["half_even", "half_away"])
        elif parameter.name.endswith("dtype"):
            floats, integers = DTYPES[-4:], [torch.int8, torch.uint8, torch.int16, torch.int32]
            options[parameter.name] = rng.choice(floats if name == "dequantize" else integers)
        elif parameter.name == "quant_max" and rng.random() < 0.3:
            options["quant_max"] = 7
    return name, operands, options


def random_expression(seed, max_steps=12, max_elements=6000, dtypes=DTYPES, names=None):
    """Half intermediates are cast at once, so fusing it changes no bit."""
    rng = random.Random(seed)
    shape = []
    for _ in range(rng.randint(1, 4)):
        room = max_elements // max(torch.Size(shape).numel(), 1)
        shape.insert(0, rng.choice([size for size in SIZES if size <= room]))
    dtypes = [rng.choice(dtypes)] if rng.random() < 0.4 else dtypes
    inputs = [random_tensor(rng, shape, rng.choice(dtypes)) for _ in range(rng.randint(1, 5))]
    inputs += [rng.choice(NUMBERS) for _ in range(rng.choice([0, 0, 1, 2]))]
    values, steps, count = list(inputs), [], rng.randint(1, max_steps)
    while len(steps) < count:
        pool = names or (
            QUANTIZED[:3] * 10 + QUANTIZED if rng.random() < 0.2 else [*ELEMENTWISE, "cast"]
        )
        step = random_call(rng, values, pool)
        try:
            (result,) = Expression([], [step], [len(values)])(*values)
        except (RuntimeError, TypeError):
            continue
        steps.append(step)
        values.append(result)
        if result.dtype in HALVES:
            steps.append(("cast", [Value(len(values) - 1)], {"dtype": result.dtype}))
            values[-1:] = [
                NotImplemented,
                result,
            ]  # later steps fail on the unrounded one, and pick again
    extra = [rng.randrange(len(inputs), len(values)) for _ in range(rng.choice([0, 0, 1, 2, 7]))]
    return Expression(inputs, steps, [len(values) - 1, *extra])
