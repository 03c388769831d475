"""Run distilgpt2 with its GELU, score scaling and causal mask on torch.ops.elemwise."""

from __future__ import annotations

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import torch_elemwise  # noqa: F401  (registers the ops)

MODEL = "distilbert/distilgpt2"
ops = torch.ops.elemwise


class Gelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu_tanh(x)


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **_: Any
) -> tuple[Tensor, Tensor]:
    """Causal attention for unpadded input. The mask is a diagonal, so no mask tensor is needed."""
    scores = ops.mul(query @ key.mT, query.shape[-1] ** -0.5)
    past_length = key.shape[-2] - query.shape[-2]
    weights = ops.tril(scores, past_length, fill=-math.inf).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


def on_our_ops(stock: nn.Module) -> nn.Module:
    transformers.AttentionInterface.register("elemwise", attention)
    # The two models share their weights, so that neither gains from where those lie in memory.
    model = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    model.set_attn_implementation("elemwise")
    for block in model.transformer.h:
        block.mlp.act = Gelu()
    return model


def load() -> tuple[nn.Module, Any]:
    """The stock model, and its tokenizer if it is the pretrained one."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    try:
        model = transformers.GPT2LMHeadModel.from_pretrained(MODEL, attn_implementation="eager")
        return model.eval(), transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        print(f"Could not download {MODEL}: {str(error).splitlines()[0]}")
        print("Running the same architecture on random weights instead.")
        config = transformers.GPT2Config(n_layer=6, attn_implementation="eager")
        return transformers.GPT2LMHeadModel(config).eval(), None


def generate(model: nn.Module, prompt: Tensor, count: int) -> list[int]:
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=count,
        max_new_tokens=count,
        no_repeat_ngram_size=2,
    )
    return tokens[0].tolist()


def report_times(
    title: str, work: Callable[[nn.Module], object], models: list[nn.Module], rounds: int
) -> None:
    times: list[list[float]] = [[] for _ in models]
    for _ in range(rounds):
        for model, series in zip(models, times, strict=True):
            start = time.perf_counter()
            work(model)
            series.append(time.perf_counter() - start)
    stock, ours = (statistics.median(series) * 1e3 for series in times)
    print(f"{title:22} stock {stock:7.1f} ms   elemwise {ours:7.1f} ms   {stock / ours:.2f}x")


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("prompt", nargs="?", default="The quickest way to learn a language is")
    parser.add_argument("--rounds", type=int, default=7, help="timed runs of each model")
    arguments = parser.parse_args()
    if not arguments.prompt or arguments.rounds < 1:
        parser.error("the prompt must not be empty, and --rounds must be at least 1")
    return arguments


@torch.inference_mode()
def main() -> None:
    arguments = parse_arguments(__doc__)
    stock, tokenizer = load()
    ours = on_our_ops(stock)
    long_input = torch.randint(stock.config.vocab_size, (1, 512))
    prompt = (
        tokenizer(arguments.prompt, return_tensors="pt").input_ids
        if tokenizer
        else long_input[:, :8]
    )
    prompt = prompt[:, -512:]

    tokens = generate(ours, prompt, 20)
    print("Generated:", repr(tokenizer.decode(tokens)) if tokenizer else tokens)
    expected = stock(long_input).logits
    error = ((ours(long_input).logits - expected).norm() / expected.norm()).item()
    same_tokens = tokens == generate(stock, prompt, 20)
    print(f"Relative error of the logits: {error:.1e}; same tokens: {same_tokens}")
    if not (error < 1e-5 and same_tokens):
        raise SystemExit("The two models disagree.")

    print(f"Median of {arguments.rounds} runs on {torch.get_num_threads()} threads:")
    for title, work in {
        "prefill of 128 tokens": lambda model: generate(model, long_input[:, :128], 1),
        "prefill of 512 tokens": lambda model: generate(model, long_input, 1),
        "20 new tokens": lambda model: generate(model, prompt, 20),
    }.items():
        report_times(title, work, [stock, ours], arguments.rounds)


if __name__ == "__main__":
    main()
