"""A GPT with tied embeddings, from a size for one CPU core to GPT-2's four."""

from typing import NamedTuple

from torch import Tensor, nn

from dplab.config.workload import Workload
from dplab.workloads import synthetic


class Size(NamedTuple):
    layers: int
    width: int
    vocabulary: int = 50257
    context: int = 1024
    gpu_batch: int = 2


SIZES = {
    "gpt-tiny": Size(5, 256, vocabulary=1024, context=64, gpu_batch=256),
    "gpt2": Size(12, 768, gpu_batch=4),
    "gpt2-medium": Size(24, 1024),
    "gpt2-large": Size(36, 1280),
    "gpt2-xl": Size(48, 1600, gpu_batch=1),
}
_HEAD_WIDTH = 64
_CPU_TOKENS = 384


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, -1, _HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.mlp_out(nn.functional.gelu(self.mlp_in(self.mlp_norm(hidden))))
        return output


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocabulary, size.width)
        self.position = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False, device="meta")
        self.head.weight = self.embed.weight
        for table in (self.embed, self.position):
            table.weight.detach().mul_(0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens) + self.position.weight[: tokens.shape[1]]
        logits: Tensor = self.head(self.norm(self.blocks(hidden)))
        return logits


def create(name: str, gpu: bool) -> Workload:
    if name == "gpt":
        name = "gpt2" if gpu else "gpt-tiny"
    size = SIZES[name]
    length = size.context if gpu else min(size.context, _CPU_TOKENS)
    batch = size.gpu_batch if gpu else _CPU_TOKENS // length

    def data(rank: int, index: int) -> tuple[Tensor, Tensor]:
        tokens = synthetic.skewed_labels(rank, index, (batch, length + 1), size.vocabulary)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    return Workload(lambda: GPT(size), data, synthetic.cross_entropy, synthetic.adamw, name=name)
