"""Several processes on the device, and one run that moves between devices."""

import json
from pathlib import Path

import numpy as np
import torch

HERE = Path(__file__).parent


def test_two_ranks_match_one_with_each_implementation(backend, simulated, python):
    ways = ["auto", "apex"] + ["vendor"] * (backend.name == "torch-npu")
    launch = ["-m", "xaccel", "run", "-n", 2, "--simulate", simulated]
    result = python(*launch, HERE / "on_two_ranks.py", *ways)
    assert result.stdout.splitlines() == [f"{way} agrees" for way in ways]


def test_more_processes_than_devices_is_refused_before_joining(python):
    result = python(
        "-c",
        "import xaccel; xaccel.get_backend()",
        status=1,
        **dict.fromkeys(["RANK", "LOCAL_RANK"], "0"),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "3"),
        **dict.fromkeys(["CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"], "0,1"),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="29500",
    )
    assert "needs 3 devices on this machine, one for each process, but sees 2" in result.stderr


def test_adam_continues_from_cuda_to_npu_and_back(cuda, python, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    previous = []
    for leg, device in enumerate(["torch-cuda", "torch-npu", "torch-cuda"]):
        saved = tmp_path / str(leg)
        result = python(HERE / "three_adam_updates.py", saved, *previous, XACCEL_SIMULATE=device)
        assert result.stderr.count("random") == len(previous), result.stderr
        previous = [saved]
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.ones(2)) - 5).square().backward()
            optimizer.step()
        found = json.loads(result.stdout)
        assert (found["scale"], found["step"]) == (512, 3 * (leg + 1))
        for key, value in {"weight": model.weight, **optimizer.state[model.weight]}.items():
            np.testing.assert_allclose(found[key], value.detach(), rtol=1e-5)
