"""Prints the TensorRT support table of docs/reference/tensorrt.md, from the rules."""

import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tests.support.checks import ELEMENTWISE, is_defined, short_name
from tests.support.oracle import DTYPES
from torch_elemwise._export.tensorrt.rules import DIFFERENCES, Rules
from torch_elemwise._ir.table import OPS

_COLUMNS = {
    "bool": [torch.bool],
    "uint8, int8, int32, int64": [torch.uint8, torch.int8, torch.int32, torch.int64],
    "float16, bfloat16, float32": [torch.float16, torch.bfloat16, torch.float32],
    "int16, float64": [torch.int16, torch.float64],
}
_QUANTIZED_COLUMNS = {
    "int8, zero point 0": [(torch.int8, 0)],
    "int8 with a zero point; uint8, int32": [(torch.int8, 1), (torch.uint8, 0), (torch.int32, 0)],
    "int16": [(torch.int16, 0)],
}


def _cell(op: str, *arguments: Any) -> str:
    """A dtype in a list stands for an input, and a number for a constant."""
    graph, constants, examples = fx.Graph(), {}, {}

    def operand(argument: Any) -> Any:
        if isinstance(argument, torch.dtype):
            return argument
        node = graph.placeholder(f"x{len(examples)}")
        if isinstance(argument, list):
            node.meta["val"] = examples[node] = torch.ones(2, 2, dtype=argument[0])
        else:
            node.meta["val"] = examples[node] = constants[node.name] = torch.tensor(argument)
        return node

    target = getattr(torch.ops.elemwise, op).default
    node = graph.call_function(target, tuple(map(operand, arguments)))
    node.meta["val"] = target(*fx.node.map_arg(node.args, examples.get))
    verdict = Rules(constants).verdict_on_any_gpu(node)
    if verdict.refusal:
        return "no"
    has_layers = verdict.has_dequantize_layer or "Q layer" in verdict.differences
    notes = [str(list(DIFFERENCES).index(key) + 1) for key in verdict.differences]
    return ("Q/DQ" if has_layers else "yes") + (f" ({', '.join(notes)})" if notes else "")


def _plain_cell(op: str, dtype: torch.dtype) -> str:
    if op == "cast":
        return _cell(op, [dtype], torch.int32)
    if op not in ELEMENTWISE:
        return _cell(op, [dtype])
    dtypes = [torch.bool, dtype, dtype] if op == "where" else [dtype] * OPS[op].arity
    return _cell(op, *[[dtype] for dtype in dtypes]) if is_defined(op, *dtypes) else ""


def _quantized_cell(op: str, case: tuple[torch.dtype, int]) -> str:
    dtype, zero_point = case
    if op == "dequantize":
        return _cell(op, [dtype], 0.5, zero_point)
    if OPS[op].family == "quantization":
        return _cell(op, [torch.float32], 0.5, zero_point, dtype)
    return _cell(op, *[[dtype], 0.5, zero_point] * (OPS[op].arity // 3), 0.5, zero_point)


def _rows(ops: list[str], columns: dict[str, Any], cell: Callable[..., str]) -> list[str]:
    groups = {}
    for op in ops:
        cells = [sorted({cell(op, case) for case in cases} - {""}) for cases in columns.values()]
        groups.setdefault(" | ".join(" or ".join(cell) for cell in cells), []).append(op)
    return [
        f"| Ops | {' | '.join(columns)} |",
        "|---" * (len(columns) + 1) + "|",
        *(
            f"| `{names}` | {cells} |"
            for cells, ops in groups.items()
            for names in textwrap.wrap(" ".join(ops), 70)
        ),
        "",
    ]


def table() -> str:
    assert sorted(map(short_name, DTYPES)) == sorted(", ".join(_COLUMNS).split(", "))
    quantized = [op for op in OPS if OPS[op].family.startswith("quant")]
    lines = _rows([op for op in OPS if op not in quantized], _COLUMNS, _plain_cell)
    lines += _rows(quantized, _QUANTIZED_COLUMNS, _quantized_cell)
    notes = (text[0].upper() + text[1:] for text in DIFFERENCES.values())
    lines += [
        textwrap.fill(f"{i}. {note}.", 100, subsequent_indent="   ")
        for i, note in enumerate(notes, 1)
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
