"""Saves each new statement, with its results: python -m tools.save_program PATH"""

import json
import sys

import torch

from tests.support.saved_statements import export, sample

if __name__ == "__main__":
    exported = export()
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the folders of whoever ran this
    results = [x.double().flatten().tolist() for x in exported.module()(*sample())]
    torch.export.save(exported, sys.argv[1], extra_files={"results.json": json.dumps(results)})
