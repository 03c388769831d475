"""Executes engines, with either flavour of torch-tensorrt and nothing patched."""

import importlib
import importlib.util

import pytest
import torch
from torch.export.passes import move_to_device_pass

from tests.support import export_models as models
from tests.support.checks import IS_INTERPRETED
from tests.support.export_cases import TENSORRT_GROUPS, exported_group
from tests.support.export_checks import assert_agree
from tests.support.tensorrt_setup import HAS_RTX


def _obstacle():
    if not torch.cuda.is_available() or IS_INTERPRETED:
        return "executing an engine needs a GPU"
    if not importlib.util.find_spec("torch_tensorrt"):
        return "needs torch-tensorrt or torch-tensorrt-rtx"
    if HAS_RTX and torch.cuda.get_device_capability()[0] in (9, 10):
        return "TensorRT-RTX has no target for this GPU; install torch-tensorrt instead"
    return ""


pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(_obstacle()), reason=_obstacle())]


def engine(model, inputs, **settings):
    """A function of CPU tensors."""
    compiled = importlib.import_module("torch_elemwise.tensorrt").compile(
        model, [x.cuda() for x in inputs], require_full_compilation=True, **settings
    )
    return lambda *inputs: [y.cpu() for y in compiled(*[x.cuda() for x in inputs])]


@pytest.mark.parametrize("group", TENSORRT_GROUPS)
def test_engines_agree_with_eager(group):
    calls, inputs, exported = exported_group(group)
    on_gpu = move_to_device_pass(exported.run_decompositions({}), "cuda")
    assert_agree(calls, engine(on_gpu, inputs)(*inputs), tensorrt=True)


def test_an_engine_runs_at_other_shapes():
    example = models.dynamic_inputs(2, 4, 5)
    run = engine(models.dynamic_model, example, dynamic_shapes=models.DYNAMIC_SHAPES)
    for shape in models.OTHER_SHAPES:
        inputs = models.dynamic_inputs(*shape)
        torch.testing.assert_close(run(*inputs), models.dynamic_model(*inputs))


def test_an_int8_engine():
    inputs = models.block_input()
    run = engine(models.QuantizedBlock().cuda(), inputs, disable_tf32=True)
    models.assert_equal(run(*inputs), models.QuantizedBlock()(*inputs))
