"""Time each way of calling the library: python -m benchmarks.entry_points [FILTER]

A few small modules go through every entry point that suits them. Each figure is the time of the
fastest of eager, Inductor and ONNX Runtime on the plain module, over the entry point's time.
"""

from __future__ import annotations

import argparse
import copy
import functools
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_elemwise as te
from benchmarks import peers
from benchmarks.case import Case, Function, Runner, values
from benchmarks.measure import agree, as_tensors, difference, interleave
from benchmarks.process import silence

WIDTH, HEAD, ROUNDS = 520, 104, 9
PEERS = ("eager", "Inductor", "ONNX Runtime")
# A compiled call that computes nothing. No backend of torch.compile can be faster.
FLOOR = "Dynamo alone"


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), -1) * sin


def qadd(x: Tensor, y: Tensor) -> Tensor:
    return ((x * 0.25 + y * 0.125) / 0.5).round().clamp(-128, 127).to(torch.int8)


def on_ops(ops: Any) -> dict[Function, Function]:
    """Gives those of the functions above that single ops can spell, on the ops of a namespace."""
    return {
        add: lambda x, y: ops.add(x, y),
        swiglu: lambda gate, up: ops.mul(ops.silu(gate), up),
        qadd: lambda x, y: ops.qadd(x, 0.25, 0, y, 0.125, 0, 0.5, 0),
    }


class Subject(nn.Module):
    """A module that calls `function`, which an entry point may replace by another spelling."""

    rows = 3, 61, 2003

    def __init__(self, function: Function, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.function, self.dtype = function, dtype

    def inputs(self, rows: int) -> list[Tensor]:
        return [values(rows, WIDTH, dtype=self.dtype) for _ in range(2)]

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.function(x, y)


class Norm(Subject):
    def __init__(self) -> None:
        super().__init__(rms_norm)
        self.weight = nn.Parameter(values(WIDTH))

    def inputs(self, rows: int) -> list[Tensor]:
        return [values(rows, WIDTH)]

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.weight)


class Rope(Subject):
    def __init__(self) -> None:
        super().__init__(rope)

    def inputs(self, rows: int) -> list[Tensor]:
        return [values(rows, heads, HEAD) for heads in (WIDTH // HEAD, 1, 1)]

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.function(x, cos, sin)


class Mlp(Subject):
    rows = 3, 61

    def __init__(self, hidden: int = 344) -> None:
        super().__init__(swiglu)
        self.gate, self.up = nn.Linear(WIDTH, hidden), nn.Linear(WIDTH, hidden)
        self.norm, self.down = Norm(), nn.Linear(hidden, WIDTH)

    def inputs(self, rows: int) -> list[Tensor]:
        return [values(rows, WIDTH)]

    def forward(self, x: Tensor) -> Tensor:
        normal = self.norm(x)
        return x + self.down(self.function(self.gate(normal), self.up(normal)))


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "add": partial(Subject, add),
    "SwiGLU": partial(Subject, swiglu),
    "RMSNorm": Norm,
    "RoPE": Rope,
    "int8 add": partial(Subject, qadd, torch.int8),
    "MLP": Mlp,
}


def respelled(plain: Subject, spelling_of: Callable[[Function], Function | None]) -> Subject:
    """Gives a copy in which each function that has another spelling is replaced by that."""
    module = copy.deepcopy(plain)
    for part in module.modules():
        if isinstance(part, Subject):
            part.function = spelling_of(part.function) or part.function
    return module


def compiled(module: nn.Module, backend: Any = "inductor") -> Function:
    return torch.compile(lambda *x: module(*x), backend=backend, fullgraph=True, dynamic=False)


def computing_once(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Function:
    """A backend for torch.compile that gives the example's results at every call."""
    results = graph(*inputs)
    return lambda *_: results


@functools.cache
def package_of(name: str, folder: Path) -> Function:
    """Compiles one AOTInductor package for any number of rows, with the functions fused."""
    module = respelled(subject_named(name), te.fuse)
    inputs, rows = module.inputs(module.rows[1]), torch.export.Dim("rows", min=2)
    program = torch.export.export(module, tuple(inputs), dynamic_shapes=[{0: rows}] * len(inputs))
    path = str(folder / f"{name.replace(' ', '_')}.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    return torch._inductor.aoti_load_package(path)


def subject_named(name: str) -> Subject:
    torch.manual_seed(0)
    return SUBJECTS[name]().eval()


def entries(
    plain: Subject, inputs: Sequence[Tensor], trains: bool
) -> Iterator[tuple[str, Function, nn.Module]]:
    """Gives each entry point's name and callable, and the module that holds its parameters."""
    if plain.function in on_ops(te):
        for name, ops in [("te.*", te), ("torch.ops", torch.ops.elemwise)]:
            yield name, (module := respelled(plain, on_ops(ops).get)), module
        yield "ops in Inductor", compiled(module := respelled(plain, on_ops(te).get)), module
    yield "te.fuse", (module := respelled(plain, te.fuse)), module
    yield "fused in Inductor", compiled(module), module
    exported = torch.export.export(plain, tuple(inputs))
    yield "te.optimize", (module := te.optimize(exported)[0]), module
    if not trains:
        yield "frozen", (module := te.optimize(exported, freeze=True)[0]), module
    yield "backend", compiled(plain, "elemwise"), plain
    te.accelerate(module := copy.deepcopy(plain))
    yield "te.accelerate", module, module


def runners_of(name: str, rows: int, trains: bool, folder: Path | None) -> dict[str, Runner]:
    """Gives a call of each peer and entry point. `folder` takes the packages, if there are any."""
    plain = subject_named(name)
    inputs = plain.inputs(rows)
    seed = values(*inputs[0].shape, dtype=plain.dtype)
    inputs[0].requires_grad_(trains)

    def step(forward: Runner, owner: nn.Module) -> Runner:
        leaves = [inputs[0], *[x for _, x in sorted(owner.named_parameters())]]
        return (lambda: torch.autograd.grad(forward(), leaves, seed)) if trains else forward

    case = Case(f"{name}/{rows}", lambda: inputs, plain, plain)
    runners = {"eager": step(partial(plain, *inputs), plain)}
    runners["Inductor"] = step(peers.inductor(case, inputs), plain)
    for entry, function, owner in entries(plain, inputs, trains):
        runners[entry] = step(partial(function, *inputs), owner)
    if not trains:
        runners["ONNX Runtime"] = peers.onnxruntime(case, inputs)
        runners[FLOOR] = partial(compiled(plain, computing_once), *inputs)
        if folder is not None:
            runners["AOTInductor"] = partial(package_of(name, folder), *inputs)
    return runners


def check(runners: dict[str, Runner]) -> None:
    """Raises unless every runner gives eager's results."""
    expected = as_tensors(runners["eager"]())
    for name, run in runners.items():
        for found, wanted in zip(as_tensors(run()), expected, strict=True):
            if not agree(found, wanted, 0, 1e-5 if wanted.is_floating_point() else None):
                raise AssertionError(f"{name} differs from eager: {difference(found, wanted)}")


def measure(runners: dict[str, Runner]) -> dict[str, str]:
    """Gives the cells of one row of the table."""
    check(runners)
    times, _ = interleave(runners, ROUNDS)
    peer = min((x for x in PEERS if x in times), key=lambda x: statistics.median(times[x]))
    cells = {"Fastest peer": peer, "Its time": f"{statistics.median(times[peer]) * 1e6:.1f} us"}
    for name in (x for x in times if x not in PEERS):
        ratios = [theirs / ours for theirs, ours in zip(times[peer], times[name], strict=True)]
        cells[name] = f"{statistics.median(ratios):.2f}x"
    return cells


def cases() -> Iterator[tuple[str, str, int, bool]]:
    """Gives each case's title, its subject's name, its rows, and whether it trains."""
    for trains in (False, True):
        for name in SUBJECTS:
            subject = subject_named(name)
            for rows in subject.rows if subject.dtype.is_floating_point or not trains else ():
                yield f"{'training ' * trains}{name}, {rows} rows", name, rows, trains


def print_table(rows: Sequence[dict[str, str]]) -> None:
    columns = [*dict.fromkeys(name for row in rows for name in row)]
    lines = [columns, ["---"] * len(columns), *[[x.get(y, "") for y in columns] for x in rows]]
    print(*[f"| {' | '.join(line)} |" for line in lines], sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.entry_points", description=__doc__.partition("\n\n")[2]
    )
    parser.add_argument("filter", nargs="?", default="", type=re.compile)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-packages", action="store_true", help="AOTInductor compiles slowly")
    arguments = parser.parse_args()
    silence()
    torch.set_num_threads(arguments.threads)
    table = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = None if arguments.no_packages else Path(temporary)
        for title, name, rows, trains in cases():
            if arguments.filter.search(title):
                with torch.set_grad_enabled(trains):
                    table.append({"Case": title} | measure(runners_of(name, rows, trains, folder)))
    print_table(table)


if __name__ == "__main__":
    main()
