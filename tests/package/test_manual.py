"""The manual's examples run, and its pages keep their form. `./run docs` checks the links."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks import jobs_chart
from tests.support.as_a_user import ROOT, run_examples
from torch_elemwise._ops import elementwise

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
ADDING_AN_OP = ROOT / "docs/internals/adding-an-op.md"
BLOCK = re.compile(r"^ *```(.*?)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def save_small_model(folder):
    """transformers takes a folder before a model of that name on the hub."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)


@for_each([page for page in PAGES if "```python" in page.read_text()])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if MODEL in page.read_text():
        save_small_model(MODEL)
    run_examples(page)


@for_each(PAGES)
def test_no_example_is_left_out(page):
    labels = {"python", "sh", "text", "cpp", "{eval-rst}"}
    # tests/export/test_tensorrt.py runs those of the first, and the second quotes the source.
    if page in (ROOT / "docs/guides/export.md", ADDING_AN_OP):
        labels.add("py")
    for label, code in BLOCK.findall(page.read_text()):
        assert label in labels
        if label == "text":
            assert not re.search(r"^\s*(import|from|assert) \w", code, re.MULTILINE)


def test_the_code_that_adds_an_op_is_the_sources():
    files = ROOT / "csrc/math/op_table.h", ROOT / "csrc/math/formulas.h", Path(elementwise.__file__)
    for (_, code), file in zip(BLOCK.findall(ADDING_AN_OP.read_text()), files, strict=True):
        assert " ".join(code.split()) in " ".join(file.read_text().split())


@for_each(PAGES)
def test_lines_and_tables_are_easy_to_read(page):
    for line in BLOCK.sub("", page.read_text()).splitlines():
        if line.startswith("|"):
            assert len(line) <= 200, "use a list"
            assert not re.search(r"\d(x|%| [mun]?s|\.\d+)[;,] \d", line), "one figure a cell"
        else:
            assert len(re.sub(r"\]\(.*?\)", "]", line)) <= 100, "wrap it"


def test_the_source_names_only_pages_that_exist():
    folders = ("benchmarks", "csrc", "examples", "tests", "tools", "torch_elemwise")
    files = [x for folder in folders for x in (ROOT / folder).rglob("*")]
    sources = [x.read_text() for x in files if x.suffix in (".py", ".h", ".cpp", ".sh")]
    named = set(re.findall(r"\bdocs/[\w/-]+\.(?:md|svg)", "\n".join(sources)))
    assert named
    assert not [path for path in named if not (ROOT / path).exists()]


def test_the_chart_of_whole_jobs_has_the_tables_figures(tmp_path):
    def labels(chart):
        return re.findall(r">([^<>]*[a-z][^<>]*)</text>", chart.read_text())

    jobs_chart.draw(tmp_path / "jobs.svg")
    drawn = labels(tmp_path / "jobs.svg")
    assert jobs_chart.jobs()["Training"]["distilgpt2"] in drawn
    assert labels(ROOT / "docs/performance/jobs.svg") == drawn, "python -m benchmarks.jobs_chart"
