"""The part of oneDNN's C interface that the benchmark needs. Constants are from dnnl_types.h."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
from ctypes import c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Unavailable

LEAST_VERSION = (3, 9)  # the first with RMSNorm
CPU_ENGINE, IN_ORDER, OPENMP, MAX_DIMENSIONS = 1, 1, 2, 12
DATA_TYPES = {torch.bfloat16: 2, torch.float32: 3}
ROLES = {
    "src": 1,
    "dst": 17,
    "mean": 49,
    "variance": 50,
    "scale": 51,
    "shift": 52,
    "diff_src": 129,
    "diff_dst": 145,
    "diff_scale": 255,
    "diff_shift": 256,
}


class Version(ctypes.Structure):
    _fields_ = (
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", c_char_p),
        ("cpu_runtime", c_uint),
    )


class Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


def open_library() -> tuple[ctypes.CDLL, str]:
    """Returns the library that DNNL_LIBRARY names or else the system's, and its version."""
    path = os.environ.get("DNNL_LIBRARY") or ctypes.util.find_library("dnnl")
    if not path:
        raise Unavailable(
            "libdnnl is not installed; set DNNL_LIBRARY to that of an OpenMP build of oneDNN 3.9 "
            "or later, such as conda-forge's"
        )
    try:
        # Its calls to itself must not bind to another oneDNN that the process has loaded.
        library = ctypes.CDLL(path, os.RTLD_DEEPBIND)
    except OSError as error:
        # By now torch has loaded the system's libstdc++, which may be older than conda-forge's.
        hint = "; set LD_PRELOAD to the libstdc++.so.6 beside it" * ("libstdc++" in str(error))
        raise Unavailable(f"does not load: {error}{hint}") from error
    library.dnnl_version.restype = ctypes.POINTER(Version)
    found = library.dnnl_version().contents
    version = f"{found.major}.{found.minor}.{found.patch}"
    if (found.major, found.minor) < LEAST_VERSION:
        raise Unavailable(f"{path} is oneDNN {version}, and 3.9 or later is needed")
    if found.cpu_runtime != OPENMP:
        raise Unavailable(f"{path} is not an OpenMP build, so its threads cannot be set")
    return library, version


library, VERSION = open_library()


def call(function: str, *arguments: Any) -> None:
    converted = [c_float(x) if isinstance(x, float) else x for x in arguments]
    status = library[f"dnnl_{function}"](*converted)
    if status != 0:
        raise RuntimeError(f"dnnl_{function} returned status {status}")


def create(function: str, *arguments: Any) -> c_void_p:
    """Calls a function that makes an object. These are small, and are never destroyed."""
    handle = c_void_p()
    call(function, ctypes.byref(handle), *arguments)
    return handle


engine = create("engine_create", CPU_ENGINE, c_size_t(0))
stream = create("stream_create", engine, IN_ORDER)


def layout_of(x: Tensor) -> c_void_p:
    sizes, strides = ((c_int64 * MAX_DIMENSIONS)(*numbers) for numbers in (x.shape, x.stride()))
    return create("memory_desc_create_with_strides", x.ndim, sizes, DATA_TYPES[x.dtype], strides)


def followed_by(algorithm: int, alpha: float) -> c_void_p:
    """Makes the attributes that apply an elementwise function to a primitive's result."""
    post_ops, attributes = create("post_ops_create"), create("primitive_attr_create")
    call("post_ops_append_eltwise", post_ops, algorithm, alpha, 0.0)
    call("primitive_attr_set_post_ops", attributes, post_ops)
    return attributes


class Primitive:
    """A primitive that is bound to its tensors, which are given by their roles."""

    def __init__(self, kind: str, *settings: Any, **tensors: Tensor) -> None:
        library.omp_set_num_threads(torch.get_num_threads())  # in case its OpenMP is not torch's
        self.description = create(f"{kind}_primitive_desc_create", engine, *settings)
        self.handle = create("primitive_create", self.description)
        self.tensors = tensors  # oneDNN holds only their addresses
        arguments = [
            (ROLES[role], create("memory_create", layout_of(x), engine, c_void_p(x.data_ptr())))
            for role, x in tensors.items()
        ]
        self.arguments = (Argument * len(arguments))(*arguments)

    def run(self) -> None:
        """Returns when the work is done, as an OpenMP build has no queue."""
        if library.dnnl_primitive_execute(self.handle, stream, len(self.arguments), self.arguments):
            raise RuntimeError("dnnl_primitive_execute failed")
