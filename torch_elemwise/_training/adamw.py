"""What te.optim.AdamW does with its groups: it checks them, steps them, and loads them."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn

from torch_elemwise._runtime.extension import _C
from torch_elemwise._training.adamw_steps import adamw_step, adamw_step_in_blocks, coefficients
from torch_elemwise._training.codes import BLOCK
from torch_elemwise._training.moments import (
    CODED_NAMES,
    FLOAT_NAMES,
    State,
    bits_of,
    converted,
    is_dtensor,
    new_state,
    own_elements,
)
from torch_elemwise._training.rounding import START_LIMIT, key_of

# A group keeps the seed of its next step's random bits under this name. It is None until needed.
SEED = "rounding_seed"

_HALVES = (torch.bfloat16, torch.float16)
_REAL_DTYPES = frozenset((*_HALVES, torch.float32, torch.float64))
_DTYPES = _REAL_DTYPES | {torch.complex64, torch.complex128}
_PLAIN_TYPES = frozenset((Tensor, nn.Parameter))
# These options of PyTorch's say how it runs a step, or cannot differ from what ours does.
_NOT_LOADED = (
    "amsgrad",
    "capturable",
    "decoupled_weight_decay",
    "differentiable",
    "foreach",
    "fused",
)
# An 8-bit step copies a parameter that is not contiguous in so many slabs, unless those are small.
_SLABS, _LEAST_SLAB = 16, 2**17

_Group = MutableMapping[str, Any]
_Row = tuple[Any, ...]


def _check_algorithm(group: Mapping[str, Any]) -> None:
    if type(bits := group["state_bits"]) is not int or bits not in (32, 16, 8):
        raise ValueError(f"te.optim.AdamW: state_bits must be 32, 16 or 8, not {bits!r}")
    if group.get("amsgrad"):
        raise ValueError("te.optim.AdamW: amsgrad is not supported")


def check_options(group: Mapping[str, Any]) -> None:
    """Raises unless the options of a new group are valid. A scheduler may later set others."""
    _check_algorithm(group)
    if len(betas := group["betas"]) != 2:
        raise ValueError(f"te.optim.AdamW: betas must be two numbers, not {betas!r}")
    numbers = {name: group[name] for name in ("lr", "eps", "weight_decay")}
    for name, value in (*numbers.items(), ("each of betas", betas[0]), ("each of betas", betas[1])):
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"te.optim.AdamW: as a tensor, {name} must have one element")
        if not value >= 0:
            raise ValueError(f"te.optim.AdamW: {name} must be 0 or more, not {value}")
        if name not in numbers and value >= 1:
            raise ValueError(f"te.optim.AdamW: {name} must be less than 1, not {value}")


def _first_seed(position: int) -> int:
    """Gives the seed with which the group at some position begins."""
    distributed = torch.distributed
    # Replicas must round alike or drift apart, and their own generators often differ by design.
    if (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    ):
        return position << 40  # each step adds 1, so no group reaches the next one's seeds
    return int(torch.randint(2**62, (), device="cpu"))


def _local(p: Any, grad: Any, moments: Sequence[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Gives the real numbers in this process of a parameter, its gradient and its moments."""
    if is_dtensor(p):
        grad = grad.redistribute(placements=p.placements)
        torch.autograd.graph.increment_version(p)
    return own_elements(p), own_elements(grad), [own_elements(x) for x in moments]


def _step_in_slabs(row: _Row) -> None:
    """Makes an 8-bit step on contiguous copies of a few rows at a time, which hold whole blocks."""
    p, grad, mean_codes, mean_bases, square_codes, square_bases, start, *numbers = row
    width = p.numel() // len(p)
    fewest = BLOCK // math.gcd(BLOCK, width)
    count = max(max(p.numel() // _SLABS, _LEAST_SLAB) // (fewest * width), 1) * fewest
    for first in range(0, len(p), count):
        rows = slice(first, first + count)
        blocks = slice(rows.start * width // BLOCK, rows.stop * width // BLOCK)
        mean = mean_codes[rows], mean_bases.view(-1)[blocks]
        square = square_codes[rows], square_bases.view(-1)[blocks]
        dense, offset = p[rows].contiguous(), start + first * width
        adamw_step_in_blocks(dense, grad[rows].contiguous(), *mean, *square, offset, *numbers)
        p[rows] = dense


class _GroupStep:
    """The step of one group. Making it checks the group, and changes nothing.

    On small tensors Python takes much of a step's time, so each fact is read once for the group.
    """

    def __init__(self, group: _Group) -> None:
        self._group, self._bits = group, group["state_bits"]
        _check_algorithm(group)
        params = group["params"]
        grads, dtypes = [p.grad for p in params], {p.dtype for p in params}
        self._params = [p for p, grad in zip(params, grads, strict=True) if grad is not None]
        self._grads = [grad for grad in grads if grad is not None]
        self.rounds = self._bits != 32 or not dtypes.isdisjoint(_HALVES)
        self._is_plain = dtypes <= _REAL_DTYPES and set(map(type, params)) <= _PLAIN_TYPES
        if not {grad.layout for grad in self._grads} <= {torch.strided}:
            raise RuntimeError(
                "te.optim.AdamW does not support sparse gradients; torch.optim.SparseAdam does"
            )
        if not self._is_plain and (others := {p.dtype for p in self._params} - _DTYPES):
            raise TypeError(f"te.optim.AdamW does not support parameters of {others.pop()}")

    def _states_in(self, states: MutableMapping[Tensor, Any]) -> list[State]:
        """Gives the state of each parameter, which is made or converted if need be."""
        found, bits = [states[p] for p in self._params], self._bits
        for p, state in zip(self._params, found, strict=True):
            if bits_of(state) != bits:
                new = converted(p, state, bits) if bits_of(state) else state | new_state(p, bits)
                state.clear()
                state.update(new)
        return found

    def rows(self, states: MutableMapping[Tensor, Any]) -> list[_Row]:
        """Counts the step, and lists the arguments of the call for each parameter."""
        group, params, grads, key = self._group, self._params, self._grads, 0
        own = self._states_in(states)
        if (seed := group.get(SEED)) is not None:
            key, group[SEED] = key_of(seed), seed + 1
        steps = _C.increment([state["step"] for state in own])
        numbers = {step: (key, *coefficients(group, step)) for step in set(steps)}
        moments = map(operator.itemgetter(*(CODED_NAMES if self._bits == 8 else FLOAT_NAMES)), own)
        tensors: Iterable[Any] = zip(params, grads, moments, strict=True)
        if not self._is_plain:
            tensors = itertools.starmap(_local, tensors)
        starts = itertools.accumulate(map(Tensor.numel, params), initial=0)
        return [
            (p, grad, *stored, start % START_LIMIT, *numbers[step])
            for (p, grad, stored), start, step in zip(tensors, starts, steps, strict=False)
        ]


def step(groups: Sequence[_Group], states: MutableMapping[Tensor, Any]) -> None:
    """Updates each parameter that has a gradient. Gradients must be disabled."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "te.optim.AdamW: a CUDA graph cannot capture a step, since its replays would all "
            "repeat one count of steps and one set of random bits"
        )
    with_floats: list[_Row] = []
    with_codes: list[_Row] = []
    for position, (group, own) in enumerate([(x, _GroupStep(x)) for x in groups]):
        if own.rounds and group.get(SEED) is None:
            group[SEED] = _first_seed(position)
        (with_codes if group["state_bits"] == 8 else with_floats).extend(own.rows(states))
    adamw_step._call_each(with_floats)
    contiguous = []
    for row in with_codes:
        if row[0].is_contiguous() and row[1].is_contiguous():
            contiguous.append(row)
        else:
            _step_in_slabs(row)
    adamw_step_in_blocks._call_each(contiguous)


@torch.inference_mode(False)
@torch.no_grad()
def loaded(
    groups: Sequence[_Group], saved: Mapping[str, Any]
) -> tuple[list[_Group], dict[Any, Any]]:
    """Gives the groups and the states that a `state_dict` stands for, at the widths of `groups`."""
    ours, theirs = ([len(x["params"]) for x in y] for y in (groups, saved["param_groups"]))
    if ours != theirs:
        raise ValueError(
            f"te.optim.AdamW: the saved groups have {theirs} parameters, but ours have {ours}"
        )
    new_groups, states, others = list[_Group](), {}, dict(saved["state"])
    for group, given in zip(groups, saved["param_groups"], strict=True):
        options = {**group, SEED: None, **given, "state_bits": group["state_bits"]}
        _check_algorithm(options)
        new_groups.append({name: x for name, x in options.items() if name not in _NOT_LOADED})
        for p, name in zip(group["params"], given["params"], strict=True):
            if state := others.pop(name, None):
                states[p] = converted(p, state, group["state_bits"])
    return new_groups, states | others
