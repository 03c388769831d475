"""AdamW's state for one parameter at each width, and the conversions between the widths."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._training import codes

_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False}
FLOAT_NAMES = tuple(_IS_SIGNED)
# Under PyTorch's names, its own optimizer would take the codes for values.
CODED_NAMES = ("exp_avg_codes", "exp_avg_bases", "exp_avg_sq_codes", "exp_avg_sq_bases")
_NAMES = ("step", *FLOAT_NAMES, *CODED_NAMES)

State = dict[str, Tensor]


def is_dtensor(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which takes long to import
    return module is not None and isinstance(x, module.DTensor)


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def own_elements(x: Any) -> Tensor:
    """Gives the real numbers of a tensor that lie in this process."""
    return _as_real(x.to_local() if is_dtensor(x) else x)


def bits_of(state: Mapping[str, Any]) -> int | None:
    """Gives the width of a state, or None if it has no moments yet."""
    if (mean := state.get("exp_avg")) is None:
        return 8 if "exp_avg_codes" in state else None
    return 16 if mean.dtype == torch.bfloat16 else 32


def _new_bases(real: Any) -> Tensor:
    """Makes the bases for a parameter.

    Each shard of a DTensor has blocks of its own. Its bases are a DTensor too, so that a checkpoint
    keeps those of every shard, and their shape starts with the count of shards in each dimension.
    """
    if not is_dtensor(real):
        return torch.zeros(codes.block_count(real.numel()), dtype=torch.int32, device=real.device)
    mesh, shards, largest = real.device_mesh, [1] * real.dim(), list(real.shape)
    for size, placement in zip(mesh.shape, real.placements, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            shards[dim], largest[dim] = shards[dim] * size, -(-largest[dim] // size)
    count = codes.block_count(math.prod(largest))
    local = torch.zeros(*[1] * real.dim(), count, dtype=torch.int32, device=real.device)
    whole = torch.empty(*shards, count, device="meta")
    return type(real).from_local(
        local, mesh, real.placements, shape=whole.shape, stride=whole.stride()
    )


def new_state(p: Tensor, bits: int) -> State:
    """Makes the state of a parameter that has taken no step."""
    state, real = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}, _as_real(p.detach())
    if bits == 32:
        dtype = torch.promote_types(p.dtype, torch.float32)
        return state | {name: torch.zeros_like(p, dtype=dtype) for name in FLOAT_NAMES}
    if bits == 16:
        return state | {name: torch.zeros_like(real, dtype=torch.bfloat16) for name in FLOAT_NAMES}
    for name in FLOAT_NAMES:
        layout = torch.contiguous_format
        state[f"{name}_codes"] = torch.zeros_like(real, dtype=torch.uint8, memory_format=layout)
        state[f"{name}_bases"] = _new_bases(real)
    return state


def _copy(state: State, saved: Mapping[str, Any]) -> None:
    for name, target in state.items():
        if name not in saved:
            raise ValueError(f"te.optim.AdamW: the saved state of a parameter has no {name!r}")
        source = saved[name]  # an old checkpoint of PyTorch's has a number as the step
        source = _as_real(source) if isinstance(source, Tensor) else target.new_tensor(source)
        if source.shape != (target := _as_real(target)).shape:
            advice = ". 8-bit state needs the sharding that it had" if "bases" in name else ""
            raise ValueError(
                f"te.optim.AdamW: the saved {name!r} has the shape {list(source.shape)}, but the "
                f"parameter needs {list(target.shape)}{advice}"
            )
        target.copy_(source)


def _blocks_of(coded: State, name: str, values: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Gives the codes, the bases and the contiguous values of each part of one moment."""
    stored, bases = own_elements(coded[f"{name}_codes"]), own_elements(coded[f"{name}_bases"])
    for part in codes.parts_of(values.numel()):
        rows = codes.elements_in(stored, part), codes.elements_in(values, part)
        yield rows[0], codes.bases_in(bases, part), rows[1]


def _encode(floats: State, coded: State) -> None:
    to_nearest = torch.tensor(codes.TO_NEAREST, dtype=torch.int32, device="cpu")
    for name, is_signed in _IS_SIGNED.items():
        for blocks in _blocks_of(coded, name, own_elements(floats[name]).float().contiguous()):
            codes.encode(*blocks, to_nearest, is_signed=is_signed)


def _decode(coded: State, floats: State) -> None:
    for name, is_signed in _IS_SIGNED.items():
        values = own_elements(floats[name])
        dense = values.contiguous()
        for stored, bases, rows in _blocks_of(coded, name, dense):
            rows.copy_(codes.decoded(stored, bases, is_signed=is_signed))
        values.copy_(dense)


def converted(p: Tensor, saved: Mapping[str, Any], bits: int) -> State:
    """Gives a copy of a state with some width, rounded to nearest. Gradients must be disabled."""
    state, was_coded = new_state(p, bits), bits_of(saved) == 8
    if was_coded == (bits == 8):
        _copy(state, saved)
    else:
        other = converted(p, saved, 8 if was_coded else 32)
        (_decode if was_coded else _encode)(other, state)
        state["step"] = other["step"]
    # Code that wraps an optimizer may keep more there.
    others = {key: x for key, x in saved.items() if key not in _NAMES}
    return state | {key: x.to(p.device) if torch.is_tensor(x) else x for key, x in others.items()}
