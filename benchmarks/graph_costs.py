"""Times whole graphs through te.optimize and the backend, and measures their peak memory.

`python -m benchmarks.graph_costs [name ...]` runs the named cases, or all of them. Times are the
CPU time of one thread. Only `generate` and `exports` need a download.
"""

from __future__ import annotations

import copy
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from torch.export import Dim, export
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

import torch_elemwise as te
import torch_elemwise.onnx
from benchmarks import networks, peers
from benchmarks.case import Runner
from benchmarks.measure import BATCH_SECONDS, peak_bytes

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama_config(layers: int, vocabulary: int = 8192) -> Any:
    """Gives the configuration of a Llama whose layers have SmolLM2's sizes."""
    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )


def llama(layers: int) -> Any:
    return transformers.LlamaForCausalLM(llama_config(layers))


def compare(label: str, runners: Mapping[str, Runner], rounds: int = 15) -> None:
    """Prints the time of each of two runners, and the median of the first's over the second's."""

    def seconds(run: Runner, calls: int) -> float:
        start = time.process_time()
        for _ in range(calls):
            run()
        return (time.process_time() - start) / calls

    for run in runners.values():
        seconds(run, 2)
    calls = int(BATCH_SECONDS / seconds(next(iter(runners.values())), 1)) + 1
    pairs = [[seconds(run, calls) for run in runners.values()] for _ in range(rounds)]
    times = ", ".join(
        f"{name} {statistics.median(series) * 1e3:.3f} ms"
        for name, series in zip(runners, zip(*pairs, strict=True), strict=True)
    )
    print(f"{label}: {times}, {statistics.median(a / b for a, b in pairs):.2f}x", flush=True)


@torch.no_grad()
def norms() -> None:
    for dtype, tokens in itertools.product((torch.float32, torch.bfloat16), (1, 128, 1000)):
        torch.compiler.reset()
        model = nn.Sequential(*[LlamaRMSNorm(576) for _ in range(8)]).to(dtype)
        compiled = torch.compile(model, backend="elemwise", dynamic=True)
        x = torch.randn(1, tokens, 576, dtype=dtype)
        runners = {"eager": partial(model, x), "backend": partial(compiled, x)}
        compare(f"eight RMSNorms, {dtype}, {tokens} tokens", runners)


def memory() -> None:
    def step(model: Any, tokens: Tensor, has_autocast: bool) -> None:
        with torch.autocast("cpu", enabled=has_autocast):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        model.zero_grad()

    gpt2 = transformers.GPT2Config(n_layer=2, n_embd=256, n_head=4, vocab_size=1024)
    for name, model, shape, has_autocast in [
        ("one Llama layer under autocast", llama(1), (1, 512), True),
        ("two Llama layers", transformers.LlamaForCausalLM(llama_config(2, 512)), (2, 512), False),
        ("two GPT-2 layers", transformers.GPT2LMHeadModel(gpt2), (4, 256), False),
    ]:
        torch.compiler.reset()
        tokens = torch.randint(model.config.vocab_size, shape)
        compiled = torch.compile(model, backend="elemwise")
        step(compiled, tokens, has_autocast)
        eager, ours = (
            peak_bytes(partial(step, x, tokens, has_autocast)) / 2**20 for x in (model, compiled)
        )
        print(f"peak of training {name}: eager {eager:.1f} MiB, backend {ours:.1f} MiB", flush=True)


def adamw() -> None:
    def optimizer(layer: nn.Module) -> torch.optim.AdamW:
        for x in layer.parameters():
            x.grad = torch.randn_like(x)
        return torch.optim.AdamW(layer.parameters())

    torch.compiler.reset()
    layer = LlamaDecoderLayer(llama_config(1), 0)
    compiled = torch.compile(optimizer(copy.deepcopy(layer)).step, backend="elemwise")
    compare("AdamW over one Llama layer", {"eager": optimizer(layer).step, "backend": compiled})


@torch.no_grad()
def shapes() -> None:
    minilm = transformers.BertConfig(
        num_hidden_layers=6, hidden_size=384, intermediate_size=1536, num_labels=2
    )
    models = {
        "MiniLM": networks.Logits(transformers.BertForSequenceClassification(minilm)),
        "four Llama layers": networks.Logits(llama(4), use_cache=False, logits_to_keep=1),
    }
    for name, model in models.items():
        example = (torch.randint(1000, (1, 37)),)
        dynamic, report = te.optimize(export(model, example, dynamic_shapes=[{1: Dim.AUTO}]))
        for length in (16, 128):
            tokens = torch.randint(1000, (1, length))
            static, known = te.optimize(export(model, (tokens,)))
            counts = f"{known.replaced} and {report.replaced} nodes replaced"
            runners = {"static": partial(static, tokens), "dynamic": partial(dynamic, tokens)}
            compare(f"{name}, {length} tokens, {counts}", runners)


@torch.no_grad()
def time_generation(label: str, model: Any) -> None:
    torch.compiler.reset()
    prompt, compiled = torch.randint(1000, (1, 20)), copy.copy(model.eval())
    compiled.forward = torch.compile(model.forward, backend="elemwise", dynamic=True)
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    eager, ours = (partial(x.generate, prompt, **options) for x in (model, compiled))
    if not torch.equal(eager(), ours()):
        raise AssertionError("the backend generates other tokens")
    compare(f"32 tokens from {label}", {"eager": eager, "backend": ours}, rounds=5)


def generate_small() -> None:
    time_generation("four Llama layers", llama(4))


def generate() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    time_generation("SmolLM2", model)


@torch.no_grad()
def exports() -> None:
    """Times MiniLM in ONNX Runtime, against the stock export and the runtime's own int8."""
    model = networks.Logits(transformers.AutoModelForSequenceClassification.from_pretrained(MINILM))
    inputs = (torch.randint(1000, 20000, (1, 128)),)
    exported = export(model, inputs)
    quantized = export(networks.quantized(model, *inputs, is_dynamic=True), inputs)
    with tempfile.TemporaryDirectory() as folder:
        stock, stock_int8, ours, ours_int8 = (Path(folder, f"{i}.onnx") for i in range(4))
        torch.onnx.export(exported, (), stock, external_data=False, verbose=False)
        graph = onnx.load(stock)
        del graph.graph.value_info[:]  # the quantizer infers these again, and fails on them
        quantize_dynamic(graph, stock_int8, op_types_to_quantize=["MatMul"], per_channel=True)
        for program, path in ((exported, ours), (quantized, ours_int8)):
            te.onnx.export(
                te.optimize(program)[0], inputs, path, external_data=False, verbose=False
            )
        for label, paths in (("float32", (stock, ours)), ("dynamic int8", (stock_int8, ours_int8))):
            runners = [peers.onnx_session(x.read_bytes(), inputs) for x in paths]
            compare(
                f"MiniLM in ONNX Runtime, {label}", {"stock": runners[0], "ours": runners[1]}, 41
            )


CASES: dict[str, Callable[[], None]] = {
    case.__name__: case
    for case in (norms, memory, adamw, shapes, generate_small, generate, exports)
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        CASES[name]()
