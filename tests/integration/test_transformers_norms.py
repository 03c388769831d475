"""Every RMSNorm and LayerNorm class in transformers is right under te.fuse, or is refused."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import torch_elemwise as te

WIDTH = 8


def distinct_classes():
    """Most are copies of a few, and importing each model would take minutes."""
    root, found = Path(pytest.importorskip("transformers").__file__).parent, {}
    for path in sorted(root.glob("models/*/modeling_*.py")):
        pattern = r"^class (\w*(?:RMSNorm|RmsNorm|LayerNorm)\w*)\(.*?(?=^\S|\Z)"
        for match in re.finditer(pattern, path.read_text(), re.MULTILINE | re.DOTALL):
            text = match[0].replace(match[1], "Norm")
            text = ast.unparse(ast.parse(re.sub(r'r?""".*?"""', "0", text, flags=re.DOTALL)))
            found.setdefault(
                text, (f"transformers.models.{path.parent.name}.{path.stem}", match[1])
            )
    return found.values()


def instance_and_inputs(kind):
    """None for a class that needs a model's configuration, or holds other layers."""
    required = [
        [
            x
            for x in list(inspect.signature(f).parameters.values())[1:]
            if x.default is x.empty and x.kind < 2
        ]
        for f in (kind.__init__, kind.forward)
    ]
    inputs = [torch.randn(2, WIDTH, WIDTH, WIDTH) for _ in required[1]]
    try:
        module = kind(*[WIDTH] * len(required[0])).eval()
        module(*inputs)
    except (AttributeError, TypeError, RuntimeError, ValueError):
        return None
    is_norm = all("Norm" in type(x).__name__ for x in module.modules())
    return (module, inputs) if is_norm else None


@pytest.mark.filterwarnings("ignore")
def test_each_norm_fuses_unchanged():
    torch.manual_seed(0)
    fusing, refused = [], {}
    for path, name in distinct_classes():
        if (made := instance_and_inputs(getattr(importlib.import_module(path), name))) is None:
            continue
        module, inputs = made
        leaves = [x.requires_grad_() for x in (*inputs, *module.parameters())]
        for parameter in module.parameters():
            parameter.detach().normal_()
        found = []
        try:
            for run in (module, te.fuse(module)):
                result = run(*inputs)
                result = result[0] if isinstance(result, tuple) else result
                found.append(
                    (result, torch.autograd.grad(result.sin().sum(), leaves, allow_unused=True))
                )
        except NotImplementedError as error:
            refused[name] = str(error)
            continue
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3, msg=lambda x, n=name: f"{n}: {x}")
        fusing.append(name)
    print(len(fusing), "fuse")
    assert not refused
    assert len(fusing) > 30
