"""Take distilgpt2, on torch.ops.elemwise, to .pt2, ONNX and a TensorRT engine."""

import argparse
import importlib.util
from pathlib import Path

import onnxruntime
import torch
from gpt2_demo import load, on_our_ops
from torch import Tensor, nn
from torch.export import ExportedProgram

import torch_elemwise as te
import torch_elemwise.onnx

USUAL_LENGTH, MAX_LENGTH = 32, 512


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def check(path: Path, logits: Tensor, expected: Tensor) -> None:
    error = ((logits - expected).norm() / expected.norm()).item()
    print(f"{path}: relative error of the logits {error:.1e}")
    if not error < 1e-5:
        raise SystemExit(f"{path} disagrees with the stock model.")


def build_from_onnx(source: Path, path: Path) -> None:
    """TensorRT-RTX needs no GPU for this: the engine is specialized when it is first loaded."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(source)):
        raise SystemExit(f"TensorRT could not parse {source}: {parser.get_error(0).desc()}")
    profile = builder.create_optimization_profile()
    profile.set_shape("tokens", (1, 1), (1, USUAL_LENGTH), (1, MAX_LENGTH))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise SystemExit(f"TensorRT could not build {source}.")
    path.write_bytes(engine)


def build_with_converters(exported: ExportedProgram, example: Tensor, path: Path) -> None:
    from torch_elemwise.tensorrt import export_engine

    export_engine(exported, (example,), path)


@torch.no_grad()
def export(stock: nn.Module, folder: Path) -> None:
    example = torch.randint(stock.config.vocab_size, (1, USUAL_LENGTH))
    length = torch.export.Dim("length", max=MAX_LENGTH)
    model = Logits(on_our_ops(stock)).eval()
    exported = torch.export.export(model, (example,), dynamic_shapes=({1: length},))
    print(te.tensorrt_support(exported))

    # Each file is checked at a length other than the one that it was exported with.
    tokens = torch.randint(stock.config.vocab_size, (1, 50))
    expected = stock(tokens).logits
    pt2, onnx, engine = (folder / f"gpt2.{suffix}" for suffix in ("pt2", "onnx", "engine"))
    torch.export.save(exported, pt2)
    check(pt2, torch.export.load(pt2).module()(tokens), expected)

    te.onnx.export(exported, (example,), onnx, verbose=False)
    (logits,) = onnxruntime.InferenceSession(onnx).run(None, {"tokens": tokens.numpy()})
    check(onnx, torch.from_numpy(logits), expected)

    if torch.cuda.is_available() and importlib.util.find_spec("torch_tensorrt"):
        build_with_converters(exported, example, engine)
    elif importlib.util.find_spec("tensorrt_rtx"):
        build_from_onnx(onnx, engine)
    else:
        print("No engine was built. For one: pip install tensorrt-rtx")
        return
    print(f"{engine}: built, {engine.stat().st_size / 1e6:.0f} MB; not executed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/export"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    export(load()[0], folder)


if __name__ == "__main__":
    main()
