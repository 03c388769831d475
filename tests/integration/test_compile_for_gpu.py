"""What Inductor makes of our ops for a GPU, as far as that shows without one."""

import ast
import re

import pytest
import torch
from torch._inductor import ir

import torch_elemwise as te
from tests.integration import graph_cases
from tests.integration.absent_gpu import OnHost, compile_for_gpu, needs_triton, ptx_of, run_on_cpu
from tests.support.checks import ELEMENTWISE, INF, NAN, assert_same_bits, edge_values
from tests.support.oracle import IN_FLOAT64
from torch_elemwise._ir.table import OPS

pytestmark = needs_triton
x, q, scales = graph_cases.inputs()


def captured(function, *arguments, **options):
    """Checks that each graph becomes one CUDA graph, which holds our calls and no CPU tensor."""
    graphs, given = compile_for_gpu(function, *arguments, mode="reduce-overhead", **options)
    for graph in graphs:
        assert graph.refusal is None
        ast.parse(graph.code)  # a program's text must not break out of a comment
        (signature,) = graph.captured
        tensors = [*signature.input_nodes.values(), *signature.output_nodes]
        assert {tensor.get_device().type for tensor in tensors} == {"cuda"}
        assert not [x for x in graph.outside if isinstance(x.node, ir.FallbackKernel)]
    return graphs, given


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)
        assert result.stride() == wanted.stride()


def test_literal_numbers_stay_inside_the_cuda_graph():
    def function(x, q, scales):
        edges = [te.remainder(x.double(), y) for y in (5e-324, -INF, NAN, 2**63 + 2**11)]
        edges += [te.floor_divide(-0.0, x), te.lt(q.long() | (2**63 - 1), 2**63)]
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
    result, *saved = run_on_cpu(forward, given)
    saved.sort(key=torch.is_tensor)
    *_, grad = filter(torch.is_tensor, run_on_cpu(backward, [*saved, x]))
    expected = graph_cases.trained(leaf, 0.05, 3)
    assert_same_bits(result, expected.detach())
    assert_same_bits(grad, *torch.autograd.grad(expected, leaf, x))


@pytest.mark.parametrize("op", [te.mul, te.tril])
def test_an_expanded_op_saves_nothing_on_the_cpu(op):
    # Inductor would move it in the forward graph, and not tell the backward graph.
    arguments = x.clone().requires_grad_(), OnHost(torch.tensor(1)), OnHost(torch.tensor(2))
    (_, backward), _ = captured(lambda x, m, n: op(x, m + n), *arguments)
    saved = backward.module.graph.find_nodes(op="placeholder")
    assert {node.meta["val"].device.type for node in saved} == {"cuda"}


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


def instructions(function, *arguments, **options):
    """Those on floats in the Triton kernels, and the graph with its arguments."""
    (graph,), given = compile_for_gpu(function, *arguments, options=options)
    return set(re.findall(r"\b[a-z][\w.]*\.f(?:32|64)\b", ptx_of(graph))), graph, given


# The ops whose results the manual only bounds, and the one that an expansion may round twice.
_BOUNDED = {*IN_FLOAT64, "add_sigmoid", "add_tanh", "add_hardswish", "mul_add"}
EXACT = [name for name in ELEMENTWISE if name not in _BOUNDED and OPS[name].family != "bits"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exact_ops_get_only_exact_instructions(dtype):
    def function(a, b, c):
        results = [getattr(te, x)(*(a, b, c)[: OPS[x].arity]) for x in EXACT if x != "where"]
        results += [te.where(a > 0, b, c), te.add(te.mul(a, c), b), te.sub(c, te.mul(a, 0.3))]
        return results + [te.cast(a, to) for to in (torch.float16, torch.float32, torch.int32)]

    edges = edge_values(dtype)
    inputs = [tensor.flatten() for tensor in torch.meshgrid(edges, edges, indexing="ij")]
    inputs.append(inputs[0].roll(7))
    found, graph, given = instructions(function, *inputs)
    assert {"add", "mul", "sqrt", "setp"} <= {name.split(".")[0] for name in found}
    assert not [name for name in found if re.search("ftz|approx|full|fma", name)]
    # Triton 3.6 would lose the sign of a zero in this.
    assert not graph.module.graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
    assert_same(run_on_cpu(graph, given), function(*inputs))


def test_a_quotient_does_not_become_a_product_with_the_reciprocal():
    found, graph, _ = instructions(lambda a: te.div(a, 3), x.double())
    assert not found
    assert "elemwise.div.default" in graph.code


def test_the_differences_that_the_manual_lists_and_their_switches():
    def function(a, b):
        return te.tanh(a), te.rsqrt(a), te.add(a * b, b)

    found = instructions(function, x, x + 1)[0]
    assert {"fma.rn.ftz.f32", "div.full.f32", "fma.rn.f32"} <= found
    switches = {"eager_numerics.disable_ftz": True, "eager_numerics.division_rounding": True}
    found = instructions(function, x, x + 1, **switches)[0]
    # tanh keeps two flushing instructions, for operands that are far from subnormal.
    assert {name for name in found if re.search("ftz|full", name)} == {
        "ex2.approx.ftz.f32",
        "rcp.approx.ftz.f32",
    }
    found = instructions(lambda a, b: te.add(a * b, b), x, x + 1, emulate_precision_casts=True)[0]
    assert found == {"mul.rn.f32", "add.rn.f32"}
