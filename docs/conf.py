"""Builds the manual as a site, from the repository's root so that links reach the changelog."""

import importlib
import re
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.autodoc.mock import mock
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

import torch_elemwise
from torch_elemwise._ir.table import OPS

project = "torch_elemwise"
release = torch_elemwise.__version__
root_doc = "docs/index"
include_patterns = ["docs/**", "README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build"]

extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 4
smartquotes_action = "D"  # only dashes
autodoc_mock_imports = ["tensorrt", "torch_tensorrt"]
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_use_index = html_domain_indices = False

PUBLIC_MODULES = [f"torch_elemwise{suffix}" for suffix in ("", ".optim", ".onnx", ".tensorrt")]
logger = logging.getLogger(__name__)


class Ops(SphinxDirective):
    """Documents the "quantized" ops of the op table, or the "plain" ones."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        is_quantized = {"quantized": True, "plain": False}[self.arguments[0]]
        names = [name for name, op in OPS.items() if op.family.startswith("quant") == is_quantized]
        return self.parse_text_to_nodes("\n".join(f".. autofunction:: {name}" for name in names))


def add_navigation(_: Sphinx, page: str, source: list[str]) -> None:
    """Makes the sidebar from each index's lists of links, so that pages stay plain Markdown."""
    if page.endswith("/index"):
        links = re.findall(r"^- \[(.+?)\]\((\S+?)\.md\)", source[0], re.MULTILINE)
        entries = "".join(f"{title.replace('`', '')} <{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n{entries}```\n"
    elif page == "README":  # It is built only to have its links checked.
        source[0] = "---\norphan: true\nnosearch: true\n---\n" + source[0]


def check_docstring(_: Sphinx, kind: str, name: str, *rest: Any) -> None:
    if kind in ("function", "class", "method") and not rest[-1]:
        logger.warning("%s has no docstring", name)


def check_public_names(_: Sphinx, environment: BuildEnvironment) -> None:
    with mock(autodoc_mock_imports):
        modules = [importlib.import_module(name) for name in PUBLIC_MODULES]
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    for name in sorted(public - environment.domains.python_domain.objects.keys()):
        logger.warning("%s is missing from docs/reference/api.md", name)


def setup(app: Sphinx) -> None:
    app.add_directive("ops", Ops)
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", check_docstring)
    app.connect("env-check-consistency", check_public_names)
