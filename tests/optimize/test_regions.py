"""te.optimize and the backend across views, cat and writes."""

import copy

import pytest
import torch
from torch._functorch import config as aot_config
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
from benchmarks.flow_cases import FUNCTIONS, adamw, rope, rope_inputs
from tests.support.graphs import Of, left, passes_of
from torch_elemwise._runtime.torch_private import check_metadata


def optimized(function, *inputs, **options):
    return te.optimize(export(Of(function), tuple(x.clone() for x in inputs), **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["RoPE", "interleaved RoPE"])
def test_rope_is_one_pass_with_pytorchs_bits(name, dtype):
    function, make, _ = FUNCTIONS[name]
    inputs = make(5, dtype)
    module, report = optimized(function, *inputs)
    assert (report.groups, report.replaced, left(module)) == (1, 4, [])
    assert passes_of(module, *inputs) == (1,)
    for given in (inputs, [x.contiguous() for x in inputs], [x.double() for x in inputs]):
        torch.testing.assert_close(
            module(*given), function(*given), rtol=0, atol=0, check_stride=True
        )


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
# By default, torch 2.11 copies a gradient that is not contiguous before it reaches any backend.
@aot_config.patch(guess_tangent_strides_as_outputs=True)
def test_the_backend_takes_one_pass_each_way(name, is_fused):
    torch.compiler.reset()
    function, make, count = FUNCTIONS[name]
    inputs = make(5, torch.float32)
    leaves = [x.requires_grad_() for x in inputs[:count]]

    def first_of(run):
        return lambda *given: tree_leaves(run(*given))[0]

    def step(run):
        return (result := run(*inputs)), torch.autograd.grad(result, leaves, seed)

    plain, ours = first_of(function), first_of(te.fuse(function) if is_fused else function)
    seed, compiled = torch.randn_like(plain(*inputs)), torch.compile(ours, backend="elemwise")
    torch.testing.assert_close(step(compiled), step(plain))
    # The backward pass reads copies of the tables that are broadcast.
    assert passes_of(lambda: step(compiled)) == ((2, "copy_") if inputs[count:] else (2,))


def test_a_number_is_copied_into_a_tensor():
    def function(x):
        return (x * 2).copy_(3) + x

    x = torch.randn(4)
    torch.testing.assert_close(optimized(function, x)[0](x), function(x))


def test_an_optimizer_step():
    def step(*tensors):
        return adamw(*tensors, 3, 0.1)

    inputs = torch.randn(4, 50).abs().unbind()
    torch.compiler.reset()
    for run in (optimized(step, *inputs)[0], torch.compile(step, backend="elemwise")):
        ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
        assert run(*ours) is ours[0]
        step(*theirs)
        torch.testing.assert_close(ours, theirs)
        assert passes_of(run, *ours) == (1,)


def test_inputs_that_overlap_give_pytorchs_result():
    def function(a, b):
        a.mul_(2).add_(1)
        return b * a

    module, _ = optimized(function, torch.ones(4), torch.ones(4))
    for split in (lambda x: (x[:4], x[4:]), lambda x: (x[:4], x[2:6]), lambda x: (x[:4], x[:4])):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        torch.testing.assert_close((module(*split(ours)), ours), (function(*split(theirs)), theirs))


def test_a_write_to_a_cast_that_copies_only_under_autocast():
    def function(x, weight):
        hidden = x @ weight
        return hidden.type_as(x).masked_fill_(hidden < 0, 2)

    x, weight = torch.randn(2, 4, 4)
    module, _ = optimized(function, x, weight)
    for node in module.graph.find_nodes(op="call_function", target=check_metadata):
        module.graph.erase_node(node)
    module.recompile()
    with torch.autocast("cpu"):
        assert torch.equal(module(x, weight), function(x, weight))


@pytest.mark.parametrize("tail", [lambda h: h[:, :2] * h[:, 2:], lambda h: h.sigmoid() * 2])
def test_two_calls_that_write_a_buffer_before_one_backward_pass(tail):
    class Model(torch.nn.Linear):
        def forward(self, x):
            self.offset.mul_(0.5)
            return tail(super().forward(x) + self.offset)

    model, x = Model(4, 4), torch.randn(3, 4)
    model.register_buffer("offset", torch.ones(4))
    found = []
    for module in (te.optimize(export(copy.deepcopy(model), (x,)))[0], model):
        found.append(torch.autograd.grad((module(x) + module(x)).sum(), module.weight))
    torch.testing.assert_close(*found)


def test_views_stay_views_and_returned_values_keep_their_links():
    def function(x):
        joined = torch.cat([x * 2, -x])
        part = joined[1:].t()
        return joined, part, x[0], part * 3

    x = torch.randn(3, 4, requires_grad=True)
    module, report = optimized(function, x.detach())
    joined, part, row, tripled = module(x)
    assert report.groups == 1
    assert (part._base is joined, row._base is x) == (True, True)
    assert torch.autograd.grad(tripled.sum(), part)[0].unique().tolist() == [3]


def test_a_detached_tensor_keeps_the_history_that_a_write_gives_it():
    def function(x, y):
        return x.detach().add_(y * 2).flip(0)

    module, _ = optimized(function, torch.ones(3), torch.ones(3))
    y = torch.ones(3, requires_grad=True)
    assert torch.autograd.grad(module(torch.ones(3), y).sum(), y)[0].tolist() == [2, 2, 2]


def test_it_is_copied_exported_and_compiled():
    inputs = rope_inputs(5, torch.float32)
    module, _ = optimized(rope, *inputs)
    again = export(module, tuple(inputs))
    strict = export(module, tuple(inputs), strict=True)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for run in (copy.deepcopy(module), again.module(), strict.module(), compiled):
        assert torch.equal(run(*inputs), rope(*inputs))
        assert passes_of(run, *inputs) == (1,)


def test_views_stay_in_our_op_when_it_is_exported_with_dynamic_shapes():
    shapes = ({2: Dim("length", min=2, max=99)},) * 3
    module, _ = optimized(rope, *rope_inputs(5, torch.float32), dynamic_shapes=(shapes,))
    again = export(module, tuple(rope_inputs(5, torch.float32)), dynamic_shapes=shapes).module()
    inputs = rope_inputs(9, torch.float32)
    assert passes_of(again, *inputs) == (1,)
    x = inputs[0].requires_grad_()
    results = [run(*inputs) for run in (again, rope)]
    torch.testing.assert_close(*results, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(*[torch.autograd.grad(y.sin().sum(), x) for y in results])
