"""What Inductor makes of our ops for a GPU, as far as that shows without one."""

import re

import pytest
import torch
from torch._inductor import ir

import torch_elemwise as te
from tests.integration import graph_cases
from tests.integration.absent_gpu import OnHost, compile_for_gpu, needs_triton, run_on_cpu
from tests.support.checks import INF, NAN, assert_same_bits

pytestmark = needs_triton
x, q, scales = graph_cases.inputs()


def captured(function, *arguments, **options):
    """Checks that each graph becomes one CUDA graph, which holds our calls and no CPU tensor."""
    graphs, given = compile_for_gpu(function, *arguments, mode="reduce-overhead", **options)
    for graph in graphs:
        assert graph.refusal is None
        (signature,) = graph.captured
        tensors = [*signature.input_nodes.values(), *signature.output_nodes]
        assert {tensor.get_device().type for tensor in tensors} == {"cuda"}
        assert not [x for x in graph.outside if isinstance(x.node, ir.FallbackKernel)]
    return graphs, given


def devices(nodes):
    return {x.meta["val"].device.type for x in nodes if torch.is_tensor(x.meta["val"])}


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)
        assert result.stride() == wanted.stride()


def test_literal_numbers_stay_inside_the_cuda_graph():
    def function(x, q, scales):
        edges = [te.remainder(x.double(), y) for y in (5e-324, -INF, NAN, 2**63 + 2**11)]
        edges += [te.floor_divide(-0.0, x), te.lt(q, 2**63)]
        return graph_cases.mixed(x, q, scales, 0.05, 3) + edges

    (graph,), given = captured(function, x, q, scales)
    assert not graph.outside
    assert_same(run_on_cpu(graph, given), function(x, q, scales))


def test_a_literal_number_is_still_checked():
    with pytest.raises(RuntimeError, match="zero_point is 300, which lies outside int8"):
        captured(lambda x: te.quantize(x, 0.05, 300), x)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_number_that_changes_reaches_the_cuda_graph_as_an_input(kind):
    first = 0.05 if kind is float else OnHost(torch.tensor(0.05))
    (graph,), given = captured(graph_cases.mixed, x, q, scales, first, 3, dynamic=True)
    # Inductor records a graph for each value of the integers that it is given.
    names = [node.meta["val"] for node in graph.module.graph.find_nodes(op="placeholder")]
    (place,) = [i for i, value in enumerate(given) if isinstance(value, int) and value == 3]
    assert names[place].node.expr in graph.captured[0].symbol_inputs
    for s, n in [(0.05, 3), (0.7, 5)]:
        given[place] = n
        given = [torch.tensor(s, dtype=x.dtype) if getattr(x, "ndim", 1) == 0 else x for x in given]
        assert_same(run_on_cpu(graph, given), graph_cases.mixed(x, q, scales, kind(s), n))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_pass_is_captured_too(dynamic):
    leaf = x.clone().requires_grad_()
    (forward, backward), given = captured(graph_cases.trained, leaf, 0.05, 3, dynamic=dynamic)
    assert "elemwise.fused" in backward.code
    # Inductor moves what the forward graph saves, and does not tell the backward graph.
    assert devices(backward.module.graph.find_nodes(op="placeholder")) == {"cuda"}
    result, *saved = run_on_cpu(forward, given)
    saved.sort(key=torch.is_tensor)
    *_, grad = filter(torch.is_tensor, run_on_cpu(backward, [*saved, x]))
    expected = graph_cases.trained(leaf, 0.05, 3)
    assert_same_bits(result, expected.detach())
    assert_same_bits(grad, *torch.autograd.grad(expected, leaf, x))


def _into_out(x, s):
    torch.ops.elemwise._remainder_out.default(out := torch.empty_like(x), x, s)
    return out


@pytest.mark.parametrize(
    "function", [_into_out, te.fuse(lambda x, s: (te.remainder(x, s), te.remainder(s, 2)))]
)
def test_nothing_is_captured_where_a_cpu_tensor_has_to_stay(function):
    (graph,), _ = compile_for_gpu(function, x, OnHost(torch.tensor(0.7)), mode="reduce-overhead")
    assert "reads a 0-dim CPU tensor" in graph.refusal


def test_numbers_travel_by_value_where_there_is_no_cuda_graph():
    (graph,), _ = compile_for_gpu(te.quantize, x, OnHost(torch.tensor(0.7)))
    assert re.search(r"elemwise\.quantize\.default\(arg\w+, arg\w+", graph.code)
