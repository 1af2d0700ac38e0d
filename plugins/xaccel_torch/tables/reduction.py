"""Combines the ranks' sparse gradients. Only the rows that were looked up travel.

Each rank gets all of a whole table's rows, and its own of a split table's.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import xaccel
from xaccel.plugin import Array
from xaccel_torch import shards
from xaccel_torch.device import TorchDevice
from xaccel_torch.tables import exchange, rows
from xaccel_torch.tables.exchange import Block
from xaccel_torch.tables.messages import Channel


@functools.cache
def channel_of(device: TorchDevice) -> Channel:
    return Channel(device)


@torch.no_grad()
def average(
    channel: Channel, tables: Sequence[Tensor], weight: Any = None, count: Any = None
) -> list[Tensor]:
    """On every rank: make each gradient the mean of the ranks', all in one exchange.

    A rank's gradient times `weight` is its total for `count` things. Without a count, the ranks
    weigh alike. It returns, untouched, the tables whose gradient is dense on some rank.
    """
    whole = [table for table in tables if not shards.is_table(table)]
    found = [*rows.bundles(whole), *_blocks(tables)]
    collected = list(map(functools.partial(_with_unsent, channel), found, rows.collect(found)))
    routes = [_route(channel, bundle, each.keys) for bundle, each in zip(found, collected)]
    sent = np.stack([counts for _, counts in routes], 1)
    used = [n in each.reached for b, each in zip(found, collected) for n in range(len(b.tables))]
    gradients = [table.grad for bundle in found for table in bundle.tables]
    dense = [gradient is not None and not rows.has_rows(gradient) for gradient in gradients]
    on_device, *flags = channel.ranks.any(isinstance(count, Tensor), *used, *dense)
    used, dense = flags[: len(used)], flags[len(used) :]
    left = list(itertools.compress((table for b in found for table in b.tables), dense))
    if any(map(shards.is_table, left)):
        raise xaccel.ConfigError(exchange.USED_WHOLE)
    if not any(used):
        return left
    weight, count = (1, 1) if count is None else (weight, count)
    ids = [each.keys[order] for each, (order, _) in zip(collected, routes)]
    theirs, received, on_host = channel.swap_ids(ids, sent, 0 if on_device else count)
    total = channel.add_up(count) if on_device else on_host
    factor = weight / (total + (total == 0))
    shares = [
        each.values.index_select(0, rows.to_device(order, bundle.device)).mul_(factor)
        for bundle, each, (order, _) in zip(found, collected, routes)
    ]
    arrived, outcomes = channel.swap_rows(shares, sent, received), zip(used, dense)
    for bundle, keys, values, counts in zip(found, theirs, arrived, received.T.tolist()):
        keys, sums = _added_up(keys, values, counts)
        means = bundle.gradients(bundle.by_table(keys), sums.to(bundle.dtype))
        for table, mean, (is_used, is_dense) in zip(bundle.tables, means, outcomes):
            if not is_dense:
                table.grad = mean if is_used else None
    return left


@contextlib.contextmanager
def last_pass(tables: Sequence[Tensor]) -> Iterator[None]:
    """The scope of an update's last backward pass, and of the `average` that follows it."""
    blocks = _blocks(tables)
    for block in blocks:
        block.unsent = []
    try:
        yield
    finally:
        for block in blocks:
            block.unsent = None


def send_to_owners(parameters: Iterable[Tensor]) -> None:
    """Before a step of a user's own loop, on every rank. Doing it twice changes nothing."""
    tables = list(filter(shards.is_table, parameters)) if shards.in_use() else []
    if tables:
        exchange.serve()
        average(exchange.block_of(tables[0]).exchange.channel, tables)


def _blocks(tables: Sequence[Tensor]) -> list[Block]:
    return list(dict.fromkeys(map(exchange.block_of, filter(shards.is_table, tables))))


def _with_unsent(channel: Channel, bundle: rows.Bundle, found: rows.Rows) -> rows.Rows:
    """This rank's whole gradient. On a split table it has been divided by the number of ranks."""
    if not isinstance(bundle, Block):
        return found
    found.values.mul_(channel.size)
    parts = [each for each in [found, *(bundle.unsent or ())] if each.reached]
    return parts[0] if len(parts) == 1 else rows.joined(bundle, parts)


def _route(channel: Channel, bundle: rows.Bundle, keys: Array) -> tuple[Array, Array]:
    """The places of the keys that each rank gets, rank after rank, and how many those are."""
    if isinstance(bundle, Block):
        order, counts = bundle.route(keys)
        return order, counts.sum(1)
    return np.tile(np.arange(len(keys)), channel.size), np.full(channel.size, len(keys))


def _added_up(keys: Array, values: Tensor, counts: list[int]) -> tuple[Array, Tensor]:
    """Rank by rank, so that no row is added to twice at once, and all devices round alike."""
    keys, places = rows.distinct(keys, in_runs=True)
    sums = values.new_zeros((len(keys), *values.shape[1:]))
    targets = rows.to_device(places, sums.device).split_with_sizes(counts)
    for own, part in zip(targets, values.split_with_sizes(counts)):
        sums.index_add_(0, own, part)
    return keys, sums
