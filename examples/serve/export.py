"""Compile a model that holds our ops into a package that runs without Python.

python examples/serve/export.py FOLDER
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_elemwise as te


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width))
        data, scale = te.quantize_blocks(torch.randn(2 * width, width) / 16, "int4", 32)
        self.register_buffer("data", data)
        self.register_buffer("scale", scale)

    @te.fuse
    def norm(self, x: Tensor) -> Tensor:
        return self.gain * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    @te.fuse
    def gate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return nn.functional.silu(gate) * up

    def forward(self, x: Tensor) -> Tensor:
        weight = te.dequantize_blocks(self.data, self.scale, "int4", 32)
        hidden = self.gate(te.fake_quantize_blocks(self.norm(x), "mxfp8") @ weight.t())
        return hidden + te.dequantize(te.qrelu(te.quantize(x, 0.05), 0.05, 0, 0.1, 0), 0.1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    model, x = Block(256).eval(), torch.randn(45, 256)
    # The package takes any number of rows.
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(model, (torch.randn(32, 256),), dynamic_shapes=[rows])
    torch._inductor.aoti_compile_and_package(exported, package_path=str(folder / "model.pt2"))
    torch.save((x, model(x)), folder / "sample.pt")


if __name__ == "__main__":
    main()
