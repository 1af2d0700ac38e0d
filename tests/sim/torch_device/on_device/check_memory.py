import gc

import pytest
import torch
from torch.utils.data import DataLoader

MIB = 2**20


def test_statistics_follow_the_tensors(device, module):
    gc.collect()
    module.reset_peak_memory_stats()
    before, (free, total) = module.memory_allocated(), module.mem_get_info()
    elsewhere = module.memory_allocated(1)
    kept = torch.ones(MIB, device=device)
    (kept + kept).view(2, -1)
    assert module.memory_allocated() == before + 4 * MIB
    assert module.max_memory_allocated() == before + 8 * MIB
    assert module.mem_get_info() == (free - 4 * MIB, total)
    assert module.memory_allocated(1) == elsewhere
    del kept
    module.reset_peak_memory_stats()
    assert module.max_memory_allocated() == before


def test_memory_runs_out_in_the_vendors_words(device, module):
    message = f"^{device.upper()} out of memory. Tried to allocate"
    with pytest.raises(torch.OutOfMemoryError, match=message):
        torch.zeros(2**36, device=device)
    column = torch.ones(1, device=device).expand(2**25, 1)
    with pytest.raises(torch.OutOfMemoryError, match=message):
        column + column.t()
    kept = torch.ones(MIB, device=device)
    limit = module.memory_allocated() + MIB
    module.set_per_process_memory_fraction(limit / module.mem_get_info()[1])
    with pytest.raises(torch.OutOfMemoryError, match=message):
        kept + kept
    module.set_per_process_memory_fraction(1.0)
    assert (kept + kept).sum().item() == 2 * MIB


def test_only_pinned_memory_is_pinned(device):
    pageable = torch.arange(4)
    pinned = pageable.pin_memory()
    assert (pageable.is_pinned(), pinned.is_pinned(), pinned[2:].is_pinned()) == (False, True, True)
    assert not pinned.clone().is_pinned()
    assert pinned.tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        pageable.to(device).pin_memory()


def test_forked_workers_feed_pinned_batches_but_cannot_use_the_device(device):
    options = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "fork"}
    (batch,) = DataLoader(torch.arange(2), pin_memory=True, **options)
    assert batch.is_pinned()
    with pytest.raises(RuntimeError, match=f"Cannot re-initialize {device.upper()} in forked"):
        list(DataLoader(torch.arange(2, device=device), **options))
