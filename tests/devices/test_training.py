"""Training on the device: the CPU's numbers, without waiting for the device."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import xaccel
import xaccel_sim


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(80, 8)


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 4)), torch.randn(80, 2, 6, 6)


def transformer():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    layers = nn.Embedding(11, 8), block, nn.Flatten(), nn.Linear(40, 4)
    return nn.Sequential(*layers), torch.randint(11, (80, 5))


def train_against_the_cpu(backend, build, **options):
    (model, x), y = build(), torch.randint(4, (80,))
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.5)
    for inputs, targets in zip(x.split(4), y.split(4)):
        optimizer.zero_grad()
        functional.cross_entropy(reference(inputs), targets).backward()
        optimizer.step()
    optimizer = backend.optimizers.create("sgd", model, lr=0.05, momentum=0.5)
    runner = backend.runner(model, optimizer, loss="cross_entropy", **options)
    assert runner.train_epoch(backend.loader((x, y), batch_size=4)).updates == 20
    assert {parameter.device for parameter in model.parameters()} == {backend.device}
    torch.testing.assert_close(
        model.state_dict(), reference.state_dict(), rtol=0, atol=1e-5, check_device=False
    )


@pytest.mark.parametrize("build", [mlp, convolutional, transformer])
def test_twenty_updates_match_the_cpu(backend, build):
    train_against_the_cpu(backend, build)


def test_compiling_uses_the_devices_compiler_and_keeps_the_numbers(backend, monkeypatch):
    from torch._dynamo.utils import counters

    asked, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **kw: asked.append(kw) or real(f, **kw))
    before = counters["stats"]["unique_graphs"]
    train_against_the_cpu(backend, mlp, compile=True)
    assert asked[0]["backend"] == {"torch-cuda": "inductor", "torch-npu": "npu"}[backend.name]
    assert counters["stats"]["unique_graphs"] > before


def per_token(model, batch):
    losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
    counted = batch[1] > 0
    return {"loss": xaccel.Mean((losses * counted).sum(), counted.sum()), "worst": losses.max()}


def scored(model, batch):
    logits = model(batch[0])
    loss = xaccel.Mean(functional.cross_entropy(logits, batch[1], reduction="sum"), len(logits))
    # So many scores are counted into the histogram in every other update.
    return {"loss": loss, "auc": (logits[0, :1].expand(2**17), (batch[1][:1] > 1).expand(2**17))}


SET_UPS = {
    "plain": {"loss": "cross_entropy"},
    "metrics": {"loss": "cross_entropy", "metrics": ["accuracy"], "accumulate": 2, "clip_norm": 1},
    "auc": {"step": scored, "metrics": ["auc"]},
    "tokens": {"step": per_token, "accumulate": 2, "clip_norm": 1},
}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("way", ["auto", "apex"])
def test_host_syncs_for_each_update(backend, precision, set_up, way):
    if precision not in backend.capabilities.precisions:
        pytest.skip(f"this chip has no {precision}")
    counts = []

    class Count(xaccel.Callback):
        def on_update(self, runner):
            counts.append(xaccel_sim.host_syncs())

    model, x = mlp()
    runner = backend.runner(
        model,
        backend.optimizers.create("adamw", model, lr=0.01, implementation=way),
        precision=precision,
        scaler=backend.loss_scaler(8.0) if precision == "fp16" else None,
        callbacks=[Count()],
        **SET_UPS[set_up],
    )
    runner.train_epoch(backend.loader((x, torch.randint(4, (80,))), batch_size=6, shuffle=True))
    expected = 0 if precision != "fp16" else 2 if backend.capabilities.saturates else 1
    assert len(counts) >= 7
    assert set(np.diff(counts)) == {expected}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_record_costs_one_host_sync_and_other_updates_none(backend, set_up):
    counts, records = [], []

    class Count(xaccel.Callback):
        def on_update(self, runner):
            counts.append(xaccel_sim.host_syncs())

    model, x = mlp()
    logs = [xaccel.callbacks.Log(records.append, every=3), xaccel.callbacks.Log(id, every=6)]
    optimizer = backend.optimizers.create("adamw", model, lr=0.01)
    runner = backend.runner(model, optimizer, callbacks=[*logs, Count()], **SET_UPS[set_up])
    runner.train_epoch(backend.loader((x, torch.randint(4, (80,))), batch_size=6))
    assert list(np.diff(counts[:7])) == [0, 1, 0, 0, 1, 0]
    assert records[0]["grad_norm"] > 0


def test_predict_waits_for_the_device_once_for_many_small_batches(backend):
    memory = torch.zeros(2, device=backend.device)

    def step(model, batch):
        return {"doubled": memory.copy_(batch[0] * 2), "odd": (batch[0] % 2 == 1, None)}

    rows = np.arange(200, dtype=np.float32)
    runner, before = backend.runner(nn.Identity()), xaccel_sim.host_syncs()
    found = runner.predict(backend.loader((rows,), batch_size=2), step)
    assert xaccel_sim.host_syncs() - before == 4  # After every 64 tensors, and at the end.
    assert np.array_equal(found["doubled"], rows * 2)
    assert (found["odd"][0].tolist(), found["odd"][1]) == ([False, True] * 100, None)


def test_predict_keeps_only_a_few_mebibytes_of_many_small_outputs_on_the_device(backend):
    runner, before = backend.runner(nn.Identity()), xaccel_sim.host_syncs()
    data = backend.loader((np.ones((4, 2**16), np.float32),), batch_size=1)
    found = runner.predict(data, lambda model, batch: [batch[0] + n for n in range(8)])
    assert xaccel_sim.host_syncs() - before == 2  # Each batch gives 2 MiB.
    assert [each.mean() for each in found] == list(range(1, 9))


def test_predict_keeps_no_large_output_on_the_device(backend):
    runner, before = backend.runner(nn.Identity()), xaccel_sim.host_syncs()
    found = runner.predict(backend.loader((np.ones((3, 2**17), np.float32),), batch_size=1))
    assert (xaccel_sim.host_syncs() - before, found.sum()) == (3, 3 * 2**17)


def test_tensors_of_any_type_are_fetched_together_exactly(backend):
    half = torch.bfloat16 if "bf16" in backend.capabilities.precisions else torch.float16
    values = [
        torch.tensor(2**40 + 1),
        torch.tensor([True, False, True]),
        torch.tensor([1.5], dtype=half),
        torch.arange(6.0).reshape(2, 3).T,
        torch.zeros(0),
    ]
    placed = [value.to(backend.device) for value in values]
    found = backend.fetch_all(placed)
    assert [array.tolist() for array in found] == [value.tolist() for value in values]


def consume(backend):
    rows = torch.arange(40.0).reshape(20, 2)
    return sum(batch[0].sum() for batch in backend.loader((rows,), batch_size=2)).item()


def test_prefetch_copies_on_a_side_stream_without_a_race(backend):
    assert consume(backend) == 40 * 39 / 2


@pytest.mark.parametrize("missing", ["wait_event", "record_stream"])
def test_the_simulator_would_catch_an_unsafe_prefetch(backend, monkeypatch, missing):
    owner = backend.module.Stream if missing == "wait_event" else torch.Tensor
    monkeypatch.setattr(owner, missing, lambda *arguments: None)
    with pytest.raises(RuntimeError, match="Stream race"):
        consume(backend)
    backend.module.synchronize()


def runner_that_allocates(backend, sizes, **options):
    def step(model, batch):
        torch.empty(sizes[0], dtype=torch.uint8, device=backend.device)
        return model(batch[0]).mean()

    model = nn.Linear(1, 1)
    return backend.runner(model, backend.optimizers.create("sgd", model, lr=1), step, **options)


def test_each_epoch_reports_its_own_peak_memory(backend):
    sizes = [2**25]
    runner = runner_that_allocates(backend, sizes)
    loader = backend.loader((torch.ones(4, 1),), batch_size=2)
    for sizes[0] in (2**25, 2**23):
        assert sizes[0] <= runner.train_epoch(loader).peak_memory < sizes[0] + 2**22


def test_running_out_of_memory_suggests_smaller_passes(backend):
    runner = runner_that_allocates(backend, [2**40], accumulate=3)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"(?s)out of memory.*micro_batch_size.*accumulate=6"
    ):
        runner.train_epoch(backend.loader((torch.ones(4, 1),), batch_size=2))


def test_no_float64_reaches_the_npu(npu):
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    dtypes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            dtypes.update(tensor.dtype for tensor in tensors if not tensor.is_cpu)
            return result

    model = nn.Linear(3, 1)
    optimizer = npu.optimizers.create("adam", model, lr=0.1)
    runner = npu.runner(model, optimizer, loss="mse", metrics=["mae"], accumulate=2, clip_norm=1)
    loader = npu.loader((np.ones((10, 3)), torch.ones(10, dtype=torch.float64)), batch_size=3)
    with Watch():
        runner.fit(loader, loader, epochs=1)
        npu.all_reduce(npu.to_device(np.ones(2)))
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes
    with pytest.raises(xaccel.ConfigError, match="float64"):
        npu.runner(nn.Linear(3, 1).double(), loss="mse")
