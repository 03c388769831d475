"""The implementations that a case is timed against."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case, Function

Runner = Callable[[], Any]


class Unavailable(Exception):
    """The peer cannot run this case."""


def eager(case: Case, inputs: Sequence[Tensor]) -> Runner:
    function = case.eager
    return lambda: function(*inputs)


class Wrapper(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def inductor(case: Case, inputs: Sequence[Tensor]) -> Runner:
    function = case.eager
    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: function(*tensors), fullgraph=True, dynamic=False)
    return lambda: compiled(*inputs)


def onnx_session(model: bytes, inputs: Sequence[Tensor]) -> Runner:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # Its idle threads would otherwise take a core from whoever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(model, options)
    except (errors.NotImplemented, errors.InvalidGraph) as error:
        raise Unavailable("no kernel") from error
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=False)}
    return lambda: session.run(None, feed)


def onnxruntime(case: Case, inputs: Sequence[Tensor]) -> Runner:
    if any(x.dtype == torch.bfloat16 or not x.is_contiguous() for x in inputs):
        raise Unavailable("takes neither strided nor bfloat16 arrays")
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(Wrapper(case.eager).eval(), tuple(inputs), verbose=False)
    except torch.onnx.OnnxExporterError as error:
        raise Unavailable("does not export") from error
    return onnx_session(program.model_proto.SerializeToString(), inputs)


COMPILERS = {"inductor": inductor, "onnxruntime": onnxruntime}
