"""torch.compile."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import torch_elemwise as te
from benchmarks import flow_cases
from tests.support.checks import INF, NAN, assert_same_bits
from tests.support.custom_gradients import Reversed, Rounded
from tests.support.fuse_graphs import random_expression
from tests.support.spellings import SPELLINGS, Norm, inverting, x, y


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


@te.fuse
def gate(a, b, s):
    return F.silu(a) * b * (1 - s), (a > s).to(b.dtype)


def model(a, b, s):
    hidden, mask = gate(te.gelu_tanh(a), b, s)
    scores = te.tril(te.mul_add(hidden, s, mask), a.shape[1] - a.shape[0], fill=-math.inf)
    return te.fake_quantize(
        te.add(scores.softmax(-1), te.clamp(b, 0, s)), 2**-12, quant_dtype=torch.int16
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_forward_and_backward_with_dynamic_shapes_and_numbers(backend):
    function, counter = compiled(model, backend, dynamic=True)
    torch.manual_seed(0)
    for rows, columns, s in [(3, 5, 0.25), (4, 70, 0.5), (9, 11, 1.5)]:
        inputs = [torch.randn(size, requires_grad=True) for size in [(rows, columns), (columns,)]]
        upstream = torch.randn(rows, columns)
        results = [f(*inputs, s) for f in (function, model)]
        torch.testing.assert_close(*results, atol=2**-12, rtol=0)
        torch.testing.assert_close(*[torch.autograd.grad(r, inputs, upstream) for r in results])
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("mul", [te.mul, torch.ops.elemwise.mul, te.fuse(lambda a, s: a * s)])
def test_no_stale_number_and_no_compile_for_each(mul, backend):
    for numbers in ([1.5, 2.5, 3.5, 4.5], [2, 3, 4, 5]):
        torch.compiler.reset()
        function, counter = compiled(lambda a, s: mul(a * s, s), backend)
        assert [function(torch.ones(1), s).item() for s in numbers] == [s * s for s in numbers]
        assert counter.frame_count <= 2


def test_every_spelling_in_a_fused_function():
    functions = [te.fuse(function) for function in SPELLINGS if function is not inverting]
    together, counter = compiled(lambda a, b: [function(a, b) for function in functions], "eager")
    for result, function in zip(together(x, y), functions, strict=True):
        assert_same_bits(result, function(x, y))
    targets = [node.target for node in counter.graphs[0].graph.nodes]
    assert targets.count(torch.ops.elemwise.fused) == len(functions)


@pytest.mark.skipif(
    torch.__version__ < "2.14", reason="its Dynamo lacks these operators on objects"
)
def test_inverting_in_a_fused_function():
    assert_same_bits(compiled(te.fuse(inverting), "eager")[0](x, y), inverting(x, y))


def test_a_fused_method_reads_its_module_afresh():
    module = Norm()
    function, _ = compiled(module)
    function(x).sum().backward()
    assert module.weight.grad.equal(x)
    module.weight, module.eps = torch.nn.Parameter(y), 3.0
    assert_same_bits(function(x), module.plain(x))


def test_a_function_that_is_fused_inside_the_compiled_one():
    function, _ = compiled(lambda a, b: te.fuse(lambda c: c.exp() * b)(a))
    assert_same_bits(function(x, y), te.mul(te.exp(x), y))


def test_captured_numbers_stay_dynamic():
    def function(a, s):
        count = a.shape[0]
        return te.fuse(lambda b: b * s + count)(a)

    compiled_function, counter = compiled(function, dynamic=True)
    for count, s in [(3, 0.5), (4, 1.5), (6, 2.5)]:
        assert_same_bits(compiled_function(x[:count].clone(), s), x[:count] * s + count)
    assert counter.frame_count == 1


def test_out():
    def function(a, b):
        return te.mul(te.add(a, 1, out=a[:]), 2, out=b)

    a, b = torch.ones(3), torch.empty(3)
    compiled(function, "inductor")[0](a, b)
    assert (a.tolist(), b.tolist()) == ([2] * 3, [4] * 3)


def test_random_graphs():
    for seed in range(5):
        torch.compiler.reset()
        expression = random_expression(seed, max_elements=50)
        for function in (expression, te.fuse(expression)):
            results = compiled(lambda *inputs, f=function: f(*inputs))[0](*expression.inputs)
            for result, expected in zip(results, expression(*expression.inputs), strict=True):
                assert_same_bits(result, expected)


def test_inductor_fuses_through_cheap_ops_and_calls_the_rest():
    def function(a, q):
        cheap = te.relu(te.mul_add(a.cos(), 2, te.clamp(a, 0, 1))).sin()
        return cheap, te.gelu_tanh(a), te.remainder(a, 3), te.qadd(q, 0.1, 0, q, 0.1, 0, 0.3, 0)

    inputs = torch.randn(100, 100), torch.ones(100, 100, dtype=torch.int8)
    results, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), *inputs)
    torch.testing.assert_close(results, function(*inputs))
    called = {name for name in te.__all__ if f"= torch.ops.elemwise.{name}.default(" in code}
    assert called == {"gelu_tanh", "remainder", "qadd"}


@pytest.mark.parametrize("dtype", [torch.int8, torch.float64])
def test_inductor_calls_the_cast_that_saturates(dtype):
    a = torch.randn(100, 100) * 1e10
    function = torch.compile(lambda a: te.cast(a, dtype), fullgraph=True)
    result, (code,) = run_and_get_code(function, a)
    assert_same_bits(result, te.cast(a, dtype))
    assert ("= torch.ops.elemwise." in code) == (dtype == torch.int8)


def test_inductor_calls_a_fused_program_past_the_dispatcher():
    function = te.fuse(lambda a, factor: (a * factor).softmax(-1))
    inputs = torch.randn(9, 600), 0.5
    results, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), *inputs)
    assert_same_bits(results, function(*inputs))
    assert "= torch.ops.elemwise.fused([" in code


def test_special_values_hold_in_inductors_code():
    def function(a, b, small):
        floats = [te.minimum(a, b), te.maximum(a, b), te.clamp(a, 0, 6), te.relu(a)]
        floats += [
            te.remainder(a, b),
            te.pow(a, 0.5),
            te.hardswish(a),
            te.silu(a),
            te.tril(a[None]),
        ]
        return (
            *floats,
            te.cast(a, torch.int32),
            te.lt(small, 256),
            te.eq(b.half(), 2.0001),
            te.mul(a.half(), 131072.0),
        )

    a = torch.tensor([0.0, -0.0, NAN, -INF, INF, -6, 0.25, 1e30] * 9)[:67]
    b = torch.tensor([-0.0, 0.0, 2, 1, 3, 3, NAN, INF] * 9)[:67]
    inputs = a, b, torch.arange(67, dtype=torch.uint8)
    for result, expected in zip(
        torch.compile(function, fullgraph=True)(*inputs), function(*inputs), strict=True
    ):
        torch.testing.assert_close(result, expected, equal_nan=True)
        assert result[expected == 0].signbit().equal(expected[expected == 0].signbit())


@pytest.mark.parametrize("backend", ["aot_eager", "elemwise"])
def test_a_fused_function_inside_checkpoint_and_cond(backend):
    fused = te.fuse(lambda a: F.sigmoid(a) * y)

    def function(a):
        hidden = checkpoint(fused, a, use_reentrant=False)
        return torch.cond(a.sum() > 0, fused, lambda b: b.cos(), (hidden,))

    run, counter = compiled(function, backend)
    for sign in (1, -1):
        a = (x * sign).requires_grad_()
        hidden = a.sigmoid() * y
        results = run(a), hidden.sigmoid() * y if sign == 1 else hidden.cos()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*[torch.autograd.grad(r.sum(), a) for r in results])
    assert counter.graphs[0].print_readable(print_output=False).count("elemwise.fused") == 2


def test_a_compiled_fused_function_keeps_its_meaning():
    class Model(torch.nn.Module):
        calls = 0

        @te.fuse
        def forward(self, a, b):
            self.calls += 1
            self.last = hidden = a * 2
            alias = hidden.to(a.dtype)
            alias += b if isinstance(b, torch.Tensor) else 0
            return hidden * self.calls + (a.round() - a).detach()

    module, plain = Model(), Model()
    run, a = compiled(module)[0], x.clone().requires_grad_()
    for _ in range(3):
        results = run(a, y), Model.forward.__wrapped__(plain, a, y)
        torch.testing.assert_close((results[0], module.last), (results[1], plain.last))
        torch.testing.assert_close(*[torch.autograd.grad(r.sum(), a) for r in results])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: a.sort().values * 2, "sort"),
        (lambda a: Rounded.apply(a) * 2, "Rounded"),
        (lambda a: Rounded.apply(a * 2), "Rounded"),
        (lambda a: Reversed.apply(a * 2) * 3, "autograd.Function"),
        (lambda a: (a * 2).i0_() * 3, "i0_"),
    ],
)
def test_a_refusal_under_the_compiler_names_its_cause(function, message):
    fused, a = te.fuse(function), x.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match=message):
        torch.compile(lambda b: fused(b) + 1, backend="aot_eager")(a)
    assert a.equal(x)


def test_a_graph_break_leaves_the_whole_function_to_eager_fusion():
    def function(a):
        hidden = a.exp()
        torch._dynamo.graph_break()
        return hidden * a

    fused = te.fuse(function)
    assert_same_bits(torch.compile(lambda a: fused(a) + 1, backend="eager")(x), te.exp(x) * x + 1)
    assert "t1 = mul(t0, x0)" in str(fused)


def test_export_keeps_none_of_the_unfused_ops():
    module = te.fuse(torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardsigmoid(), torch.nn.Tanh()))
    for strict in (False, True):
        nodes = torch.export.export(module, (x,), strict=strict).graph.nodes
        assert [str(n.target) for n in nodes if "." in str(n.target)] == ["elemwise.fused.default"]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, w, s: te.mul(a, s),
        lambda a, w, s: te.mul(a, w),
        lambda a, w, s: te.tril(te.mul_add(a, w, s)),
        lambda a, w, s: torch.ops.elemwise.mul.default(a, w) * s,
        te.fuse(lambda a, w, s: (a * s).tanh() * w),
        torch.compile(lambda a, w, s: F.gelu(a * s) * w, backend="elemwise"),
    ],
)
def test_compiled_autograd(function):
    def gradients(s):
        a, w = x.view(2, 3).clone().requires_grad_(), y[:3].clone().requires_grad_()
        return a, w, function(a, w, s).sum()

    for s in (0.5, 1.5, 2.5):
        *leaves, loss = gradients(s)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        *expected, loss = gradients(s)
        loss.backward()
        torch.testing.assert_close([a.grad for a in leaves], [a.grad for a in expected])


def test_views_and_writes_under_inductor_with_changing_shapes_and_numbers():
    def function(p, grad, mean, square, cos, count, rate):
        step(p, grad, mean, square, count, rate)
        return turn(p, cos, cos * 2)

    step, turn = te.fuse(flow_cases.adamw), te.fuse(flow_cases.rope)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for count, rows in enumerate([3, 5, 9], 2):
        theirs = [torch.rand(rows, 12) for _ in range(5)]
        ours = [x.clone() for x in theirs]
        results = compiled(*ours, count, 0.1 / count), function(*theirs, count, 0.1 / count)
        torch.testing.assert_close((results[0], ours), (results[1], theirs))


def test_views_inside_checkpoint_and_cond():
    def function(x, is_turned):
        h = torch.utils.checkpoint.checkpoint(gate, x, use_reentrant=False)
        return torch.cond(is_turned, lambda h: gate(h) * 2, lambda h: gate(-h), (h,))

    gate, x = te.fuse(flow_cases.chunked_swiglu), torch.randn(3, 8, requires_grad=True)
    result = torch.compile(function, backend="aot_eager", fullgraph=True)(x, torch.tensor(True))
    expected = flow_cases.chunked_swiglu(flow_cases.chunked_swiglu(x)) * 2
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in (result, expected)])
