"""Speed up distilgpt2 with te.optimize, with no change to the model."""

from __future__ import annotations

import torch
from gpt2_demo import load, parse_arguments, report_times
from torch import Tensor, nn

import torch_elemwise as te


class NextToken(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]


def continuation(model: nn.Module, tokens: Tensor, count: int) -> list[int]:
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens).argmax(-1, keepdim=True)], 1)
    return tokens[0].tolist()


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments(__doc__)
    model, tokenizer = load()
    long_input = torch.randint(model.config.vocab_size, (1, 512))

    any_length = [{1: torch.export.Dim.AUTO}]
    exported = torch.export.export(NextToken(model), (long_input,), dynamic_shapes=any_length)
    ours, report = te.optimize(exported)
    print(report, end="\n\n")

    stock = exported.module()
    prompt = long_input[:, :8]
    if tokenizer:
        text = tokenizer.bos_token + arguments.prompt
        prompt = tokenizer(text, return_tensors="pt").input_ids[:, -512:]
    tokens = continuation(ours, prompt, 12)
    print("Generated:", repr(tokenizer.decode(tokens[1:])) if tokenizer else tokens)
    expected = stock(long_input)
    error = ((ours(long_input) - expected).norm() / expected.norm()).item()
    same_tokens = tokens == continuation(stock, prompt, 12)
    print(f"Relative error of the logits: {error:.1e}; same tokens: {same_tokens}")
    if not (error < 1e-4 and same_tokens):
        raise SystemExit("The two models disagree.")

    print(f"Median of {arguments.rounds} runs on {torch.get_num_threads()} threads:")
    for length in (128, 512):
        part = long_input[:, :length]
        report_times(
            f"prefill of {length} tokens", lambda m, x=part: m(x), [stock, ours], arguments.rounds
        )


if __name__ == "__main__":
    main()
