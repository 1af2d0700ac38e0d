"""The stand-ins for the two apexes, unguarded, differ from torch.optim as the real ones do."""

import pytest
import torch
from torch import nn


def test_ascends_apex_needs_amp_which_replaces_zero_grad(npu, monkeypatch):
    from apex import amp, optimizers

    monkeypatch.setattr(nn.Module, "zero_grad", nn.Module.zero_grad)
    model = nn.Linear(1, 1).to(npu.device)
    optimizer = optimizers.NpuFusedSGD(model.parameters(), lr=1)
    amp.initialize(model, optimizer, enabled=False)
    with pytest.raises(RuntimeError, match="should be used with AMP"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="can only be used when"):
        amp.initialize([], optimizers.NpuFusedSGD(model.parameters(), lr=1), opt_level="O0")
    amp.initialize(model, optimizer, patch_torch_functions=False, loss_scale=1.0)
    with amp.scale_loss(model.weight.sum(), optimizer) as loss:
        loss.backward()
    with pytest.raises(AttributeError, match="all_fp"):
        optimizer.step()
    model.zero_grad()
    assert model.weight.grad.item() == 0


def test_ascends_apex_passes_over_a_tensor_that_requires_no_gradient(npu, monkeypatch):
    from apex import amp, optimizers

    monkeypatch.setattr(nn.Module, "zero_grad", nn.Module.zero_grad)
    weight = torch.zeros(1, device="npu")
    optimizer = optimizers.NpuFusedSGD([weight], lr=1)
    amp.initialize([], optimizer, patch_torch_functions=False, loss_scale=1.0)
    optimizer.zero_grad()
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert weight.item() == 0


def test_nvidias_adam_decouples_decay_and_counts_by_group(cuda):
    import apex

    weight = nn.Parameter(torch.ones(1, device="cuda"))
    optimizer = apex.optimizers.FusedAdam([weight], lr=0.1, weight_decay=0.5)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert weight.item() == pytest.approx(1 - 0.1 - 0.1 * 0.5)
    assert optimizer.param_groups[0]["step"] == 1
    assert "step" not in optimizer.state[weight]
    assert not hasattr(apex, "amp")
    with pytest.raises(TypeError):
        optimizer.zero_grad(set_to_none=True)
    with pytest.raises(RuntimeError, match="AMSGrad"):
        apex.optimizers.FusedAdam([weight], amsgrad=True)


def test_nvidias_sgd_restarts_all_momentum_for_a_late_gradient_and_skips_bfloat16(cuda):
    import apex

    dtypes = (torch.float32, torch.float32, torch.bfloat16)
    weights = [nn.Parameter(torch.zeros(1, device="cuda", dtype=dtype)) for dtype in dtypes]
    optimizer = apex.optimizers.FusedSGD(weights, lr=1, momentum=0.5)
    for stepping in (weights[:1], weights):
        for weight in stepping:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert [weight.item() for weight in weights] == [-2, -1, 0]
