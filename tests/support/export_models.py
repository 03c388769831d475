"""Small models that the ONNX and TensorRT tests share."""

import torch
from torch import nn
from torch.export import Dim

import torch_elemwise as te
from tests.support.checks import INF


class Lambda(nn.Module):
    """`function` gets the inputs, and then the buffers as keywords."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs, **dict(self.named_buffers()))


def _of_any_shape(scores, bias, codes, diagonal):
    rows, columns = scores.shape[-2:]
    return (
        te.tril(scores, columns - rows, fill=-INF),
        te.triu(scores.half(), diagonal),
        te.tril(te.gt(scores, 0), -1, fill=True),
        te.add_relu(scores, bias),
        te.mul(scores, columns),
        te.sub(rows, codes),
        te.mul(scores, 1 / columns),
        te.mul(scores.half(), columns**-0.5),
        te.div(rows, columns),
        te.tanh(te.remainder(te.div(rows, 7), te.pow(2, rows % 3))),
        te.floor_divide(columns, te.add(rows, 1)),
        te.qadd(codes, 0.25, 0, codes, 0.5, 0, 0.5, 0),
        te.quantize(scores, te.add(te.abs(bias), 0.1), 3, axis=-1),
        *te.fuse(lambda x, b, n: (x * b + n, b < 0))(scores, bias, rows),
    )


def dynamic_inputs(batch, rows, columns):
    generator = torch.Generator().manual_seed(columns)
    scores = torch.randn(batch, rows, columns, generator=generator)
    codes = (scores * 40).clamp(-128, 127).to(torch.int8)
    return scores, torch.randn(columns, generator=generator), codes, torch.tensor([rows - 2])


dynamic_model = Lambda(_of_any_shape)
_sizes = dict(enumerate(Dim(name, min=1, max=64) for name in ("batch", "rows", "columns")))
DYNAMIC_SHAPES = ((_sizes, {0: _sizes[2]}, _sizes, None),)
OTHER_SHAPES = [(1, 1, 9), (3, 7, 2), (2, 64, 64)]


class QuantizedBlock(nn.Module):
    """Two int8 matrix products and a residual, with weights and scales of every kind."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)

        def codes(*shape):
            return torch.randint(-127, 128, shape, generator=generator, dtype=torch.int8)

        self.register_buffer("stored", codes(96, 96))
        self.trained = nn.Parameter(codes(96, 96) / 100)
        self.register_buffer("channel_scales", 2.0 ** -(torch.arange(96) % 3 + 6))
        self.register_buffer("scale", torch.tensor(0.25))
        self.register_buffer("offset", codes(96, 96))
        self.register_buffer("zero_point", torch.tensor(19, dtype=torch.int8))
        self.register_buffer("epsilon", torch.tensor(1e-9, dtype=torch.float64))
        self.eval()

    def forward(self, x):
        hidden = te.fake_quantize(x, self.scale) @ te.dequantize(
            self.stored, self.channel_scales, axis=1
        )
        hidden = te.fake_quantize(te.relu(hidden), 1.0)
        hidden = hidden @ te.fake_quantize(self.trained, self.channel_scales[None])
        q = te.quantize(hidden, 16.0)
        total = te.qadd_relu(q, 16.0, 0, self.offset, 2.0, self.zero_point, 8.0, -128)
        return total, te.add(x, self.epsilon)


def block_input():
    return (torch.randn(96, 96, generator=torch.Generator().manual_seed(1)).round(),)


def assert_equal(results, expected):
    torch.testing.assert_close(tuple(results), tuple(expected), rtol=0, atol=0)
