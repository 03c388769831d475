"""te.optimize takes a GraphModule, and leaves it as it is."""

import gc

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import torch_elemwise as te
from benchmarks import networks
from tests.support.graphs import Of, left
from torch_elemwise._export.originals import with_original_graphs


def mirrored(x):
    with torch.no_grad():
        gate = (x * 2).cos()
    return torch.cat([x * gate, -x], -1).tanh()


class Gated(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.weight.sum(0).sigmoid()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(Gated(4, 4), Of(mirrored), nn.Linear(8, 2)).eval()


def exported(model):
    return export(model, (torch.randn(3, 4),), dynamic_shapes=[{0: Dim.DYNAMIC}])


def state_of(module):
    codes = [(name, getattr(x, "code", "")) for name, x in module.named_modules()]
    return codes, [(name, id(x), x.requires_grad) for name, x in module.named_parameters()]


@pytest.mark.parametrize("freeze", [False, True])
def test_the_module_of_an_exported_program(model, freeze):
    given, x = exported(model).module(), torch.randn(7, 4)
    given.register_forward_hook(lambda _, __, result: result + 1)
    before = state_of(given)
    module, report = te.optimize(given, freeze=freeze)
    assert state_of(given) == before
    assert report == te.optimize(exported(model), freeze=freeze)[1]
    addresses = [{k: v.data_ptr() for k, v in m.state_dict().items()} for m in (module, given)]
    assert addresses[0] == addresses[1]
    torch.testing.assert_close([module(x), given(x)], [model(x) + 1] * 2)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("second", [False, True])
def test_its_own_result(model, first, second):
    once, x = te.optimize(exported(model), freeze=first)[0], torch.randn(7, 4)
    before = state_of(once)
    twice, _ = te.optimize(once, freeze=second)
    assert state_of(once) == before
    del once
    gc.collect()
    torch.testing.assert_close(twice(x), model(x))
    twice.load_state_dict(twice.state_dict())
    if first or second:
        with torch.no_grad():
            twice.get_parameter("0.weight").add_(1)
        with pytest.raises(RuntimeError, match="since freezing"):
            twice(x)


def test_weights_that_were_converted_after_export():
    class Scaled(nn.Linear):
        def forward(self, x):
            return (x * self.weight + 1).tanh() * 2

    x = torch.randn(4, 4)
    given = export(Scaled(4, 4), (x,)).module().double()
    module, report = te.optimize(given)
    assert report.groups == 1
    torch.testing.assert_close(module(x), given(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_the_result_of_convert_pt2e(freeze):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval()
    x = torch.randn(2, 3, 6, 6)
    given = networks.quantized(layers, x)
    before = state_of(given)
    module, report = te.optimize(given, freeze=freeze)
    reference, expected = te.optimize(export(given, (x,)), freeze=freeze)
    assert (state_of(given), report, left(module)) == (before, expected, [])
    assert module(x).equal(reference(x))
    with with_original_graphs(te.optimize(module)[0]) as for_onnx:
        assert for_onnx.code.count("quantize_per") == given.code.count("quantize_per")


def test_a_graph_without_examples_is_refused(model):
    with pytest.raises(TypeError, match=r"comes from torch\.export\.export"):
        te.optimize(torch.fx.symbolic_trace(model[0]))
