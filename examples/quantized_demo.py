"""Make an int8 ResNet-50 faster than its float original, with one call of te.optimize."""

from __future__ import annotations

import argparse
import logging
import statistics
import time
import warnings

import torch
import torch.nn.functional as F
import transformers
from matplotlib import cbook, image
from torch import Tensor, nn

import torch_elemwise as te

MODEL = "microsoft/resnet-50"


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def load() -> nn.Module:
    transformers.logging.set_verbosity_error()
    try:
        return transformers.ResNetForImageClassification.from_pretrained(MODEL)
    except OSError as error:
        print(f"Could not download {MODEL}: {str(error).splitlines()[0]}")
        print("Running a small ResNet on random weights instead.")
        torch.manual_seed(0)
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[1] * 4))


def photograph() -> Tensor:
    """Matplotlib's sample, a portrait of Grace Hopper, as ImageNet's models take it."""
    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg")))
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    scaled = ((pixels / 255 - mean) / deviation).permute(2, 0, 1)[None]
    return F.interpolate(scaled, (224, 224), mode="area").contiguous()


def quantized(model: nn.Module, x: Tensor) -> nn.Module:
    """PyTorch's usual steps. Activations of 7 bits suit processors with and without VNNI."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(reduce_range=True)
    exported = torch.export.export(model, (x,), strict=True)
    prepared = prepare_pt2e(exported.module(), x86.X86InductorQuantizer().set_global(config))
    prepared(x)
    return convert_pt2e(prepared)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each model")
    rounds = max(parser.parse_args().rounds, 1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    classifier, x = load(), photograph()
    original = Logits(classifier).eval()
    exported = torch.export.export(quantized(original, x), (x,))

    start = time.perf_counter()
    ours, report = te.optimize(exported, freeze=True)
    print(f"{report}\nte.optimize took {time.perf_counter() - start:.1f} s\n")

    models = {"float32": original, "int8, as exported": exported.module(), "int8, optimized": ours}
    logits = {name: model(x) for name, model in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            start = time.perf_counter()
            model(x)
            times[name].append(time.perf_counter() - start)
    print(f"Median of {rounds} runs on {torch.get_num_threads()} threads:")
    medians = {name: statistics.median(series) * 1e3 for name, series in times.items()}
    for name, median in medians.items():
        label = classifier.config.id2label[logits[name].argmax().item()]
        print(f"{name:18}{median:7.1f} ms{medians['float32'] / median:6.2f}x  {label}")
    _, expected, found = logits.values()
    print(
        f"Relative distance of the int8 logits: {(found - expected).norm() / expected.norm():.1e}"
    )
    print(f"Same answer: {(is_same := bool(found.argmax() == expected.argmax()))}")
    if not is_same:
        raise SystemExit("The two int8 models disagree.")


if __name__ == "__main__":
    main()
