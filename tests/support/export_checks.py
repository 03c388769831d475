"""Compares an exported model's results with eager's, allowing only what the manual lists."""

import torch

from tests.support.export_cases import APPROXIMATE, result_dtype
from torch_elemwise._export.emulations import FMOD_QUOTIENT_BITS
from torch_elemwise._ir.table import compute_type

# For the runtime's own functions, in units of the compute type's epsilon: relative to the result,
# and absolute for results that come of a cancellation, such as a sigmoid's tail.
RELATIVE, ABSOLUTE = 8, 8


def _expected(call):
    if call.expected is None:
        return call.function(*call.inputs)
    return torch.tensor(call.expected, dtype=result_dtype(call))


def _agrees(call, result, expected, signed_zeros):
    if not expected.is_floating_point():
        if call.op.startswith("q") and call.op[1:] in APPROXIMATE:
            return (result.long() - expected.long()).abs() <= 1
        return result == expected
    same = (result == expected) | (result.isnan() & expected.isnan())
    if call.op in APPROXIMATE:
        epsilon = torch.finfo(compute_type(expected.dtype)).eps
        relative = max(RELATIVE * epsilon, torch.finfo(expected.dtype).eps)
        close = torch.isclose(result.double(), expected.double(), relative, ABSOLUTE * epsilon)
        return same | close
    return same & ((result.signbit() == expected.signbit()) | expected.isnan() | (not signed_zeros))


def _exempt(call, tensorrt):
    """The elements for which the manual promises nothing."""
    if call.expected is not None or not call.inputs[0].is_floating_point():
        return False
    x, y = call.inputs[0].double(), call.inputs[-1].double()
    if call.op in ("gelu", "gelu_tanh"):
        return x == -torch.inf
    if call.op == "mul_add":  # the product is rounded, and may overflow
        product = x * call.inputs[1].double()
        return product.abs() > torch.finfo(compute_type(call.inputs[0].dtype)).max
    if tensorrt and call.op in ("relu", "add_relu"):
        return (x + y).isnan()
    if tensorrt and call.op in ("remainder", "floor_divide", "fmod"):
        divisor = y if len(call.inputs) == 2 else 0.25
        return x.isfinite() & (y != 0) & ((x / divisor).abs() >= 2.0**FMOD_QUOTIENT_BITS)
    return False


def assert_agree(calls, results, *, tensorrt=False, signed_zeros=False):
    faults = []
    for call, result in zip(calls, results, strict=True):
        expected = _expected(call)
        if (result.dtype, result.shape) != (expected.dtype, expected.shape):
            faults.append(f"{call.label}: {result.dtype} {result.shape}, not {expected.dtype}")
            continue
        wrong = ~(_agrees(call, result, expected, signed_zeros) | _exempt(call, tensorrt))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            fitting = [x for x in call.inputs if x.dim() <= wrong.dim()]
            inputs = [x.expand(wrong.shape)[at].item() for x in fitting]
            faults.append(
                f"{call.label}: {wrong.sum()} wrong; at {at} inputs {inputs} gave "
                f"{result[at].item()}, not {expected[at].item()}"
            )
    assert not faults, "\n".join(faults)
