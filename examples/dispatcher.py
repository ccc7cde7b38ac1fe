"""Inference through two groups of experts, with all that makes a cache hard to reload in a new process.

The number of tokens is dynamic. A custom op sends each token to its group, and since the groups' sizes depend on the
data, it splits the model into several graphs.

torchrun --standalone --nproc-per-node 1 dispatcher.py
"""

import hashlib

import torch
from torch import nn

WIDTH = 32
REQUESTS = (24, 57, 40, 133)  # tokens in each


@torch.library.custom_op("example::dispatch", mutates_args=())
def dispatch(tokens: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens of each group, and the order that puts them back."""
    in_second = scores > 0
    return tokens[~in_second], tokens[in_second], in_second.argsort(stable=True).argsort()


@dispatch.register_fake
def _(tokens: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    first, second = (tokens.new_empty(torch.library.get_ctx().new_dynamic_size(), WIDTH) for _ in range(2))
    return first, second, torch.empty_like(scores, dtype=torch.int64)


class TwoGroups(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.router = nn.Linear(WIDTH, 1, bias=False)
        self.first, self.second = (
            nn.Sequential(nn.Linear(WIDTH, hidden), nn.SiLU(), nn.Linear(hidden, WIDTH)) for hidden in (48, 96)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        normed = self.norm(tokens)
        first, second, order = dispatch(normed, self.router(normed).squeeze(1))
        return tokens + torch.cat([self.first(first), self.second(second)])[order]


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = TwoGroups().to(device)
    compiled = torch.compile(model, dynamic=True)
    for count in REQUESTS:
        tokens = torch.randn(count, WIDTH).to(device)
        output = compiled(tokens)
        torch.testing.assert_close(output, model(tokens), rtol=1e-4, atol=1e-4)
        print(f"{count} tokens: output {hashlib.sha256(repr(output.tolist()).encode()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
