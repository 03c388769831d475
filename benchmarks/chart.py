"""The README's chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import libraries
from benchmarks.measure import Measurement

PEERS = {"eager": "PyTorch eager", "inductor": "Inductor", "onnxruntime": "ONNX Runtime"}
AXIS_END = 12


def series(measurements: Sequence[Measurement]) -> dict[str, dict[int, float]]:
    """Gives the ratio of each row that has one, for each kind of bar."""
    bars = {
        label: {row: m.speedups[peer] for row, m in enumerate(measurements) if peer in m.speedups}
        for peer, label in PEERS.items()
    }
    for row, m in enumerate(measurements):
        if ratios := [m.speedups[peer] for peer in libraries.PEERS if peer in m.speedups]:
            bars.setdefault("Fastest other library", {})[row] = min(ratios)
    return bars


def draw(measurements: Sequence[Measurement], subtitle: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.46 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    kinds = series(measurements)
    pitch = 0.84 / len(kinds)
    for slot, (label, rows) in enumerate(kinds.items()):
        positions = [row + pitch * (slot - (len(kinds) - 1) / 2) for row in rows]
        lengths = [min(ratio, AXIS_END) for ratio in rows.values()]
        bars = axes.barh(positions, lengths, height=pitch - 0.02, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in rows.values()], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(measurements)), [m.name.replace("/", ": ", 1) for m in measurements])
    axes.set(
        xlim=(0, AXIS_END + 1), xlabel="Peer's time over ours; above 1, torch_elemwise is faster"
    )
    axes.set_ylim(len(measurements) - 0.4, -0.6)
    axes.set_title(subtitle, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """Writes a figure so that equal ones give equal files."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "elemwise"}):
        figure.savefig(path, metadata={"Date": None})
