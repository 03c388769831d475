"""The model behind tests/saved/version_2.pt2: each statement that version 2 added, and each op of
the block formats."""

import torch

import torch_elemwise as te

_UNARY = """expm1 log1p log2 log10 exp2 tan atan sinh cosh erfc erfinv sign trunc asinh acosh atanh
logsigmoid mish elu isnan isinf isfinite lgamma digamma sum amax amin rounded detach contiguous
channels_last encode_e8m0 encode_e2m1"""
_ON_INTEGERS = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
# x0 and x1 are floats, and x2 holds bytes below 8.
STATEMENTS = [
    *(f"{op}(x0)" for op in _UNARY.split()),
    *(f"{op}(x0, x1)" for op in ("atan2", "logaddexp", "fmod", "copysign")),
    "update(x0, x0)",
    *(f"{op}(x2, 3)" for op in _ON_INTEGERS.split()),
    *(f"{op}(x2)" for op in ("bitwise_not", "pack", "decode_e8m0", "decode_e2m1")),
    *(f"{op}(x0, -0.5, x1)" for op in ("clamp_open", "clamp_split", "add_mul")),
    "with_slopes(x0, x1, 2.0, None, None)",
    "cast(x0, dtype=float8_e4m3fn)",
    "cast(x0, dtype=float8_e5m2)",
]


class Statements(torch.nn.Module):
    def forward(self, x, y, codes):
        results = [
            torch.ops.elemwise.fused(
                [x, y, codes], f"version 2 inputs x0, x1, x2 t0 = {text} return t0"
            )[0]
            for text in STATEMENTS
        ]
        data, scale = te.quantize_blocks(x, "int4", (2, 2))
        back = te.dequantize_blocks(data, scale, "int4", (2, 2), dtype=torch.float16)
        return [*results, data, scale, back, te.fake_quantize_blocks(y, "nvfp4", tensor_scale=0.5)]


def sample():
    x = torch.linspace(-1.5, 2, 24).view(2, 2, 3, 2)
    return x, x.flip(0) + 0.25, (torch.arange(24) % 8).byte().view(x.shape)


def export():
    return torch.export.export(Statements(), sample())
