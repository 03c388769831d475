"""Runs PyTorch's own CUDA ops on its CPU kernels, in each Python that has the stand-in loaded.

Only our library's PTX is interpreted. The stand-in's memory is the host's, so a CPU tensor can
share it.
"""

import collections
import ctypes
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

# Like views, these launch nothing.
KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"}
stand_in = ctypes.CDLL(None)
stand_in.stand_in_touch.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool]
runs = collections.Counter()  # of each op, which would be a launch on a real GPU


def is_on_gpu(x):
    return isinstance(x, torch.Tensor) and x.is_cuda


def touch(x, writes):
    """Gaps count as written, and a tensor that has some is not checked."""
    if not is_on_gpu(x) or x.numel() == 0:
        return
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    if writes or span <= x.numel():
        status = stand_in.stand_in_touch(x.data_ptr(), span * x.itemsize, writes)
        if status != 0:
            stand_in.cudaGetErrorString.restype = ctypes.c_char_p
            raise RuntimeError(stand_in.cudaGetErrorString(stand_in.cudaGetLastError()).decode())


def on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not is_on_gpu(x):
        return x
    storage, host = x.untyped_storage(), torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), host, storage.size())
    view = torch.empty(0, dtype=x.dtype, device=host)
    return view.set_(alias, x.storage_offset(), x.shape, x.stride())


def softmax(x, dim, half_to_float):
    return x.softmax(dim, torch.float32 if half_to_float else None)


def softmax_backward(gradient, y, dim, dtype):
    return torch._softmax_backward_data(gradient, y, dim, y.dtype).to(dtype)


def addmm_widened(total, left, right, out_dtype, *, out, **factors):
    return torch.addmm(*(x.to(out_dtype) for x in (total, left, right)), out=out, **factors)


# PyTorch's CPU kernels lack these ops from halves to float32, which autocast and the loss use.
ON_HOST = {
    torch.ops.aten.addmm.dtype_out: addmm_widened,
    torch.ops.aten._softmax.default: softmax,
    torch.ops.aten._softmax_backward_data.default: softmax_backward,
}


def run_on_host(op, *args, **kwargs):
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"a graph of the stand-in cannot hold PyTorch's {op}")
    runs[op] += 1
    given = dict(zip([x.name for x in op._schema.arguments], args, strict=False)) | kwargs
    written = tree_leaves([given.get(x.name) for x in op._schema.arguments if x.is_write])
    device = next(x.device for x in tree_leaves(given) if is_on_gpu(x))
    for x in tree_leaves(given):
        if not any(x is other for other in written):
            touch(x, writes=False)
    # An empty `out` is resized, which memory that is only shared cannot be.
    spare = {id(x): torch.empty_like(x, device="cpu") for x in written if not x.numel()}
    args, kwargs = tree_map(lambda x: spare.get(id(x), on_host(x)), (args, kwargs))
    results = ON_HOST.get(op, op)(*args, **kwargs)
    for x in written:
        if id(x) in spare and spare[id(x)].numel():
            x.resize_(spare[id(x)].shape).copy_(spare[id(x)])
        touch(x, writes=True)
    if written and results is not None:
        return tuple(written) if isinstance(results, tuple) else written[0]
    before = runs.copy()
    results = tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, results)
    runs.subtract(runs - before)  # a real GPU would not make those copies
    return results


def install():
    library = torch.library.Library("aten", "IMPL")
    for name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]:
        namespace, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and packet not in KEPT:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                library.impl(op, functools.partial(run_on_host, op), "CUDA")
    return library


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # of replacing kernels
    replacements = install()
