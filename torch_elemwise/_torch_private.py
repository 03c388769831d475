"""Every use of a private torch API from Python. tests/test_torch_private.py covers each."""

from collections.abc import Callable

import torch


def route_packet(name: str, function: Callable[..., object]) -> None:
    """Make ``torch.ops.elemwise.<name>(...)`` call ``function``; ``.default`` is not affected.

    The schemas take only tensors, and this is how the call accepts numbers. An overload for each
    mix of tensors and numbers would cost microseconds for each one tried.
    """
    getattr(torch.ops.elemwise, name)._op = function
