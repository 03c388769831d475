"""Fine-tunes distilgpt2 with each width of AdamW's state, and plots the loss on held-out text.

`python -m benchmarks.fine_tune --help` lists the options. The model comes from Hugging Face, and
the text is the language reference that comes with Python.
"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from matplotlib.figure import Figure
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import short_name
from benchmarks.chart import save

MODEL = "distilbert/distilgpt2"
LENGTH, HELD_OUT, CHECKS, RATE = 64, 16, 6, 5e-5


class Run(NamedTuple):
    dtype: torch.dtype
    bits: int | None  # of our optimizer, or None for PyTorch's

    @property
    def name(self) -> str:
        optimizer = f"{self.bits}-bit state" if self.bits else "torch.optim.AdamW"
        return f"{short_name(self.dtype)}, {optimizer}"


DTYPES = (torch.float32, torch.bfloat16)
RUNS = [Run(dtype, bits) for dtype in DTYPES for bits in (None, 32, 16, 8)]
# It has the stock model and loss too, and so nothing of ours.
REFERENCE = RUNS[0]


def passages() -> Tensor:
    """Gives the text as shuffled rows of tokens. A paragraph that recurs is taken once."""
    paragraphs = dict.fromkeys(x for topic in topics.values() for x in topic.split("\n\n"))
    text = " ".join(" ".join(paragraphs).split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    rows = tokens.unfold(0, LENGTH + 1, LENGTH + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def loss_of(model: Any, rows: Tensor, is_stock: bool) -> Tensor:
    hidden, targets = model.transformer(rows[:, :-1]).last_hidden_state, rows[:, 1:]
    if is_stock:
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1), targets.flatten())
    return te.linear_cross_entropy(hidden, model.lm_head.weight, targets)


def train(run: Run, rows: Tensor, steps: int) -> dict[int, float]:
    """Gives the held-out loss after some of the steps. Dropout is off, so that runs can agree."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=run.dtype).eval()
    if not (is_stock := run == REFERENCE):
        te.accelerate(model)
    optimizer: torch.optim.Optimizer = (
        te.optim.AdamW(model.parameters(), RATE, state_bits=run.bits)
        if run.bits
        else torch.optim.AdamW(model.parameters(), RATE, fused=True)
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    held_out, training, losses = rows[:HELD_OUT], rows[HELD_OUT:], {}
    for step in range(steps + 1):
        if step:
            loss_of(model, training[None, step % len(training)], is_stock).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step == steps or step % max(steps // CHECKS, 1) == 0:
            with torch.no_grad():
                losses[step] = loss_of(model, held_out, is_stock).item()
    return losses


def draw(curves: dict[Run, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for axes, dtype in zip(figure.subplots(1, 2, sharey=True), DTYPES, strict=True):
        for run, curve in curves.items():
            style = {32: "C0o-", 16: "C1s-", 8: "C2^-"}.get(run.bits or 0, "C3x-")
            if run == REFERENCE or run.dtype == dtype:
                line = list(map(int, curve)), list(curve.values())
                axes.plot(*line, "k--" if run == REFERENCE else style, label=run.name, markersize=4)
        axes.set(title=f"Parameters in {short_name(dtype)}", xlabel="Step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.15)  # room for the legend
        axes.legend(frameon=False, fontsize=8, loc="upper right")
    figure.supylabel("Loss on held-out text", fontsize=10)
    save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the names of the runs to make")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--out", type=Path, default=Path("benchmarks/results"), help="its runs are plotted"
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options.out.mkdir(parents=True, exist_ok=True)
    files, rows = {run: options.out / f"{run.name}.json" for run in RUNS}, passages()
    for run in RUNS:
        if re.search(options.pattern, run.name):
            files[run].write_text(json.dumps(train(run, rows, options.steps)))
    curves = {run: json.loads(file.read_text()) for run, file in files.items() if file.exists()}
    for run, curve in curves.items():
        print(f"{run.name}: {' '.join(f'{x:.4f}' for x in curve.values())}")
    draw(curves, options.out / "fine_tune.svg")


if __name__ == "__main__":
    main()
