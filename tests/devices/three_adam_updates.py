"""Loads the checkpoint in argv[2], if there is one, makes 3 updates, and saves to argv[1]."""

import json
import sys

import torch

import xaccel

backend = xaccel.get_backend()
backend.seed(0)
model = torch.nn.Linear(2, 1)
optimizer = backend.optimizers.create("adam", model, lr=0.1)
scaler = backend.loss_scaler(65536.0 if sys.argv[2:] else 512.0)
runner = backend.runner(model, optimizer, loss="mse", scaler=scaler)
if sys.argv[2:]:
    runner.load(sys.argv[2])
loader = backend.loader((torch.ones(3, 2), torch.full((3, 1), 5.0)), batch_size=1)
runner.train_epoch(loader)
runner.save(sys.argv[1])
state = {key: value.tolist() for key, value in optimizer.state[model.weight].items()}
print(json.dumps({"weight": model.weight.tolist(), "scale": scaler.value, **state}))
