"""The error for an op that cannot be fused."""

USE_FALLBACK = "Pass fallback=True to te.fuse, which leaves such work to PyTorch."


def cannot_fuse(op: str, cause: str, place: str, advice: str = "") -> Exception:
    """Makes the error. `advice` is a sentence with another way out."""
    ways = f"{USE_FALLBACK} {advice}".rstrip()
    return NotImplementedError(f"te.fuse cannot fuse {op}: {cause}.{place}\n{ways}")
