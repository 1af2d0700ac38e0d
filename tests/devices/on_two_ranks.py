"""Runs on two ranks of a simulated device, and fails if a result is wrong."""

import copy
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import xaccel
import xaccel_sim

backend = xaccel.get_backend()
if backend.name == "torch-npu":
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    statuses = {status.name: status for status in xaccel.list_backends()}
    assert torch.cuda.is_available()
    assert not statuses["torch-cuda"].available
    assert "transfer_to_npu" in statuses["torch-cuda"].reason
    assert xaccel.get_backend() is backend
assert backend.device.index == backend.module.current_device() == backend.rank
assert torch.distributed.get_backend() == {"cuda": "nccl", "npu": "hccl"}[backend.device.type]

for implementation in sys.argv[1:]:
    backend.seed(0)
    x, y = torch.randint(6, (12,)), torch.randn(12, 2)
    start = nn.Sequential(nn.Embedding(6, 3), nn.Linear(3, 2))
    reference, in_runner, in_loop = (copy.deepcopy(start) for _ in range(3))
    settings = {"lr": 0.1, "momentum": 0.9}

    optimizer = torch.optim.SGD(reference.parameters(), **settings)
    for inputs, targets in zip(x.split(4), y.split(4)):
        optimizer.zero_grad()
        nn.functional.mse_loss(reference(inputs), targets).backward()
        optimizer.step()

    settings["implementation"] = implementation
    loader = backend.loader((x, y), global_batch_size=4)
    in_runner[0].sparse = True
    optimizer = backend.optimizers.create("sgd", in_runner, **settings)
    backend.runner(in_runner, optimizer, loss="mse").train_epoch(loader)

    optimizer = backend.optimizers.create("sgd", in_loop, **settings)
    wrapped = nn.parallel.DistributedDataParallel(in_loop, gradient_as_bucket_view=True)
    for inputs, targets in loader:
        in_loop.zero_grad(set_to_none=False)
        nn.functional.mse_loss(wrapped(inputs), targets).backward()
        optimizer.step()

    for model in (in_runner, in_loop):
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)

    # Only rank 1 overflows. On a saturating device, only its flag says so.
    weight = nn.Parameter(torch.ones(1))
    optimizer = backend.optimizers.create("sgd", [weight], **settings)
    scaler = backend.loss_scaler(1024.0)
    scaler.scale((weight.half() * (100 if backend.rank else 1)).float().sum()).backward()
    assert (scaler.step(optimizer), scaler.value, weight.item()) == (False, 512, 1)
    backend.print(implementation, "agrees")

# Synchronised batch norm is batch norm over both ranks' rows, of which they have 3 and 2.
backend.seed(0)
x, y = torch.randn(11, 3, 2), torch.randn(11, 3, 2)
reference = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Tanh())
model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference))
optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
for inputs, targets in zip(x[:10].split(5), y.split(5)):
    optimizer.zero_grad()
    nn.functional.mse_loss(reference(inputs), targets).backward()
    optimizer.step()
runner = backend.runner(model, backend.optimizers.create("sgd", model, lr=0.1), loss="mse")
with pytest.raises(xaccel.ConfigError, match="drop_last=True"):  # The last batch has one row.
    runner.train_epoch(backend.loader((x, y), global_batch_size=5))
torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)

# Only rank 1 has a batch that the second layer cannot take, and both are told of that layer.
model = nn.Sequential(nn.Identity(), nn.Linear(1, 1))
optimizer, scaler = (
    backend.optimizers.create("sgd", model, lr=0.1),
    backend.loss_scaler(1, max_skips=1),
)
runner = backend.runner(model, optimizer, loss="mse", precision="fp16", scaler=scaler)
with pytest.raises(xaccel.DivergedError, match="the module '1', in the forward"):
    runner.train_epoch([(torch.full((1, 1), 1e6 * backend.rank), torch.ones(1, 1))])


class CountSyncs(xaccel.Callback):
    def on_update(self, runner):
        syncs.append(xaccel_sim.host_syncs())


# The counts that docs/ascend.md gives. An unused parameter adds none.
for unused in (0, 1):
    model, syncs = nn.Linear(1, 1), []
    model.spare = nn.Linear(1, 1) if unused else None
    optimizer = backend.optimizers.create("sgd", model, lr=0.1)
    options = {"precision": "fp16", "scaler": backend.loss_scaler(8.0), "callbacks": [CountSyncs()]}
    loader = backend.loader((torch.ones(10, 1), torch.ones(10, 1)), batch_size=1)
    backend.runner(model, optimizer, loss="mse", **options).train_epoch(loader)
    assert set(np.diff(syncs[1:])) == {1 + backend.capabilities.saturates}, syncs


def peak_above_rest(rows):
    """Rank 1's memory during an update in which the ranks share so many rows, in weights."""
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
    runner = backend.runner(model, backend.optimizers.create("sgd", model, lr=0.1), loss="mse")
    loader = backend.loader((torch.ones(rows, 256), torch.ones(rows, 256)), global_batch_size=2)
    runner.train_epoch(loader)
    rest = backend.module.memory_allocated()
    backend.take_peak_memory()
    with mock.patch.object(backend, "take_peak_memory", return_value=None):
        runner.train_epoch(loader)
    return (backend.take_peak_memory() - rest) / (8 * 256 * 256 * 4)


# A rank without rows holds its gradients, and no other copy of the weights.
assert peak_above_rest(1) <= peak_above_rest(2) < 1.1
for script in ("gathering.py", "collectives.py"):
    runpy.run_path(str(Path(__file__).parents[1] / "torch" / "scripts" / script))["main"]()
