"""Learn 4-bit scales with te.fake_quantize, then run the same network on integer tensors."""

from __future__ import annotations

import torch
from torch import Tensor, nn

import torch_elemwise as te

FOUR_BITS = {"quant_min": -8, "quant_max": 7}
WIDTH = 32


class Network(nn.Module):
    """Two branches, added and gated. Each activation has a scale, and each row of weights too."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(8, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, 1)
        # As logarithms, so that they stay positive. They start far too coarse.
        self.log_scales = nn.Parameter(torch.zeros(4))
        self.log_row_scales = nn.Parameter(torch.full((2, WIDTH), -2.0))

    def branch_outputs(self, x: Tensor) -> list[Tensor]:
        return [
            x @ te.fake_quantize(layer.weight, scales, axis=0, **FOUR_BITS).T + layer.bias
            for layer, scales in zip(self.branches, te.exp(self.log_row_scales), strict=True)
        ]

    def forward(self, x: Tensor) -> Tensor:
        scales = te.exp(self.log_scales)
        a, b = (
            te.fake_quantize(y, s, **FOUR_BITS)
            for y, s in zip(self.branch_outputs(x), scales, strict=False)
        )
        total = te.fake_quantize(te.add_relu(a, b), scales[2], -8, **FOUR_BITS)
        return self.head(te.fake_quantize(te.tanh(total), scales[3], -8, **FOUR_BITS))

    def on_integers(self, x: Tensor) -> Tensor:
        scales = te.exp(self.log_scales)
        a, b = (
            te.quantize(y, s, **FOUR_BITS)
            for y, s in zip(self.branch_outputs(x), scales, strict=False)
        )
        total = te.qadd_relu(a, scales[0], 0, b, scales[1], 0, scales[2], -8, **FOUR_BITS)
        gated = te.qtanh(total, scales[2], -8, scales[3], -8, **FOUR_BITS)
        return self.head(te.dequantize(gated, scales[3], -8))


def train(learn_scales: bool) -> tuple[Network, Tensor, float]:
    torch.manual_seed(0)
    x = torch.randn(512, 8)
    target = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3] / 2
    network = Network()
    learned = [p for name, p in network.named_parameters() if learn_scales or "scales" not in name]
    optimizer = torch.optim.Adam(learned, lr=0.02)
    for _ in range(300):
        optimizer.zero_grad()
        loss = (network(x) - target).square().mean()
        loss.backward()
        optimizer.step()
    return network, x, loss.item()


def main() -> None:
    network, x, loss = train(learn_scales=True)
    print(
        f"Loss with learned scales: {loss:.4f}; with fixed ones: {train(learn_scales=False)[2]:.4f}"
    )
    with torch.no_grad():
        print("Activation scales:", [round(s, 3) for s in network.log_scales.exp().tolist()])
        print(
            "The integer network gives the same values:", network.on_integers(x).equal(network(x))
        )


if __name__ == "__main__":
    main()
