"""Saves the tests' model in this release's format: python -m tools.save_program PATH"""

import sys

import torch

from tests.support.saved_program import export

if __name__ == "__main__":
    exported = export()
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the folders of whoever ran this
    torch.export.save(exported, sys.argv[1])
