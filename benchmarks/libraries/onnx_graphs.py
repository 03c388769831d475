"""ONNX Runtime, on graphs that name its fused ops, which an exported graph seldom reaches."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnxruntime
import torch
from torch import Tensor

from benchmarks.case import NO_KERNEL, Call, Unavailable
from benchmarks.kernels import GROUPS, HEAD, KERNELS, NORM_EPS, SCORE_SCALE
from benchmarks.peers import session_options

VERSION = onnxruntime.__version__

EPSILON = f"epsilon={NORM_EPS:f}"
SILU = "com.microsoft.QuickGelu<alpha=1.0>"
# In ONNX's text format. The operands are x0, x1 and x2, and the results y0 and y1.
GRAPHS = {
    "gelu": "y0 = com.microsoft.FastGelu(x0)",
    "swiglu": f"gate = {SILU}(x0) y0 = Mul(gate, x1)",
    "rope": """
        start = Constant<value_ints=[0]>()
        y0 = com.microsoft.RotaryEmbedding(x0, start, x1, x2)""",
    "rms_norm": f"y0 = RMSNormalization<{EPSILON}>(x0, x1)",
    "add_rms_norm": f"""
        y0, , , y1 = com.microsoft.SkipSimplifiedLayerNormalization<{EPSILON}>(x0, x1, x2)""",
    "layer_norm": f"y0 = LayerNormalization<{EPSILON}>(x0, x1, x2)",
    # Its GroupNorm has no CPU kernel, so each group is normalized as an instance.
    "group_norm_silu": f"""
        by_group = Constant<value_ints=[1, {GROUPS}, -1]>()
        by_channel = Constant<value_ints=[-1, 1, 1]>()
        ones = Constant<value_floats={[1.0] * GROUPS}>()
        zeros = Constant<value_floats={[0.0] * GROUPS}>()
        weight = Reshape(x1, by_channel)
        bias = Reshape(x2, by_channel)
        shape = Shape(x0)
        groups = Reshape(x0, by_group)
        normal = InstanceNormalization<{EPSILON}>(groups, ones, zeros)
        image = Reshape(normal, shape)
        scaled = Mul(image, weight)
        shifted = Add(scaled, bias)
        y0 = {SILU}(shifted)""",
    "softmax": "y0 = Softmax(x0)",
    "masked_softmax": f"""
        factor = Constant<value_float={SCORE_SCALE}>()
        scaled = Mul(x0, factor)
        masked = Add(scaled, x1)
        y0 = Softmax(masked)""",
    "cross_entropy": "y0 = SoftmaxCrossEntropyLoss(x0, x1)",
    # Two reductions need no array of absolute values.
    "to_int8": f"""
        last = Constant<value_ints=[-1]>()
        limit = Constant<value_float=127.0>()
        most = ReduceMax(x0, last)
        least = ReduceMin(x0, last)
        negated = Neg(least)
        largest = Max(most, negated)
        y1 = Div(largest, limit)
        scales = Squeeze(y1, last)
        y0 = QuantizeLinear<axis=0, output_dtype={onnx.TensorProto.INT8}>(x0, scales)""",
}
TYPES = {torch.float32: "float", torch.int64: "int64", torch.int8: "int8"}


def declarations(letter: str, tensors: Sequence[Tensor]) -> str:
    return ", ".join(
        f"{TYPES[x.dtype]}{list(x.shape) if x.ndim else ''} {letter}{i}"
        for i, x in enumerate(tensors)
    )


def prepare(name: str, operands: Sequence[Tensor]) -> Call:
    if name not in GRAPHS or operands[0].dtype != torch.float32:
        raise Unavailable(NO_KERNEL)
    inputs, weights = KERNELS[name].split(operands)
    if name == "rope":  # whose op takes tables of the angles' first half
        inputs, weights = operands[:1], [x[0, 0, :, : HEAD // 2] for x in operands[1:]]
    examples = KERNELS[name].function(*operands)
    outputs = [torch.zeros_like(x) for x in (examples if type(examples) is tuple else [examples])]
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        {name} ({declarations("x", inputs)}) => ({declarations("y", outputs)})
        {{ {GRAPHS[name]} }}"""
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x.numpy(), f"x{i}") for i, x in enumerate(weights, len(inputs))
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), session_options())
    binding = session.io_binding()
    for i, x in enumerate(inputs):
        binding.bind_cpu_input(f"x{i}", x.numpy())
    for i, y in enumerate(outputs):
        binding.bind_output(f"y{i}", "cpu", 0, y.numpy().dtype.type, list(y.shape), y.data_ptr())

    def run() -> list[Tensor]:
        session.run_with_iobinding(binding)
        return outputs  # which also keeps them alive, as the binding has only their addresses

    return Call(run)
