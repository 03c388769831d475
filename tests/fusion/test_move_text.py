"""Programs with sizes and moves: by a plan, and as the library runs them without Python."""

import pytest
import torch
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
from tests.support.generated_flows import arguments, function_of, source
from tests.support.graphs import Of, ours
from tests.support.move_statements import STATEMENTS, in_pytorch
from tests.support.row_functions import FUNCTIONS, inputs
from torch_elemwise._runtime.extension import _C

fused = torch.ops.elemwise.fused


def without_python(given, text, weak=0):
    return _C.run_unplanned(text, given, weak)


both_ways = pytest.mark.parametrize("run", [fused, without_python])


@both_ways
def test_every_statement(run):
    for rows, columns in [(7, 6), (5, 9), (6, 2), (20, 20)]:
        given = [torch.randint(-99, 99, (rows, columns, 4)).float(), torch.randn(2, 4)]
        results, expected = run(given, STATEMENTS), in_pytorch(*given)
        torch.testing.assert_close(list(results), expected, rtol=0, atol=0)
        assert all(x.is_contiguous() for x in results)
        assert len({x.untyped_storage().data_ptr() for x in (*given, *results)}) == 10


@both_ways
def test_a_permute_at_the_end_gives_the_strides(run):
    text = "version 3 inputs x0 t0 = neg(x0) t1 = permute(t0, 2, 0, 1) return t1"
    (result,) = run([x := torch.randn(4, 3, 2).permute(2, 1, 0)], text)
    torch.testing.assert_close(result, (-x).contiguous().permute(2, 0, 1), check_stride=True)


def test_derivatives_of_both_modes_and_orders():
    text = """version 3 inputs x0, x1
    s0 = size(x0, 0) s1 = sub(s0, 1)
    t0 = slice(x0, 0, 1, s1, 1) t1 = slice(x0, 0, 0, 2, 2) t2 = cat(t0, t1, 0) t3 = sin(t2)
    t4 = permute(t3, 1, 0) t5 = expand(x1, 3, s0) t6 = sum_to(t5, 3, 1) t7 = mul(t4, t6)
    t8 = div(t7, s0) t9 = sum(t8) t10 = reshape(t9, 3)
    return t8, t10"""
    given = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in ((4, 3), 1)]

    def function(*given):
        return tuple(fused(given, text))

    assert torch.autograd.gradcheck(function, given, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, given)


@both_ways
@pytest.mark.parametrize(
    "statements",
    [
        "t0 = slice(x0, 1, 2, 2, 1)",
        "t0 = slice(x0, 1, 0, 2, 3)",
        "t0 = slice(x0, 1, -1, 1, 1)",
        "t0 = slice(x0, 1, 0, 1, 0)",
        "t0 = slice(x0, 2, 0, 1, 1)",
        "t0 = slice(x0, 1, 1, 4611686018427387905, 4)",
        "t0 = permute(x0, 0, 0)",
        "t0 = reshape(x0, 4)",
        "t0 = reshape(x0, -2, -3)",
        "t0 = expand(x0, 4, 3)",
        "t0 = sum_to(x0, 2)",
        "t0 = bitcast(x0, dtype=int8)",
        "t0 = cat(x0, x1, 0)",
        "t0 = cat(x0, x0, 2)",
        "s0 = size(x0, 2) t0 = mul(x0, s0)",
        "s0 = size(x0, 0) s1 = remainder(s0, 0) t0 = mul(x0, s1)",
        "s0 = size(x0, 0) s1 = mul(s0, 9223372036854775807) t0 = iota(s1, dtype=int64)",
    ],
)
def test_a_move_that_does_not_fit_raises(run, statements):
    with pytest.raises((RuntimeError, IndexError)):
        run([torch.ones(2, 3), torch.ones(2, 2)], f"version 3 inputs x0, x1 {statements} return t0")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2 inputs x0 t0 = reshape(x0, 6)", "reshape"),
        ("2 inputs x0 s0 = size(x0, 0) t0 = neg(x0)", "s0"),
        ("3 inputs x0 t0 = reshape(x0, s0)", "an integer or a size"),
        ("3 inputs x0 t0 = reshape(x0, 1.5)", "an integer or a size"),
        ("3 inputs x0 t0 = slice(x0, 0, 1)", "takes 4 integers"),
        ("3 inputs x0 t0 = reshape(3, 1)", "an input or an earlier result"),
        ("3 inputs x0 t0 = iota(3, dtype=int8)", "float32, float64 or int64"),
        ("3 inputs x0 t0 = reshape(x0, 6) t1 = update(t0, t0)", "cannot have an update"),
    ],
)
def test_malformed_text(text, cause):
    with pytest.raises(ValueError, match=cause):
        fused([torch.ones(2, 3)], f"version {text} return t0")


class Unplanned(torch.fx.Interpreter):
    """Runs each program with moves both ways, and compares them."""

    count = 0

    def call_function(self, target, args, kwargs):
        results = super().call_function(target, args, kwargs)
        if target is fused.default and args[1].startswith("version 3"):
            found = without_python(*args, **kwargs)
            torch.testing.assert_close(found, list(results), equal_nan=True)
            assert [x.stride() for x in found if x.numel()] == [
                x.stride() for x in results if x.numel()
            ]
            Unplanned.count += 1
        return results


def test_exports_of_generated_functions():
    before = Unplanned.count
    for seed in range(60):
        function, (*given, number) = function_of(source(seed, False)), arguments(seed)
        module = Of(lambda *x, f=te.fuse(function), s=number: f(*x, s))  # noqa: B008
        results = Unplanned(export(module, tuple(given)).module()).run(*given)
        torch.testing.assert_close(results, function(*given, number), rtol=0, atol=0)
    assert Unplanned.count > before + 20


@pytest.mark.parametrize(
    "name", ["norm and rope", "softmax across", "extremes", "triangles", "of a cat", "in place"]
)
def test_an_export_is_one_op_for_any_length(name):
    function, (x, w), before = FUNCTIONS[name], inputs(torch.float32), Unplanned.count
    shapes = (({0: Dim("rows", min=2), 1: Dim("columns", min=2)}, None),)
    exported = export(Of(te.fuse(function)), (x, w), dynamic_shapes=shapes)
    names = {str(node.target) for node in exported.graph.nodes}
    assert len(ours(exported)) == 1
    assert not any(op in x for x in names for op in ("slice", "cat", "permute", "arange"))
    x = torch.randn(5, 7, 40)
    for module in (exported.module(), te.decompose(exported).module()):
        results = tree_leaves(Unplanned(module).run(x, w))
        torch.testing.assert_close(results, tree_leaves(function(x, w)))
    assert Unplanned.count == before + 1


def through_no_grad(x, y):
    with torch.no_grad():
        rows = y.amax(-1, keepdim=True)
    return (x - rows).exp()[1:]


TRAINED_LATER = {
    "detach": lambda x, y: torch.cat([x * 2, (y * 3).detach()]).sin(),
    "no_grad": through_no_grad,
    "ties": lambda x, y: (x.round() + x - x.detach()).max(-1).values * y[:, 0],
    "quantizer": lambda x, y: te.fake_quantize_blocks(x * y, "int8", 16)[1:],
}


@pytest.mark.parametrize("name", TRAINED_LATER)
def test_an_export_without_gradients_can_be_trained(name):
    function, given = TRAINED_LATER[name], (torch.randn(3, 64), torch.randn(3, 64))

    def gradients(run):
        leaves = [x.clone().requires_grad_() for x in given]
        return torch.autograd.grad(run(*leaves).sum(), leaves, materialize_grads=True)

    optimized = te.optimize(export(Of(function), given))[0]
    for module in (Of(te.fuse(function)), optimized):
        torch.testing.assert_close(gradients(export(module, given).module()), gradients(function))


def test_the_channels_of_prelu_stay_dynamic():
    fused, size = te.fuse(torch.nn.functional.prelu), Dim("channels", min=2)
    shapes = (({1: size}, {0: size}),)
    module = export(Of(fused), (torch.ones(4, 6), torch.ones(6)), dynamic_shapes=shapes).module()
    given = torch.randn(4, 9), torch.randn(9)
    torch.testing.assert_close(module(*given), torch.nn.functional.prelu(*given))
