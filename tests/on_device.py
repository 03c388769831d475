"""Runs calls that tests write with CPU tensors on another device, in the very same layouts."""

import torch

from tests.support import assert_same_bits

# These may reach the C library, whose last bit differs from CUDA's.
USE_THE_LIBRARY = {"sin", "cos", "qsin", "qcos"}


def mirrored(call, device):
    """Wrap the extension's `call`. Results must also have the bits that the CPU gives."""

    def call_on_device(name, out, arguments):
        storages = {}

        def mirror(value, by_value_if_0_dim=True):
            if not isinstance(value, torch.Tensor) or (by_value_if_0_dim and value.dim() == 0):
                return value
            storage = value.untyped_storage()
            raw = torch.empty(0, dtype=torch.uint8).set_(storage)
            _, copy = storages.setdefault(storage.data_ptr(), (raw, raw.to(device, copy=True)))
            view = torch.empty(0, dtype=value.dtype, device=device)
            return view.set_(
                copy.untyped_storage(), value.storage_offset(), value.shape, value.stride()
            )

        expected = call(name, None, arguments)
        if expected is NotImplemented:
            return expected
        result = call(name, mirror(out, by_value_if_0_dim=False), tuple(map(mirror, arguments)))
        if name not in USE_THE_LIBRARY:
            assert_same_bits(result, expected)
        if out is None:
            return result.cpu()
        for raw, copy in storages.values():
            raw.copy_(copy)
        return out

    return call_on_device
