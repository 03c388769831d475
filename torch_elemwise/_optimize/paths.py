"""Notices when an attribute of a module, or of one inside it, is replaced."""

import functools
from collections.abc import Callable, Iterable

from torch import nn

from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C


def watch_paths(module: nn.Module, names: Iterable[str]) -> Callable[[], bool]:
    """Gives a test that nothing on these dotted names has been replaced or added since."""
    paths = [torch_private.entries_on_path(module, name) for name in names]
    holders = {(id(holder), key): holder for path in paths for holder, key in path}
    entries = [x for (_, key), holder in holders.items() for x in (holder, key, holder.get(key))]
    return functools.partial(_C.entries_hold, tuple(entries))
