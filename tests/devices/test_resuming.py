"""What resumes exactly on the CPU must not be upset by copies to a device."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import xaccel


class Augmented:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.randn(2) + index / 16, torch.ones(1)


class Drawing:
    """A stream whose state is a tensor on the host."""

    def __init__(self):
        self.generator = torch.Generator()

    def __iter__(self):
        while True:
            yield torch.randn(2, 2, generator=self.generator), torch.ones(2, 1)

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


@pytest.mark.parametrize(
    "data", [lambda: DataLoader(Augmented(), 2), Drawing], ids=["map", "stream"]
)
def test_a_loader_of_the_users_resumes_identically(backend, tmp_path, data):
    def fit(folder, updates):
        backend.seed(0)
        model = nn.Linear(2, 1)
        runner = backend.runner(model, backend.optimizers.create("sgd", model, lr=0.1), loss="mse")
        runner.fit(data(), updates=updates, checkpoints=xaccel.Checkpoints(tmp_path / folder))
        return model.weight.tolist()

    fit("broken", 3)
    assert fit("broken", 7) == fit("unbroken", 7)


def test_workers_refuse_data_that_is_on_the_device(backend):
    with pytest.raises(xaccel.ConfigError, match="workers=0"):
        list(backend.loader(torch.ones(2, device=backend.device), workers=1))
