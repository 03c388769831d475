"""Runs pytest on another build of the extension. The arguments are LIBRARY, and then pytest's."""

import importlib.machinery
import importlib.util
import sys

import pytest
import torch  # noqa: F401  (its libraries must be loaded first)

if __name__ == "__main__":
    name, (library, *arguments) = "torch_elemwise._C", sys.argv[1:]
    loader = importlib.machinery.ExtensionFileLoader(name, library)
    sys.modules[name] = importlib.util.module_from_spec(
        importlib.util.spec_from_loader(name, loader)
    )
    loader.exec_module(sys.modules[name])
    sys.exit(pytest.main(arguments))
