"""The error for an op that cannot be fused."""

USE_THE_BACKEND = (
    'Move it out of the fused function, or use torch.compile(backend="elemwise"), which leaves '
    "such ops to PyTorch."
)


def cannot_fuse(op: str, cause: str, place: str, advice: str = USE_THE_BACKEND) -> Exception:
    return NotImplementedError(f"te.fuse cannot fuse {op}: {cause}.{place}\n{advice}")
