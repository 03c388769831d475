"""What a release offered, and what its users stored. The files in tests/saved never change."""

import inspect
import io
import pickletools
import re
import zipfile

import pytest
import torch

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.as_a_user import ROOT, python
from tests.support.tensorrt_setup import engines_recorded, needs_rtx

# Each file has what one release added.
INTERFACE = [
    line
    for path in sorted((ROOT / "tests/saved").glob("interface_*.txt"))
    for line in path.read_text().splitlines()
]
PICKLE = ROOT / "tests/saved/pickle_eeaf7ec.pt"


def described(line):
    """Without the keywords and defaults that have been added since, which no older call uses."""
    path = re.match(r"[\w.]+", line)[0]
    value = te
    for name in path.split(".")[1:]:
        value = getattr(value, name)
    if isinstance(value, te.ElementWiseOperation):
        return f"{path} = {value.value}"
    parameters = inspect.signature(value).parameters.values()
    is_optional = [x.kind == x.KEYWORD_ONLY and x.default is not x.empty for x in parameters]
    parameters = [
        x
        for x, may_go in zip(parameters, is_optional, strict=True)
        if not may_go or f" {x.name}=" in line
    ]
    parameters = [x if f"{x.name}=" in line else x.replace(default=x.empty) for x in parameters]
    return path + str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))


def check_names(lines):
    assert lines
    assert [described(line) for line in lines] == lines


def test_names_and_signatures():
    check_names([x for x in INTERFACE if re.match(r"torch_elemwise\.(?!tensorrt\.)", x)])


def test_every_public_name_is_on_record():
    recorded = {re.match(r"[\w.:]+", line)[0] for line in INTERFACE}
    ops = [x for x in torch._C._dispatch_get_all_op_names() if x.startswith("elemwise::")]
    names = [f"torch_elemwise.{x}" for x in te.__all__ if x != "ElementWiseOperation"]
    assert {*ops, *names} <= recorded


@needs_rtx
def test_names_and_signatures_for_tensorrt():
    with engines_recorded():
        check_names([x for x in INTERFACE if x.startswith("torch_elemwise.tensorrt.")])


def test_schemas():
    schemas = [line for line in INTERFACE if line.startswith("elemwise::")]
    ops = [getattr(torch.ops.elemwise, re.match(r"elemwise::(\w+)", x)[1]) for x in schemas]
    assert len(schemas) > 150
    assert [str(op.default._schema) for op in ops] == schemas


def check_stored(stored):
    x = torch.linspace(-3, 3, 7)
    assert all(value is getattr(te, name) for name, value in stored.functions.items())
    assert stored.onnx == [te.onnx.export, te.onnx.translation_table]
    assert stored.operation is te.ElementWiseOperation.FLOOR_DIV
    assert stored.fused_function(x).equal(te.silu(x))
    assert stored.fused_module(x).equal(x.clamp(-2, 2))
    assert stored.fused_op(x, 1).equal((x + 1).relu())
    assert stored.traced(x).equal(te.exp(x + 1) * 2)
    assert (stored.report.groups, stored.report.skipped.total()) == (1, 1)
    assert "we have no such op" in str(stored.report)
    assert stored.support.supported
    assert "1 of 1" in str(stored.support)


def test_a_pickle_from_the_first_release():
    check_stored(torch.load(PICKLE, weights_only=False))


def test_a_former_name_imports_the_package_by_itself():
    stored = b"ctorch_elemwise._lowering.decompose\ndecompose\n."
    python("-c", f"import pickle; assert pickle.loads({stored!r}).__name__ == 'decompose'")


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_new_pickle_names_nothing_private(protocol):
    file = io.BytesIO()
    torch.save(torch.load(PICKLE, weights_only=False), file, pickle_protocol=protocol)
    with zipfile.ZipFile(file) as archive:
        content = archive.read("archive/data.pkl")
    words = " ".join(str(argument) for _, argument, _ in pickletools.genops(content))
    assert "torch_elemwise" in words
    assert "torch_elemwise._" not in words
    file.seek(0)
    check_stored(torch.load(file, weights_only=False))
