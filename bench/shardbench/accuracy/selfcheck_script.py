"""A small training script that `selfcheck` runs as it would a user's: `selfcheck_script.py CASE PRECISION`."""

import io
import sys
from typing import Any

import torch
from torch import Tensor, nn

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 4, 2048, 16, 8192, 1024
STEPS = 24  # the timed steps, after the extra warm-up that a script gets when it may capture a CUDA graph


def fp8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` on operands that are scaled into fp8."""
    scales = [each.abs().max().float().clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max for each in (a, b)]
    a8, b8 = ((each / scale).to(torch.float8_e4m3fn).contiguous() for each, scale in zip((a, b), scales, strict=True))
    return torch._scaled_mm(a8, b8.T, scale_a=scales[0], scale_b=scales[1], out_dtype=torch.bfloat16)


class Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return fp8_matmul(x, weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = context.saved_tensors
        return fp8_matmul(gradients[0], weight.T), fp8_matmul(gradients[0].T, x.T)


class Fp8Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = Fp8Matmul.apply(input.flatten(0, 1), self.weight)
        return output.view(*input.shape[:2], -1)


class Block(nn.Module):
    def __init__(self, linear: type[nn.Linear]) -> None:
        super().__init__()
        self.attention_inputs = nn.Sequential(nn.LayerNorm(WIDTH), linear(WIDTH, 3 * WIDTH, bias=False))
        up, down = linear(WIDTH, 4 * WIDTH, bias=False), linear(4 * WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention_inputs(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        output: Tensor = x + self.mlp(x)
        return output


def main(case: str, precision: str) -> None:
    blocks = (Block(Fp8Linear if case == "fp8" else nn.Linear) for _ in range(LAYERS))
    with torch.device("cuda"):
        model: Any = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY, bias=False))
    model.to(torch.float16 if precision == "fp16" else torch.bfloat16)
    if case in ("compiled", "cuda-graph"):
        model.compile(mode="reduce-overhead" if case == "cuda-graph" else "default")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-4, fused=True)  # fp16 cannot hold a smaller eps
    for step in range(STEPS):
        tokens = torch.randint(VOCABULARY, (1 if case == "cuda-graph" else 8, LENGTH), device="cuda")
        nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if case == "evaluate-and-save" and step == 1:  # early, since a measured script is stopped after its timed steps
            model.eval()
            with torch.no_grad():
                model(torch.randint(VOCABULARY, (96, LENGTH), device="cuda"))
            model.train()
            torch.save(model.state_dict(), io.BytesIO())


if __name__ == "__main__":
    main(*sys.argv[1:])
