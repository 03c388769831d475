"""Keeps a frozen module from giving old results after its weights have changed."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from torch_elemwise._optimize.freezing.substitutes import first_step
from torch_elemwise._optimize.paths import watch_paths
from torch_elemwise._optimize.region import Submodule
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C

_CHECK = "weight_check"
_ADVICE = "Change the original model, and then export and freeze it again."


def detach_parameters(module: GraphModule) -> None:
    """Gives a module parameters of its own, which share memory with the old and need no gradient.

    `to` converts a parameter in place, and so would reach the exported program through it.
    """
    detached: dict[Tensor, nn.Parameter] = {}
    for name, old in list(module.named_parameters(remove_duplicate=False)):
        if type(old) is nn.Parameter:
            owner, _, field = name.rpartition(".")
            new = detached.setdefault(old, nn.Parameter(old.detach(), requires_grad=False))
            module.get_submodule(owner).register_parameter(field, new)


def inner_tensors(x: Any) -> dict[str, Tensor]:
    """Gives the tensors that a subclass such as torchao's wraps, and none for any other value."""
    is_wrapper = isinstance(x, Tensor) and hasattr(x, "__tensor_flatten__")
    return {name: getattr(x, name) for name in x.__tensor_flatten__()[0]} if is_wrapper else {}


class _Snapshot:
    """Shows whether any of a module's named tensors has been replaced, converted or written to."""

    def __init__(self, module: nn.Module, weights: Mapping[str, Tensor]) -> None:
        self._paths_hold = watch_paths(module, weights)
        self._wrappers: list[Tensor] = []
        self._fields: list[str] = []
        self._inner: list[Tensor] = []
        self._weights = tuple([y for x in weights.values() for y in self._with_inner(x)])
        # While these live, no other memory can be mistaken for them.
        self._storages = [x.untyped_storage() for x in self._weights]
        self._fingerprint = _C.fingerprint_of(self._weights)

    def _with_inner(self, weight: Tensor) -> list[Tensor]:
        """Gives a weight and all tensors in it. A write to a wrapper counts only for that."""
        inner = inner_tensors(weight)
        self._wrappers += [weight] * len(inner)
        self._fields += inner.keys()
        self._inner += inner.values()
        return [weight, *[y for x in inner.values() for y in self._with_inner(x)]]

    def holds(self) -> bool:
        return (
            self._paths_hold()
            and all(map(operator.is_, map(getattr, self._wrappers, self._fields), self._inner))
            and _C.fingerprint_of(self._weights) == self._fingerprint
        )


class WeightCheck(Submodule):
    """Raises unless a frozen module's weights are as they were at freezing."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.weights = dict(weights)

    def watch(self, module: nn.Module) -> None:
        """Takes the module's present tensors for the frozen ones."""
        for name in self.weights:
            # A copy of a GraphModule has only the attributes that its graph reads.
            with contextlib.suppress(AttributeError):
                self.weights[name] = operator.attrgetter(name)(module)
        self._snapshot = _Snapshot(module, self.weights)

    def forward(self) -> None:
        # A tracer has put tensors of its own in the module.
        if not (torch.compiler.is_compiling() or self._snapshot.holds()):
            raise RuntimeError(
                f"A weight has been changed, replaced or converted since freezing. {_ADVICE}"
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes a snapshot of its own, so the weights must still match this one's."""
        self.forward()
        return {key: value for key, value in vars(self).items() if key != "_snapshot"}


def _is_same(old: Tensor, new: Any) -> bool:
    if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    ours, theirs = inner_tensors(old), inner_tensors(new)
    if ours or theirs:
        wrappers: Any = old, new
        forms = [(type(x), x.__tensor_flatten__()) for x in wrappers if inner_tensors(x)]
        return forms[:1] == forms[1:] and all(map(_is_same, ours.values(), theirs.values()))
    copies = (x.detach().cpu().clone(memory_format=torch.contiguous_format) for x in (old, new))
    return torch.equal(*[x.flatten().view(torch.uint8) for x in copies])  # so NaN equals NaN


def _refuse_new_weights(module: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Runs before load_state_dict has written anything to the module."""
    check = module.get_submodule(_CHECK)
    check()
    for name, weight in check.weights.items():
        if not _is_same(weight, state.get(prefix + name, weight)):
            raise RuntimeError(f"A frozen model cannot load a new {prefix}{name}. {_ADVICE}")


def _watch_weights(module: Any, *_: Any) -> None:
    module.get_submodule(_CHECK).watch(module)


def is_frozen(module: GraphModule) -> bool:
    """Says whether a module holds values that freezing has computed from its weights."""
    return isinstance(getattr(module, _CHECK, None), WeightCheck)


def guard_weights(module: GraphModule, names: Sequence[str]) -> None:
    """Makes a module raise when one of these tensors is loaded anew, or has changed at a call."""
    weights = {name: operator.attrgetter(name)(module) for name in names}
    module.add_submodule(_CHECK, WeightCheck(weights))
    _watch_weights(module)
    with module.graph.inserting_before(first_step(module.graph)):
        module.graph.call_module(_CHECK)
    module.register_load_state_dict_pre_hook(_refuse_new_weights)
    module.register_load_state_dict_post_hook(_watch_weights)
    torch_private.after_deepcopy(module, _watch_weights)
