"""Saves the fixture of a new version of program text: python -m tools.save_program VERSION

The model comes from tests/support/saved_version_VERSION.py. A file that exists is never replaced.
"""

import importlib
import sys

import torch

from tests.support import saved_results
from tests.support.as_a_user import ROOT

if __name__ == "__main__":
    name = f"version_{sys.argv[1]}"
    source = importlib.import_module(f"tests.support.saved_{name}")
    exported = source.export()
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the folders of whoever ran this
    results = saved_results.results_and_gradients(exported.module(), source.sample())
    extra_files = {saved_results.FILE: saved_results.to_text(results)}
    with (ROOT / f"tests/saved/{name}.pt2").open("xb") as file:
        torch.export.save(exported, file, extra_files=extra_files)
