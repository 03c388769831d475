"""Whole models train on our ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_elemwise as te
from examples import quantization_aware_training as qat


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)  # the tensors are tiny


def scaled(x, variance, gain):
    return x * torch.rsqrt(variance + 1e-5) * gain


def gated(gate, up):
    return F.silu(gate) * up


class Transformer(nn.Module):
    def __init__(self, ours):
        super().__init__()
        torch.manual_seed(0)
        self.ours = ours
        self.embedding, self.head = nn.Embedding(16, 32), nn.Linear(32, 16)
        self.layers = nn.ModuleList(
            nn.ModuleList([nn.Linear(32, 96), nn.Linear(32, 128), nn.Linear(64, 32)])
            for _ in range(2)
        )
        self.gain = nn.Parameter(torch.ones(32))
        self.scaled, self.gated = (te.fuse(f) if ours else f for f in (scaled, gated))

    def forward(self, tokens):
        ops = te if self.ours else torch
        x = self.embedding(tokens)
        for attention, up, down in self.layers:
            q, k, v = attention(self.norm(x)).chunk(3, -1)
            scores = ops.div(q @ k.mT, math.sqrt(32))
            if self.ours:
                scores = te.tril(scores, fill=-math.inf)
            else:
                scores = scores.masked_fill(torch.ones(8, 8).triu(1).bool(), -math.inf)
            x = ops.add(x, scores.softmax(-1) @ v)
            x = ops.add(x, down(self.gated(*up(self.norm(x)).chunk(2, -1))))
        return self.head(te.gelu(x) if self.ours else F.gelu(x))

    def norm(self, x):
        return self.scaled(x, (te if self.ours else torch).pow(x, 2).mean(-1, True), self.gain)


def loss_curve(model):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=3e-3), []
    for _ in range(60):
        tokens = (torch.randint(16, (32, 1)) + 3 * torch.arange(9)) % 16
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_a_transformers_loss_follows_the_stock_ones():
    ours, stock = (loss_curve(Transformer(ours)) for ours in (True, False))
    assert ours[-1] < ours[0] / 10
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=0)


def test_quantization_aware_training_then_integer_ops():
    network, x, loss = qat.train(learn_scales=True)
    assert loss < qat.train(learn_scales=False)[2] / 2
    assert network.on_integers(x).equal(network(x))
