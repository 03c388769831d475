"""examples/export_gpt2.py, on a small model of the same architecture."""

import importlib

import torch
import transformers

import torch_elemwise as te
from tests.support.as_a_user import ROOT
from tests.support.tensorrt_setup import HAS_RTX, engines_recorded, needs_rtx


def small_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=100, n_embd=32, n_layer=1, n_head=2, attn_implementation="eager"
    )
    return transformers.GPT2LMHeadModel(config).eval()


def test_the_example_writes_every_file(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    importlib.import_module("export_gpt2").export(small_gpt2(), tmp_path)
    output = capsys.readouterr().out
    assert "3 of 3 elemwise nodes convert" in output
    assert output.count("relative error") == 2
    assert (tmp_path / "gpt2.engine").exists() or not HAS_RTX


@needs_rtx
def test_the_whole_model_builds_through_the_converters(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("export_gpt2")
    model = example.Logits(example.on_our_ops(small_gpt2())).eval()
    tokens, length = torch.zeros(1, 8, dtype=torch.int64), torch.export.Dim("length", max=64)
    with engines_recorded() as networks:
        te.tensorrt.export_engine(model, (tokens,), tmp_path / "e", dynamic_shapes=({1: length},))
    (network,) = networks
    assert tuple(network.inputs[0].shape) == (1, -1)
