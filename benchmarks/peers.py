"""The implementations that a case is timed against."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import NO_KERNEL, Case, Function, Runner, Unavailable


def eager(case: Case, inputs: Sequence[Tensor]) -> Runner:
    return case.runner(case.eager, inputs)


class Wrapper(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def inductor(case: Case, inputs: Sequence[Tensor]) -> Runner:
    function = case.eager
    if not inputs[0].is_cuda:  # a GPU's cases are compiled first, and timed later
        torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: function(*tensors), fullgraph=True, dynamic=False)
    return case.runner(compiled, inputs)


def session_options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # Its idle threads would otherwise take a core from whoever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def onnx_session(model: bytes, inputs: Sequence[Tensor]) -> Runner:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    try:
        session = onnxruntime.InferenceSession(model, session_options())
    except (errors.NotImplemented, errors.InvalidGraph, errors.Fail) as error:
        raise Unavailable(NO_KERNEL) from error
    if any("bfloat16" in entry.type or "float8" in entry.type for entry in session.get_outputs()):
        raise Unavailable("returns no arrays of bfloat16 or float8")
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs, strict=False)}
    return lambda: session.run(None, feed)


# By case, since the thread counts share it and an export takes a second.
_models: dict[str, bytes] = {}


def onnxruntime(case: Case, inputs: Sequence[Tensor]) -> Runner:
    if case.trains:
        raise Unavailable("does not train")
    if any(
        x.dtype == torch.bfloat16 or "float8" in str(x.dtype) or not x.is_contiguous()
        for x in inputs
    ):
        raise Unavailable("takes no strided arrays, and none of bfloat16 or float8")
    if case.name not in _models:
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                model = Wrapper(case.eager).eval()
                program = torch.onnx.export(model, tuple(inputs), verbose=False)
        except torch.onnx.OnnxExporterError as error:
            raise Unavailable("does not export") from error
        _models[case.name] = program.model_proto.SerializeToString()
    return onnx_session(_models[case.name], inputs)


COMPILERS = {"inductor": inductor, "onnxruntime": onnxruntime}
