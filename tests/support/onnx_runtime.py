"""Runs an ONNX file on torch tensors of any dtype; NumPy has no bfloat16."""

import ctypes

import onnx
import onnxruntime
import torch

_TYPES = {
    getattr(torch, ours): getattr(onnx.TensorProto, its)
    for ours, its in [
        *((name, name.upper()) for name in ("bool", "uint8", "int8", "int16", "int32", "int64")),
        *(("float16", "FLOAT16"), ("bfloat16", "BFLOAT16")),
        *(("float32", "FLOAT"), ("float64", "DOUBLE")),
        *(("float8_e4m3fn", "FLOAT8E4M3FN"), ("float8_e5m2", "FLOAT8E5M2")),
        ("float8_e8m0fnu", "FLOAT8E8M0"),
    ]
}
_DTYPES = {its: ours for ours, its in _TYPES.items()}
# That release is the last for Python 3.10. It has no float64 Cos, and its Erf loses NaN.
HAS_FAULTY_FLOATS = onnxruntime.__version__.startswith("1.23.")


def _to_torch(value):
    tensor = torch.empty(value.shape(), dtype=_DTYPES[value.element_type()])
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor


def node_types(path):
    """Gives the ops of a file, after checking that it is valid and has only standard ones."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    return [node.op_type for node in model.graph.node]


def kernel_types(path):
    """Gives the ops that the runtime runs, once it has optimized the file."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = f"{path}.optimized"
    onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    model = onnx.load(options.optimized_model_filepath, "protobuf", load_external_data=False)
    return [node.op_type for node in model.graph.node]


def run(path, inputs, optimized=True):
    levels = onnxruntime.GraphOptimizationLevel
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimized else levels.ORT_DISABLE_ALL
    )
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    inputs = [x.contiguous() for x in inputs]
    for declared, x in zip(session.get_inputs(), inputs, strict=True):
        address = x.untyped_storage().data_ptr() + x.storage_offset() * x.itemsize
        binding.bind_input(declared.name, "cpu", 0, _TYPES[x.dtype], x.shape, address or 64)
    for declared in session.get_outputs():
        binding.bind_output(declared.name)
    session.run_with_iobinding(binding)
    return [_to_torch(value) for value in binding.get_outputs()]
