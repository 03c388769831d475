"""Each statement of program text is in a .pt2 file of its version, which never changes."""

import functools
import itertools
import re

import pytest
import torch

from tests.support import saved_results, saved_version_2, saved_version_3
from tests.support.as_a_user import ROOT
from tests.support.saved_results import flat, results_and_gradients
from torch_elemwise._ir.program import parse
from torch_elemwise._ir.table import OPS, STEPS


@functools.cache
def loaded(version):
    """Gives the file's module, and the results that were stored with it."""
    extra = {saved_results.FILE: ""}
    exported = torch.export.load(ROOT / f"tests/saved/version_{version}.pt2", extra_files=extra)
    return exported.module(), saved_results.from_text(extra[saved_results.FILE])


def parser_stops_at(word, text):
    with pytest.raises(ValueError, match="of the program") as error:
        parse(f"{text} {word} ?")
    return "'?'" not in str(error.value)


def statements_of(version):
    """Asks the parser about each op, and each word that its sources quote."""
    sources = "".join(path.read_text() for path in (ROOT / "csrc/ir").iterdir())
    words = {*STEPS, *re.findall(r'"(\w+)"', sources)}
    return {
        (kind, word)
        for kind, word in itertools.product("st", words)
        if not parser_stops_at(word, f"version {version} inputs {kind}0 =")
    }


def stored_statements(version):
    nodes = loaded(version)[0].graph.find_nodes(
        op="call_function", target=torch.ops.elemwise.fused.default
    )
    programs = [parse(node.args[1]) for node in nodes]
    return {(name[0], step.op) for x in programs for name, step in (x.sizes | x.steps).items()}


def test_each_statement_is_in_the_file_of_its_version():
    """A released version is closed, so a new statement needs a new version and a new file."""
    versions = list(itertools.takewhile(bool, map(statements_of, itertools.count(1))))
    assert {word for _, word in versions[0]} <= OPS.keys()  # test_released.py has their schemas
    assert {("s", "size"), ("t", "slice"), ("t", "check_index")} <= versions[2] - versions[1]
    for version, (before, known) in enumerate(itertools.pairwise(versions), 2):
        assert known - before - stored_statements(version) == set()


def test_version_2_gives_its_results():
    module, stored = loaded(2)
    found = flat(module(*saved_version_2.sample()))
    torch.testing.assert_close(found, stored, rtol=1e-6, atol=0, equal_nan=True)


def test_version_3_gives_its_results_and_gradients():
    module, stored = loaded(3)
    found = flat(results_and_gradients(module, saved_version_3.sample()))
    torch.testing.assert_close(found, stored, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("sizes", [(5, 7), (9, 4)], ids=str)
def test_version_3_agrees_with_pytorch(sizes):
    found, expected = (
        results_and_gradients(function, saved_version_3.sample(*sizes))
        for function in (loaded(3)[0], saved_version_3.in_pytorch)
    )
    torch.testing.assert_close(found[:-2], expected[:-2], check_stride=True)
    torch.testing.assert_close(found[-2:], expected[-2:], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("check", "error", "cause"),
    [
        ("check_index", IndexError, "out of range"),
        ("check_probability", RuntimeError, "between 0 and 1"),
        ("check_conversion", RuntimeError, "cannot be converted"),
        ("check_not_nan", RuntimeError, "is NaN"),
    ],
)
def test_a_stored_check_raises(check, error, cause):
    with pytest.raises(error, match=cause):
        loaded(3)[0](*saved_version_3.sample(fault=saved_version_3.CHECKS.index(check)))
