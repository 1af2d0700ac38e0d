"""Checks of the collectives. Usage: XACCEL_SIMULATE=NAME python on_ranks.py RANKS STORE_FILE"""

import copy
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import xaccel_sim


def check_values_arrive(rank, size, device):
    total = torch.tensor([16_777_217 + rank], device=device)
    dist.all_reduce(total)
    assert total.item() == sum(16_777_217 + other for other in range(size))

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        mean = torch.tensor([2.0 * rank], dtype=dtype, device=device)
        work = dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True)
        (result,) = work.get_future().wait()
        assert (result.device, result.item()) == (device, size - 1)

    sent = torch.full((2,), rank, device=device)
    dist.broadcast(sent, src=1)
    assert sent.tolist() == [1, 1]

    gathered = torch.empty(size, device=device)
    dist.all_gather(list(gathered.split(1)), torch.tensor([float(rank)], device=device))
    assert gathered.tolist() == list(range(size))

    objects = [None] * size
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["x" * other for other in range(size)]

    letter = torch.tensor([rank], device=device)
    if rank == 0:
        dist.send(letter, dst=1)
    if rank == 1:
        dist.recv(letter, src=0)
        assert letter.item() == 0


def check_only_a_device_barrier_is_a_host_sync(rank, size, device):
    host = dist.new_group(backend="gloo")
    before = xaccel_sim.host_syncs()
    value = torch.tensor([0.5], dtype=torch.float64)
    dist.all_reduce(value, group=host)
    dist.barrier(host)
    dist.all_reduce(torch.ones(2, device=device))
    assert (value.item(), xaccel_sim.host_syncs()) == (size / 2, before)
    dist.barrier(device_ids=[rank])
    assert xaccel_sim.host_syncs() == before + 1


def check_refusals(rank, size, device):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match=r"Cannot use ReduceOp\.BAND"):
        dist.all_reduce(torch.ones(1, dtype=torch.int32, device=device), dist.ReduceOp.BAND)
    with pytest.raises(RuntimeError, match="and dense"):
        dist.all_reduce(torch.ones(2).to_sparse().to(device))
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.all_reduce(torch.ones(4, device=device)[::2])
    double = torch.ones(1, dtype=torch.float64).to(device)
    if device.type == "npu":
        with pytest.raises(RuntimeError, match="HCCL allreduce: Unsupported data type at::kDouble"):
            dist.all_reduce(double)
    else:
        dist.all_reduce(double)
        assert double.item() == size


class PartlyUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        return self.used(x).square().mean()


def check_data_parallel_matches_one_process(rank, size, device):
    torch.manual_seed(0)
    alone = PartlyUsed()
    data = torch.randn(3, 2, size, 4, 3)  # update, micro-batch, rank, sample, feature
    model = copy.deepcopy(alone).to(device)
    with torch.no_grad():
        model.used.weight += rank  # Rank 0's weights must win.
    shared = nn.parallel.DistributedDataParallel(
        model, device_ids=[rank], find_unused_parameters=True
    )
    optimizer = torch.optim.SGD([*alone.parameters(), *model.parameters()], lr=0.1)
    for first, second in data:
        optimizer.zero_grad()
        (alone(first) + alone(second)).backward()
        with shared.no_sync():
            shared(first[rank].to(device)).backward()
        shared(second[rank]).backward()  # It moves CPU inputs itself, on a side stream.
        optimizer.step()
    assert model.unused.weight.grad is None
    torch.testing.assert_close(model.used.weight.cpu(), alone.used.weight, rtol=0, atol=1e-6)


def main(rank, size, store):
    name = os.environ["XACCEL_SIMULATE"]
    xaccel_sim.install(name)
    device = torch.device(name.removeprefix("torch-"), rank)
    torch.get_device_module(device).set_device(device)
    dist.init_process_group(
        {"npu": "hccl", "cuda": "nccl", "acme": "acmeccl"}[device.type],
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
    )
    check_values_arrive(rank, size, device)
    check_only_a_device_barrier_is_a_host_sync(rank, size, device)
    check_refusals(rank, size, device)
    check_data_parallel_matches_one_process(rank, size, device)
    dist.destroy_process_group()
    print("every check passed", flush=True)


if __name__ == "__main__":
    ranks = int(sys.argv[1])
    torch.multiprocessing.start_processes(main, (ranks, sys.argv[2]), ranks, start_method="fork")
