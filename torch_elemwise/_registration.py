"""Tells PyTorch the rest of what it needs to know about the ops that the extension defines."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from torch_elemwise import _dispatch, _torch_private
from torch_elemwise._after_import import after_import
from torch_elemwise._batching import batched_call, unfused_call
from torch_elemwise._extension import _C
from torch_elemwise._fake import fake_call
from torch_elemwise._gradients.functions import record
from torch_elemwise._gradients.plain import plan_backward
from torch_elemwise._lowering import inductor
from torch_elemwise._table import OPS

_library = torch.library.Library("elemwise", "FRAGMENT")


def _meet_dynamo() -> None:
    inductor.tag_caches()
    _torch_private.show_to_modes_under_dynamo(F.hardswish, F.hardsigmoid, F.sigmoid, F.tanh)


def _register_sharding() -> None:
    from torch_elemwise import _sharding

    _sharding.register()


def register(functions: Mapping[str, Callable[..., Any]]) -> None:
    """`functions` has the public function of each op."""
    for name in (*OPS, "fused"):
        _torch_private.route_packet(name, _dispatch.fused if name == "fused" else functions[name])
        torch.library.register_fake(f"elemwise::{name}", partial(fake_call, name), lib=_library)
        torch.library.register_vmap(f"elemwise::{name}", partial(batched_call, name), lib=_library)
    _library.impl("fused", unfused_call, "Batched")
    _C.set_recorder(record)
    _C.set_planner(plan_backward)
    after_import("torch._dynamo", _meet_dynamo)
    after_import("torch._inductor.compile_fx", inductor.register)
    after_import("torch.distributed.tensor", _register_sharding)
