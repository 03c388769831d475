"""The integers of `torch.arange`, as a trial records them; see _fusion/factories.py."""

from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._spellings.arguments import integer
from torch_elemwise._spellings.tensors import Value

# Kernels find a position from an address in bytes, which must not overflow.
_LAST_POSITION = 2**53


def _arange_beside(model: Value, start: Any, end: Any, step: Any, *, grad_enabled: bool) -> Value:
    start, end, step = map(integer, (start, end, step))
    if end > _LAST_POSITION or step > _LAST_POSITION:
        raise NotImplementedError("its integers are too large")
    node = nodes.iota(end - start, torch.int64, model.view.device, start)
    if step != 1:
        node = nodes.sliced(node, 0, 0, (end - start + step - 1) // step, step)
    return Value.of(node, None, torch.int64)


SPELLINGS = {"arange_beside": _arange_beside}
