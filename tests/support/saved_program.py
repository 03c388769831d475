"""The model behind tests/saved/version_1.pt2, which later releases must go on loading."""

import torch
import torch.nn.functional as F

import torch_elemwise as te


class Saved(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor([0.5, 0.25, 0.125]))

    @te.fuse
    def gate(self, x, factor):
        hidden = (F.silu(x) * factor).clamp(max=1e3).to(torch.bfloat16)
        q = te.quantize(hidden, self.scale, -3, axis=0, quant_max=100, rounding="half_away")
        return hidden, q

    def forward(self, x):
        masked = te.tril(te.sub(1, x), x.shape[1] - 3, fill=-2.5)
        hidden, q = self.gate(masked, x.shape[1])
        total = te.qadd_relu(q, self.scale, -3, x, 1, 0, 0.1, 5, out_dtype=torch.uint8, axis=0)
        return te.cast(te.where(te.gt(x, 0), hidden, 7), torch.float64), te.dequantize(
            total, 0.1, 5
        )


def sample(columns):
    return torch.linspace(-4, 4, 3 * columns).view(3, columns)


def export(strict=False):
    shapes = [{1: torch.export.Dim.DYNAMIC}]
    return torch.export.export(Saved(), (sample(5),), dynamic_shapes=shapes, strict=strict)
