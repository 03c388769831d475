"""Which calls Inductor may expand and fuse with their neighbours, and which run our kernels."""

import hashlib
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torch_elemwise import _torch_private
from torch_elemwise._calls import as_program, bind
from torch_elemwise._fake import layouts_of
from torch_elemwise._lowering.aten import decomposition
from torch_elemwise._program import parse
from torch_elemwise._rules import RULES
from torch_elemwise._table import OPS, TRIANGLES

# Up to this many elements, the cost of one more call outweighs a faster formula.
_SMALL = 1 << 12


def _is_inlined(name: str, arguments: list[Any], weak: int) -> bool:
    if name in TRIANGLES:
        return True
    call = as_program(name, arguments, weak)
    ops = {step.op for step in parse(call.text).steps.values()}
    # Quantized ops are exact to the bit, which generated code need not be.
    if not ops <= RULES.keys() or any(x.dtype == torch.uint64 for x in call.inputs):
        return False
    for layout in layouts_of(name, arguments, weak):
        count = math.prod(layout.shape)
        is_small = isinstance(count, int) and count <= _SMALL
        for devices in (RULES[op].inlined_on for op in ops):
            if not (layout.device.type in devices or (devices and is_small)):
                return False
    return True


def _expand(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if _is_inlined(name, *bind(name, args, kwargs)):
        return decomposition(name, *args, **kwargs)
    return NotImplemented


def register() -> None:
    for name in (*OPS, "fused"):
        op = getattr(torch.ops.elemwise, name).default
        _torch_private.decompose_in_inductor(op, partial(_expand, name))


def tag_caches() -> None:
    """Compiled graphs on disk hold our definitions and derivatives, which a release may change."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    torch.compiler.config.cache_key_tag += f"+elemwise-{digest[:16]}"
