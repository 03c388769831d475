"""The backend's memory and passes in training, and the rewrites that save them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measure import peak_bytes
from tests.support.graphs import passes_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


class Tied(nn.Embedding):
    """It returns its logits beside its loss, as the models of transformers do."""

    def forward(self, tokens):
        logits = F.linear(super().forward(tokens).tanh(), self.weight)
        return F.cross_entropy(logits.float(), tokens), logits


class Recurrent(nn.Linear):
    def forward(self, x):
        for _ in range(6):
            x = super().forward(x).tanh()
        return (x.sum(),)


class Deep(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = F.silu(layer(x))
        return (x.mean(),)


@pytest.mark.parametrize(
    ("make", "x", "has_autocast"),
    [
        (lambda: Tied(2048, 64), torch.arange(8), True),
        (lambda: Tied(512, 8), torch.arange(512), False),
        (lambda: Recurrent(256, 256), torch.ones(2, 256), False),
        (lambda: Deep(*[nn.Linear(128, 128) for _ in range(4)]), torch.ones(128, 128), False),
    ],
    ids=["tied weights", "large logits", "a shared weight", "saved tensors"],
)
def test_training_takes_no_more_memory_than_eager(make, x, has_autocast):
    def step(run):
        with torch.autocast("cpu", enabled=has_autocast):
            loss = run(x)[0]
        return torch.autograd.grad(loss, list(model.parameters()))

    model = make()
    compiled = torch.compile(model, backend="elemwise")
    torch.testing.assert_close(step(compiled), step(model))
    # The order of the small vectors differs. One more large tensor would add a tenth or more.
    assert peak_bytes(lambda: step(compiled)) <= 1.01 * peak_bytes(lambda: step(model))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("targets", [[3, -100, 0, 39], [-100] * 4])
def test_the_gradient_of_a_class_loss(reduction, targets):
    def function(x):
        return F.nll_loss(x * 2, torch.tensor(targets), reduction=reduction)

    x = torch.randn(4, 40, requires_grad=True)
    results = [f(x) for f in (torch.compile(function, backend="elemwise"), function)]
    seed = torch.randn_like(results[0])
    torch.testing.assert_close(*[torch.autograd.grad(y, x, seed) for y in results], rtol=0, atol=0)


def test_adamw_writes_each_tensor_in_place():
    models = [nn.Sequential(*[nn.Linear(64, 64, bias=False) for _ in range(5)])]
    models.append(copy.deepcopy(models[0]))
    for pair in zip(*[x.parameters() for x in models], strict=True):
        pair[0].grad = pair[1].grad = torch.randn(64, 64)
    ours, theirs = (torch.optim.AdamW(x.parameters()) for x in models)
    step = torch.compile(ours.step, backend="elemwise")
    for run in (step, theirs.step) * 2:
        run()
    torch.testing.assert_close(*[x.state_dict()["state"] for x in (ours, theirs)])
    torch.testing.assert_close(*[x.state_dict() for x in models])
    assert peak_bytes(step) < models[0][0].weight.nbytes
    assert not passes_of(step)[1:]


def swapped(a, b):
    old = a * 1
    a.copy_(b)
    b.copy_(old)


def read_after_its_new_value_is_known(a, b):
    new, old = a * 2, a.t()
    product = old @ b
    a.copy_(new)
    b.add_(1)
    return product @ a, b * a


@pytest.mark.parametrize("function", [swapped, read_after_its_new_value_is_known])
def test_a_write_stays_behind_the_readers_of_the_old_value(function):
    ours = [torch.randn(4, 4) for _ in range(2)]
    theirs, compiled = copy.deepcopy(ours), torch.compile(function, backend="elemwise")
    torch.testing.assert_close((compiled(*ours), ours), (function(*theirs), theirs))


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_layer_gives_a_tensor_that_may_be_written_to(has_bias):
    model, x = nn.Sequential(*[nn.Linear(4, 4, has_bias) for _ in range(2)]), torch.randn(2, 3, 4)
    found = []
    for run in (torch.compile(model, backend="elemwise"), model):
        result = run(x).mul_(2)
        found.append((result, torch.autograd.grad(result.sum(), list(model.parameters()))))
    torch.testing.assert_close(*found, rtol=0, atol=0)
