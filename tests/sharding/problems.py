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
