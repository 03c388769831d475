"""Importing, building, and what editors see."""

import inspect
import re
import shutil
from pathlib import Path

import jedi
import pytest
import torch

import torch_elemwise
from tests.support.as_a_user import ROOT, python
from torch_elemwise._ir.table import OPS


def test_import_loads_no_compiler():
    code = """
import sys, torch, torch_elemwise as te
te.add(torch.ones(2), 1)
print([name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules])
"""
    assert python("-c", code).stdout == "[]\n"


@pytest.fixture
def copy_of_package(tmp_path):
    source = Path(torch_elemwise.__file__).parent
    return shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.so"))


def test_another_torch_minor_version(copy_of_package):
    (copy_of_package / "_built_with.txt").write_text("2.3.1")
    message = python("-c", "import torch_elemwise", cwd=copy_of_package.parent, status=1).stderr
    expected = (
        rf"ImportError: .*torch 2\.3\.1, but torch {re.escape(torch.__version__)}.*pip install"
    )
    assert re.search(expected, message)


def test_source_that_was_not_built(copy_of_package):
    (copy_of_package / "_built_with.txt").unlink()
    message = python("-c", "import torch_elemwise", cwd=copy_of_package.parent, status=1).stderr
    assert re.search("ImportError: .*has not been built.*pip install", message)


def test_configuration_report():
    report = python("-m", "torch_elemwise").stdout
    assert f"built for torch: {torch.__version__}" in report
    generates = r"(avx2|avx512|neon)\nmachine code: +can be generated, by .*libllvmlite.so"
    kernels = rf"(baseline\nmachine code: +cannot be generated: .*|{generates})"
    assert re.search(rf"instruction set: {kernels}\nthreads: +\d+\nCUDA: ", report)


def test_editors_see_every_op():
    package = Path(torch_elemwise.__file__).parent
    assert (package / "py.typed").exists()
    script = "import torch_elemwise as te\nte."
    project = jedi.Project(package.parent, sys_path=[str(package.parent)])
    found = {x.name: x for x in jedi.Script(script, project=project).complete()}
    assert set(torch_elemwise.__all__) <= found.keys()
    for name in OPS:
        function = getattr(torch_elemwise, name)
        (signature,) = found[name].get_signatures()
        assert [p.name for p in signature.params] == list(inspect.signature(function).parameters)
        assert found[name].docstring(raw=True) == inspect.getdoc(function)


def build_error(*command, **variables):
    message = python(*command, status=1, **variables).stderr
    assert "Traceback" not in message
    return message


def test_building_without_a_compiler():
    message = build_error("setup.py", "build_ext", CXX="no-such-compiler", ELEMWISE_CUDA="0")
    assert re.search("no-such-compiler was not found.*apt-get install g", message)


def test_building_with_an_old_clang(tmp_path):
    compiler = tmp_path / "clang++"
    compiler.write_text("#!/bin/sh\necho '#define __clang_major__ 14'\n")
    compiler.chmod(0o755)
    message = build_error("setup.py", "build_ext", CXX=str(compiler), ELEMWISE_CUDA="0")
    assert re.search("clang 17 or later, but .* is clang 14", message)


@pytest.mark.parametrize(
    ("preamble", "advice"),
    [
        ("import sys; sys.modules['torch'] = None", "torch is missing.*pip install torch"),
        ("import torch; torch.__version__ = '2.9.1'", "2.11 or later, but 2.9.1.*--upgrade torch"),
    ],
    ids=["none", "too old"],
)
def test_building_without_a_fitting_torch(preamble, advice):
    code = f"{preamble}; import runpy; runpy.run_path('setup.py')"
    assert re.search(advice, build_error("-c", code))


def test_no_test_imports_another():
    sources = [path.read_text() for path in ROOT.glob("tests/**/*.py")]
    assert len(sources) > 50
    assert not [
        x for x in sources if re.search(r"^(from|import) tests\b.*\btest_", x, re.MULTILINE)
    ]
