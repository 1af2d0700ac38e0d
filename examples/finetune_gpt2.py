"""Fine-tune distilgpt2, or another causal model from Hugging Face, on a text file of your own.

Each paragraph is a sample, and the last tenth of them is held out. Interrupt it and run the same
command again, and it goes on from its last checkpoint.

python examples/finetune_gpt2.py book.txt --out runs/book
xaccel run -n 2 examples/finetune_gpt2.py book.txt --out runs/book
"""

from __future__ import annotations

import argparse
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import xaccel

IGNORED = -100


def tokenize(paragraphs: list[str], tokenizer: Any, length: int) -> list[Tensor]:
    """Pieces of up to `length` + 1 tokens. They overlap by one, so each token is a target once."""
    pieces, boundary = [], tokenizer.eos_token_id
    for ids in tokenizer(paragraphs, add_special_tokens=False, verbose=False)["input_ids"]:
        tokens = torch.tensor([boundary, *ids, boundary])
        pieces += [tokens[i : i + length + 1] for i in range(0, len(tokens) - 1, length)]
    return pieces


def pad(pieces: list[Tensor]) -> dict[str, Tensor]:
    tokens = nn.utils.rnn.pad_sequence(pieces, batch_first=True, padding_value=IGNORED)
    # Any token will do for padding the inputs, since it is masked.
    return {"inputs": tokens[:, :-1].clamp(min=0), "targets": tokens[:, 1:]}


def step(model: nn.Module, batch: dict[str, Tensor]) -> xaccel.Mean:
    real = batch["targets"] != IGNORED
    logits = model(input_ids=batch["inputs"], attention_mask=real, use_cache=False).logits
    total = functional.cross_entropy(
        logits.flatten(0, 1).float(), batch["targets"].flatten(), reduction="sum"
    )
    # The model's own loss is a mean over one batch. Accumulating those would give the tokens of a
    # batch of short paragraphs more weight. With Mean every token of an update weighs the same.
    return xaccel.Mean(total, real.sum())


def describe(result: xaccel.EpochResult) -> str:
    return f"held-out loss {result.loss:.4f}, perplexity {math.exp(result.loss):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("text", type=Path, help="UTF-8, with blank lines between paragraphs")
    parser.add_argument("--out", type=Path, required=True, help="a folder for this run alone")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16", "fp16"])
    parser.add_argument("--epochs", type=int, default=1, help="in all, resumed ones included")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a sample")
    parser.add_argument("--batch-size", type=int, default=4, help="over all processes")
    parser.add_argument("--accumulate", type=int, default=4, help="batches in each update")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--save-every", type=int, default=100, metavar="UPDATES")
    args = parser.parse_args()
    blocks = re.split(r"\n\s*\n", args.text.read_text(encoding="utf-8"))
    paragraphs = [block.strip() for block in blocks if block.strip()]
    if len(paragraphs) < 2:
        parser.error(f"{args.text} needs two or more paragraphs, with blank lines between them.")

    backend = xaccel.get_backend(framework="torch", precision=args.precision)
    backend.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # Left to itself, transformers may download kernels and swap them in, on some devices only.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
    if not 0 < args.length <= model.config.max_position_embeddings:
        parser.error(f"--length must be from 1 to {model.config.max_position_embeddings}.")

    cut = len(paragraphs) * 9 // 10
    seen, unseen = (
        tokenize(p, tokenizer, args.length) for p in (paragraphs[:cut], paragraphs[cut:])
    )
    train = backend.loader(seen, global_batch_size=args.batch_size, shuffle=True, collate=pad)
    valid = backend.loader(unseen, global_batch_size=args.batch_size, collate=pad)

    optimizer = backend.optimizers.create("adamw", model, lr=args.lr)
    runner = backend.runner(model, optimizer, step, accumulate=args.accumulate, clip_norm=1.0)
    backend.print(f"pretrained: {describe(runner.evaluate(valid))}", flush=True)

    checkpoints = xaccel.Checkpoints(args.out / "checkpoints", every=args.save_every, keep=2)
    for result in runner.fit(train, valid, epochs=args.epochs, checkpoints=checkpoints):
        assert result.valid
        backend.print(
            f"epoch {result.epoch}: train loss {result.loss:.4f}, {describe(result.valid)}"
        )

    if backend.is_main:
        model.save_pretrained(args.out / "model")
        tokenizer.save_pretrained(args.out / "model")
        print(f"saved to {args.out / 'model'} after {runner.updates} updates")


if __name__ == "__main__":
    main()
