"""Runs the real torch-tensorrt and TensorRT-RTX where there may be no GPU."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.tensorrt_network import Network
from torch_elemwise._export.tensorrt import gpus

HAS_RTX = all(map(importlib.util.find_spec, ("torch_tensorrt", "tensorrt_rtx")))
needs_rtx = pytest.mark.skipif(
    not HAS_RTX, reason="needs torch-tensorrt-rtx, which is for x86-64 and torch 2.14 with CUDA"
)


@contextlib.contextmanager
def _device_queries_answered():
    answers = {
        "get_device_capability": (8, 9),
        "current_device": 0,
        "mem_get_info": (1 << 34, 1 << 34),
    }
    functions = {name: lambda *_, value=value: value for name, value in answers.items()}
    with (
        contextlib.nullcontext()
        if torch.cuda.is_available()
        else mock.patch.multiple(torch.cuda, **functions)
    ):
        yield


def pretend_gpu(monkeypatch, capability):
    """Our rules then see a GPU of this compute capability, or with None no GPU."""
    cuda = SimpleNamespace(
        is_available=lambda: capability is not None,
        get_device_name=lambda: "Mock",
        get_device_capability=lambda: capability,
    )
    monkeypatch.setattr(gpus, "torch", SimpleNamespace(cuda=cuda))


@contextlib.contextmanager
def engines_recorded():
    """Engines are built as usual, but not loaded. Gives a list that collects their networks."""
    networks = []

    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, serialized):
            interpreter = sys._getframe(1).f_locals["self"]
            networks.append(Network(trt, interpreter.ctx.net, interpreter))
            return SimpleNamespace(
                serialize=lambda: serialized, get_aliased_input_tensor=lambda name: None
            )

    with _device_queries_answered():
        importlib.import_module("torch_elemwise.tensorrt")
        import tensorrt as trt
        from torch_tensorrt.dynamo import _compiler, _tracer, runtime

        def cpu(device):
            return torch.device("cpu")

        with (
            mock.patch.object(trt, "Runtime", Runtime),
            mock.patch.object(runtime.TorchTensorRTModule, "setup_engine"),
            mock.patch.object(runtime.TorchTensorRTModule, "set_output_tensors_as_unowned"),
            mock.patch.object(_compiler, "to_torch_device", cpu),
            mock.patch.object(_tracer, "to_torch_device", cpu),
        ):
            yield networks


def build_from_onnx(path, ranges=None):
    """Parses and builds a file. `ranges` has the least, usual and greatest shape of each input."""
    import tensorrt_rtx as trt

    builder = trt.Builder(_logger())
    definition = builder.create_network()
    parser = trt.OnnxParser(definition, _logger())
    assert parser.parse_from_file(str(path)), parser.get_error(0).desc()
    config = builder.create_builder_config()
    if ranges:
        profile = builder.create_optimization_profile()
        for i, shapes in enumerate(ranges):
            profile.set_shape(definition.get_input(i).name, *shapes)
        config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(definition, config)
    assert engine is not None
    return Network(trt, definition, SimpleNamespace(builder=builder, parser=parser, engine=engine))


def builds_for(network, capability):
    """Whether a recorded network builds for one compute capability."""
    import tensorrt_rtx as trt

    builder = network.owner.builder
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    target = getattr(trt.ComputeCapability, "SM{}{}".format(*capability))
    assert config.set_compute_capability(target, 0)
    return builder.build_serialized_network(network.owner.ctx.net, config) is not None


@functools.cache
def _logger():
    """TensorRT keeps using the first logger that it is given."""
    import tensorrt_rtx as trt

    return trt.Logger(trt.Logger.ERROR)
