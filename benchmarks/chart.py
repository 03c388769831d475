"""The README's chart of kernels."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.measure import Measurement

# A peer's name may have a suffix, after a hyphen, for its options.
TITLES = {
    "eager": "PyTorch eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "onednn": "oneDNN",
    "jax": "JAX",
    "numba": "Numba",
    "deepspeed": "DeepSpeed",
}


def draw(measurements: Sequence[Measurement], subtitle: str, path: Path) -> None:
    """Draws a bar for each case, which compares us with its fastest peer."""
    figure = Figure(figsize=(8, 1.1 + 0.24 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    ratios = [m.against_fastest for m in measurements]
    peers = [TITLES.get(m.fastest_peer.partition("-")[0], m.fastest_peer) for m in measurements]
    bars = axes.barh(
        [m.name.replace("/", ": ", 1).replace("/", ", ") for m in measurements],
        ratios,
        color=["tab:blue" if round(ratio, 2) >= 1 else "tab:gray" for ratio in ratios],
    )
    labels = [f"{ratio:.2f}x {peer}" for ratio, peer in zip(ratios, peers, strict=True)]
    axes.bar_label(bars, labels, padding=3, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.3, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.set_xlabel("The fastest peer's time over ours; above 1, ours is faster", fontsize=9)
    figure.suptitle(subtitle, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """Writes a figure so that equal ones give equal files."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "elemwise"}):
        figure.savefig(path, metadata={"Date": None})
