"""Notes the state of autocast at a call, and brings it back when that call is followed or run."""

import contextlib
from collections.abc import Iterator

import torch

# The dtype to which autocast narrows on the CPU and on CUDA, or None where it is off.
Autocast = tuple[torch.dtype | None, torch.dtype | None]


def _dtype_on(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def current_autocast() -> Autocast:
    return _dtype_on("cpu"), _dtype_on("cuda")


@contextlib.contextmanager
def under_autocast(state: Autocast) -> Iterator[None]:
    """Sets the state itself, since export would record a `torch.autocast` block."""
    with contextlib.ExitStack() as undo:
        # Only the end of a real block would clear the cache of narrowed weights.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for device, dtype in zip(("cpu", "cuda"), state, strict=True):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            torch.set_autocast_enabled(device, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(device, dtype)
        yield
