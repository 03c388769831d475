"""With `fallback=True`, a function may call what Dynamo compiles."""

import pytest
import torch

import torch_elemwise as te
from tests.support.as_a_user import python


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_callee_runs_compiled(fullgraph):
    torch.compiler.reset()
    graphs, runs = [], []

    def backend(graph, examples):
        graphs.append(graph)
        return lambda *inputs: runs.append(0) or graph(*inputs)

    callee = torch.compile(lambda x: x.sin() * 2, fullgraph=fullgraph, backend=backend)

    def function(x, count):
        count.add_(1)
        return te.mul(callee((x * 2 + 1).tanh()), 3) + count

    x = torch.randn(128, 128, requires_grad=True)
    for _ in range(12):  # each layer of a model has a fused function of its own
        found, expected = (
            run(x, torch.zeros(128, 128)) for run in (te.fuse(function, fallback=True), function)
        )
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (found, expected)])
    assert (len(graphs), len(runs)) == (1, 24)


def test_cond_where_dynamo_is_not_imported_yet():
    script = """if True:
        import sys, torch, torch_elemwise as te
        x = torch.ones(128, 128)
        def function(x):
            y = (x * 2 + 1).relu()
            return torch.cond(y.sum() > 0, lambda a: a * 2, lambda a: a + 1, (y,)) + 1
        assert "torch._dynamo" not in sys.modules
        fused = te.fuse(function, fallback=True)
        print([fused(x).mean().item() for _ in range(3)])
    """
    assert python("-c", script).stdout.strip() == "[7.0, 7.0, 7.0]"
