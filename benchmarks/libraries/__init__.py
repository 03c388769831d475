"""Other CPU libraries, as peers on the kernels of benchmarks.kernels.

Each module has a VERSION, and a function `prepare` that takes a kernel's name and its inputs and
returns a Call on as many threads as torch has. Whatever can be converted or compiled beforehand is
outside that call. A module is imported only when it is needed, since its library may be missing.
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from benchmarks.case import Call, Case, Unavailable

# Each peer's module, and the options that its `prepare` is given.
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "openvino": ("openvino_models", {}),
    "openvino-snippets": ("openvino_models", {"snippets": True}),
    "onednn": ("onednn_primitives", {}),
    "jax": ("jax_functions", {}),
    "jax-512": ("jax_functions", {"vector_bits": 512}),
    "onnxruntime-fused": ("onnx_graphs", {}),
    "numba": ("numba_loops", {}),
    "deepspeed": ("deepspeed_adam", {}),
}
# The libraries read these as they are imported.
ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "JAX_PLATFORMS": "cpu",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


def reason_for(error: Exception) -> str:
    """Says in one line why a peer that raised this error sits out."""
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    first_line = str(error).strip().partition("\n")[0]
    return f"failed with {type(error).__name__}: {first_line[:200]}"


@functools.cache
def load(module: str) -> ModuleType | str:
    """Returns a peer's module or else the reason, so that a failed build is not tried again."""
    os.environ.update(ENVIRONMENT)
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except Exception as error:
        return reason_for(error)


def versions(peers: Sequence[str]) -> dict[str, str]:
    """Gives the version of each library among these peers that loads."""
    modules = {peer: load(PEERS[peer][0]) for peer in peers if peer in PEERS}
    return {peer: x.VERSION for peer, x in modules.items() if not isinstance(x, str)}


def prepare(peer: str, case: Case, inputs: Sequence[Tensor]) -> Call:
    name, options = PEERS[peer]
    module = load(name)
    if isinstance(module, str):
        raise Unavailable(module)
    return module.prepare(case.kernel, [x.detach() for x in inputs], **options)
