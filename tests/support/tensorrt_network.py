"""Evaluates a TensorRT network definition on the CPU, layer by layer.

Where TensorRT leaves a result unspecified this fails, or gives the least helpful one. It also
refuses what either flavour's documents rule out, and has the faults that show in the CUDA source
of TensorRT-RTX's engines.
"""

import functools
import operator

import numpy as np
import torch
import torch.nn.functional as F

from tests.support import format_oracle

DTYPES = {
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FLOAT": torch.float32,
    "FP8": torch.float8_e4m3fn,
    # Elements of 4 bits are held one by one.
    "INT4": torch.int16,
    "FP4": torch.float64,
}
_FORMATS = {"FP8": "fp8_e4m3", "INT4": "int4", "FP4": "nvfp4"}


def _divide(x, y):
    if x.is_floating_point():
        # TensorRT-RTX inverts a divisor that broadcasts, a constant or not, if a sum or product
        # reads the quotient. A model's next op may be one.
        return x / y if y.shape == torch.broadcast_shapes(x.shape, y.shape) else x * (1 / y)
    assert not ((y == 0) | ((y == -1) & (x == torch.iinfo(x.dtype).min))).any()
    return torch.div(x, y, rounding_mode="trunc")


def _rounded_once(function):
    def apply(*operands):
        assert operands[0].is_floating_point()
        return function(*[x.double() for x in operands]).to(operands[0].dtype)

    return apply


def _halved_last(gelu):
    """As x * (1 + erf) * 0.5, whose first product may overflow."""
    return lambda x: _rounded_once(lambda x: 2 * gelu(x))(x) * 0.5


_OPERATIONS = {
    "SUM": operator.add,
    "SUB": operator.sub,
    "PROD": operator.mul,
    "DIV": _divide,
    "FLOOR_DIV": lambda x, y: (x / y).floor() if x.is_floating_point() else x // y,
    "POW": _rounded_once(torch.pow),
    "MIN": torch.fmin,
    "MAX": torch.fmax,
    "GREATER": operator.gt,
    "LESS": operator.lt,
    "EQUAL": operator.eq,
    "AND": operator.and_,
    "OR": operator.or_,
    "XOR": operator.xor,
    "NOT": operator.invert,
    "RECIP": torch.reciprocal,
    "RELU": lambda x: torch.where(x > 0, x, 0),
    "GELU_ERF": _halved_last(lambda x: x * torch.special.ndtr(x)),
    "GELU_TANH": _halved_last(functools.partial(F.gelu, approximate="tanh")),
    **{
        name.upper(): getattr(torch, name)
        for name in ("neg", "abs", "ceil", "floor", "round", "isnan", "sign")
    },
    **{
        name.upper(): _rounded_once(getattr(torch, name))
        for name in (
            "sqrt",
            "exp",
            "log",
            "sin",
            "cos",
            "asin",
            "acos",
            "tan",
            "atan",
            "erf",
            "sigmoid",
            "tanh",
        )
    },
}


def _elementwise(layer, x, y):
    assert (x.dtype, x.dim()) == (y.dtype, y.dim())
    return _OPERATIONS[layer.op.name](x, y)


def _constant(layer):
    dtype, shape = DTYPES[layer.get_output(0).dtype.name], tuple(layer.shape)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(np.array(layer.weights)).reshape(shape)


def _cast(layer, x):
    dtype = DTYPES[layer.to_type.name]
    if torch.uint8 in (x.dtype, dtype):
        assert {x.dtype, dtype} <= {torch.uint8, torch.float16, torch.float32}, "a cast of uint8"
    if not dtype.is_floating_point and dtype != torch.bool and x.numel():
        assert torch.iinfo(dtype).min <= x.min().item() <= x.max().item() <= torch.iinfo(dtype).max
    return x.to(dtype)


def _shuffle(layer, x, shape=None):
    x = x.permute([layer.first_transpose[i] for i in range(x.dim())])
    if shape is not None:
        sizes = shape.tolist()
    else:  # the length is negative where there is no reshape
        dims = layer.reshape_dims
        sizes = x.shape if dims is None or dims.__len__() < 0 else dims
    copies = layer.zero_is_placeholder
    x = x.reshape([x.shape[i] if size == 0 and copies else size for i, size in enumerate(sizes)])
    return x.permute([layer.second_transpose[i] for i in range(x.dim())])


def _fill(layer, shape, start, step):
    assert layer.operation.name == "LINSPACE"
    (count,) = layer.shape if shape is None else shape.tolist()
    return start + step * torch.arange(count, dtype=start.dtype)


def _along_axis(layer, x, scale):
    assert (scale > 0).all()
    if scale.numel() == 1:
        return scale.reshape(())
    assert x.is_weights, "only weights may have a scale for each channel"
    if scale.dim() > 1:
        length, rest = divmod(x.shape[layer.axis], scale.shape[layer.axis])
        assert rest == 0, "a short block"
        return scale.repeat_interleave(length, layer.axis)
    assert scale.shape == (x.shape[layer.axis],)
    return scale.reshape(-1, *[1] * (x.dim() - 1 - layer.axis))


def _quantize(layer, x, scale, zero_point=None):
    assert zero_point is None or not zero_point.any()
    if layer.to_type.name == "FP8":
        return (x / _along_axis(layer, x, scale)).clamp(-448, 448).to(DTYPES["FP8"])
    steps = (x / _along_axis(layer, x, scale)).round().clamp(-128, 127)
    return steps.nan_to_num(-128).to(torch.int8)


def _dequantize(layer, q, scale, zero_point=None):
    assert zero_point is None or not zero_point.any()
    return q.float() * _along_axis(layer, q, scale)


def _gather(layer, x, index):
    shape = (*x.shape[: layer.axis], *index.shape, *x.shape[layer.axis + 1 :])
    return x.index_select(layer.axis, index.flatten()).reshape(shape)


def _slice(layer, x, start=None, size=None, stride=None, fill=None, axes=None):
    """TensorRT's ONNX parser broadcasts with a stride of 0."""
    given = zip((start, size, stride), ("start", "shape", "stride"), strict=True)
    bounds = [getattr(layer, name) if value is None else value.tolist() for value, name in given]
    dims = (layer.axes or range(x.dim())) if axes is None else axes.tolist()
    for dim, first, count, step in zip(dims, *bounds, strict=True):
        x = x.index_select(dim, first + step * torch.arange(count))
    return x


def _matrix_multiply(layer, x, y):
    return (x.mT if layer.op0.name == "TRANSPOSE" else x) @ (
        y.mT if layer.op1.name == "TRANSPOSE" else y
    )


def _reduce(layer, x):
    """An extreme passes over NaN, as fmax and fmin do."""
    dims = [dim for dim in range(x.dim()) if layer.axes >> dim & 1]
    if layer.op.name == "SUM":
        return x.sum(dims, layer.keep_dims, dtype=x.dtype)
    if layer.op.name == "AVG":
        return x.mean(dims, layer.keep_dims)
    sign = 1 if layer.op.name == "MAX" else -1
    x = torch.where(x.isnan(), -sign * torch.inf, x) if x.is_floating_point() else x
    return (x.amax if sign == 1 else x.amin)(dims, layer.keep_dims)


def _normalization(layer, x, weight, bias):
    """Computes the mean and then the variance about it, in the operand's dtype."""
    assert weight.shape == bias.shape
    assert (weight.dim(), layer.num_groups) == (x.dim(), 1)
    dims = [dim for dim in range(x.dim()) if layer.axes >> dim & 1]
    near = x - x.mean(dims, True)
    return near * (1 / ((near * near).mean(dims, True) + layer.epsilon).sqrt()) * weight + bias


_LAYERS = {
    "ELEMENTWISE": ("IElementWiseLayer", _elementwise),
    "UNARY": ("IUnaryLayer", lambda layer, x: _OPERATIONS[layer.op.name](x)),
    "ACTIVATION": ("IActivationLayer", lambda layer, x: _OPERATIONS[layer.type.name](x)),
    "REDUCE": ("IReduceLayer", _reduce),
    "SELECT": ("ISelectLayer", lambda layer, *operands: torch.where(*operands)),
    "CONSTANT": ("IConstantLayer", _constant),
    "CAST": ("ICastLayer", _cast),
    "IDENTITY": ("IIdentityLayer", lambda layer, x: x),
    "SHUFFLE": ("IShuffleLayer", _shuffle),
    "UNSQUEEZE": (
        "IUnsqueezeLayer",
        lambda layer, x, axes: functools.reduce(torch.unsqueeze, sorted(axes.tolist()), x),
    ),
    "SQUEEZE": ("ISqueezeLayer", lambda layer, x, axes: x.squeeze(axes.tolist())),
    "SHAPE": ("IShapeLayer", lambda layer, x: torch.tensor(x.shape, dtype=torch.int64)),
    "GATHER": ("IGatherLayer", _gather),
    "CONCATENATION": ("IConcatenationLayer", lambda layer, *xs: torch.cat(xs, layer.axis)),
    "SLICE": ("ISliceLayer", _slice),
    "FILL": ("IFillLayer", _fill),
    "QUANTIZE": ("IQuantizeLayer", _quantize),
    "DEQUANTIZE": ("IDequantizeLayer", _dequantize),
    "SOFTMAX": ("ISoftMaxLayer", lambda layer, x: x.softmax(layer.axes.bit_length() - 1)),
    "NORMALIZATION": ("INormalizationLayer", _normalization),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", _matrix_multiply),
}


class Network:
    def __init__(self, trt, definition, owner):
        """`owner` keeps the definition's weights alive."""
        self._trt, self._definition, self.owner = trt, definition, owner
        self._layers = [definition.get_layer(i) for i in range(definition.num_layers)]
        # An activation layer's `type` means something else once it has been downcast.
        self.kinds = [trt.ILayer.type.fget(layer).name for layer in self._layers]
        self.inputs = [definition.get_input(i) for i in range(definition.num_inputs)]

    def __call__(self, *inputs):
        values = {}
        for tensor, value in zip(self.inputs, inputs, strict=True):
            values[tensor.name] = _checked(tensor, value, is_weights=False)
        pending = list(zip(self._layers, self.kinds, strict=True))
        while pending:  # a layer may be added before the constants that it reads
            later = [pair for pair in pending if not self._evaluate(*pair, values)]
            assert len(later) < len(pending)
            pending = later
        count = self._definition.num_outputs
        return [values[self._definition.get_output(i).name] for i in range(count)]

    def _codes(self, layer):
        """TensorRT does not give back weights that NumPy has no dtype for."""
        data, kind = (
            self.owner.ctx.weight_refit_map[f"{layer.name} CONSTANT"],
            layer.get_output(0).dtype.name,
        )
        return torch.from_numpy(format_oracle.levels_of(data, _FORMATS[kind])).to(DTYPES[kind])

    def _evaluate(self, layer, kind, values):
        sources = [x and x.name for x in map(layer.get_input, range(layer.num_inputs))]
        if not all(name in values for name in filter(None, sources)):
            return False
        class_name, function = _LAYERS[kind]
        layer.__class__ = getattr(self._trt, class_name)
        output = layer.get_output(0)
        is_weights = all(values[name].is_weights for name in filter(None, sources))
        if kind == "CONSTANT" and output.dtype.name in _FORMATS:
            function = self._codes
        result = function(layer, *map(values.get, sources))
        values[output.name] = _checked(output, result, is_weights)
        return True


def _checked(tensor, value, is_weights):
    """TensorRT's own inference of types and shapes must agree with ours.

    The result's `is_weights` says whether it comes of constants alone.
    """
    assert value.dtype == DTYPES[tensor.dtype.name], tensor.name
    assert all(its in (-1, ours) for its, ours in zip(tensor.shape, value.shape, strict=True))
    value = value.detach()  # an object of its own, to bear the mark
    value.is_weights = is_weights
    return value
