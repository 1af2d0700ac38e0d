"""Models, their data, and the plain loop in one process that sharded runs must match."""

import copy

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

import xaccel

WORDS = 37
CONFIG = transformers.LlamaConfig(
    vocab_size=WORDS,
    hidden_size=16,
    intermediate_size=22,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=32,
    tie_word_embeddings=True,
    initializer_range=0.2,
)
_RANDOM = np.random.RandomState(0)
TOKENS = _RANDOM.randint(3, WORDS, (13, 7))
TARGETS = np.where(np.arange(7) < _RANDOM.randint(1, 8, (13, 1)), np.roll(TOKENS, -1, 1), -100)


def llama(seed=0):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(copy.deepcopy(CONFIG))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.gate = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.spare = nn.Linear(8, 8)  # No rank uses it, so it must not decay.

    def forward(self, h):
        return self.mix(self.norm(h) * self.gate(h).sigmoid())  # A view, as a Linear's result is.


class Toy(nn.Module):
    """It has a tie, a scalar, and weights with fewer rows than there are ranks."""

    def __init__(self, seed=0, depth=2):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.head.weight = self.embed.weight

    def forward(self, tokens, blocks=None):
        h = self.embed(tokens)
        for place in range(len(self.blocks)) if blocks is None else blocks:
            h = self.blocks[place](h).tanh_()
        return self.head(h) * self.scale


def per_token(logits, targets):
    total = functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"
    )
    return xaccel.Mean(total, (targets >= 0).sum())


def step(model, batch):
    outputs = model(batch[0])
    return per_token(getattr(outputs, "logits", outputs), batch[1])


def batches(size):
    return list(zip(*(torch.tensor(each).split(size) for each in (TOKENS, TARGETS))))


def updates_of(size, accumulate=1):
    found = batches(size)
    return [found[start : start + accumulate] for start in range(0, len(found), accumulate)]


SGD = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.01}


def plain(model, updates, step=step, clip=None, optimizer=None, after=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), **SGD)
    for update in updates:
        totals, counts = zip(*(step(model, batch) for batch in update))
        (sum(totals) / sum(counts)).backward()
        if clip:
            norm = nn.utils.get_total_norm(
                [p.grad for p in model.parameters() if p.grad is not None]
            )
            for parameter in (p for p in model.parameters() if p.grad is not None):
                parameter.grad *= clip / norm.clamp(min=clip)
        optimizer.step()
        optimizer.zero_grad()
        after()
    return model


def assert_same(backend, model, expected, tolerance=1e-6):
    found, wanted = (
        backend.to_numpy(dict(each.state_dict() if isinstance(each, nn.Module) else each))
        for each in (model, expected)
    )
    assert found.keys() == wanted.keys()
    for key in wanted:
        np.testing.assert_allclose(found[key], wanted[key], rtol=0, atol=tolerance, err_msg=key)


def qwen(family="Qwen2", seed=0, **sizes):
    """Its head is tied, its vocabulary even, and two query heads share each key."""
    kind = getattr(transformers, f"{family}ForCausalLM")
    usual = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = kind.config_class(
        **{**usual, **heads, **sizes},
        vocab_size=40,
        tie_word_embeddings=True,
        initializer_range=0.2,
    )
    torch.manual_seed(seed)
    return kind(config)


class Attention(nn.Module):
    """Only the plain kind is right on a part of the features."""

    def __init__(self, heads, kind):
        super().__init__()
        self.head_dim, self.kind, width = 4, kind, 4 * heads
        self.q, self.out = nn.Linear(8, width * (3 if kind == "fused" else 1)), nn.Linear(width, 8)
        if kind != "fused":
            self.k, self.v = nn.Linear(8, width), nn.Linear(8, width)
        if kind == "learned scale":
            self.scale = nn.Parameter(torch.ones(4))

    def forward(self, h):
        parts = (
            self.q(h).chunk(3, -1) if self.kind == "fused" else (self.q(h), self.k(h), self.v(h))
        )
        shape = (4, -1) if self.kind == "fixed heads" else (-1, self.head_dim)
        q, k, v = (each.unflatten(-1, shape).transpose(1, 2) for each in parts)
        q = q * self.scale if self.kind == "learned scale" else q
        rate = 0.3 if self.training and self.kind == "dropout" else 0.0
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, heads, kind, dropout):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(8), Attention(heads, kind)
        self.up, self.down, self.dropout = nn.Linear(8, 14), nn.Linear(14, 8), nn.Dropout(dropout)

    def forward(self, h):
        h = h + self.dropout(self.attention(self.norm(h)))
        return h + self.dropout(self.down(functional.gelu(self.up(h))))


class Transformer(nn.Module):
    def __init__(self, heads=4, kind="plain", dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, 38)
        self.blocks = nn.ModuleList(Layer(heads, kind, dropout) for _ in range(2))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, tokens):
        h = self.embed(tokens)
        for block in self.blocks:
            h = block(h)
        return self.head(h) * self.scale


PLAN = {
    **{
        f"blocks.*.{name}": "colwise"
        for name in ("attention.q", "attention.k", "attention.v", "up")
    },
    **{f"blocks.*.{name}": "rowwise" for name in ("attention.out", "down")},
    "head": "colwise",
}
