"""A small decoder for train.py, cut into pipeline stages."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

VOCABULARY = 256
HEAD_SIZE = 16


class Block(nn.Module):
    """Blocks widen with depth and add less to the residual stream, so no two compile to the same graph or kernels."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        attention_width, mlp_width = width + 2 * HEAD_SIZE * depth, 2 * width + 32 * depth
        self.scale = (depth + 2) ** -0.5
        self.attention_norm = nn.RMSNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, attention_width, bias=False) for _ in range(3))
        self.out = nn.Linear(attention_width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, mlp_width, bias=False) for _ in range(2))
        self.down = nn.Linear(mlp_width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.scale * self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.scale * self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Stage(nn.Module):
    """Some of the model's blocks. The first stage also has the embedding, and the last the head."""

    def __init__(self, index: int, stages: int, blocks: int, width: int) -> None:
        super().__init__()
        depths = range(index * blocks, (index + 1) * blocks)
        self.embedding = nn.Embedding(VOCABULARY, width) if index == 0 else nn.Identity()
        self.blocks = nn.Sequential(*(Block(width, depth) for depth in depths))
        is_last = index == stages - 1
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, VOCABULARY)) if is_last else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(x)))

    def shard(self, mesh: DeviceMesh) -> None:
        for block in self.blocks:
            plan = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
            parallelize_module(block, mesh, plan | {"out": RowwiseParallel(), "down": RowwiseParallel()})
