"""Classify scikit-learn's handwritten digits: the script to copy for a model of your own.

python examples/digits.py
xaccel run -n 2 examples/digits.py
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import xaccel

backend = xaccel.get_backend(framework="torch", precision="auto")
backend.seed(0)

pixels, labels = load_digits(return_X_y=True)
x, x_valid, y, y_valid = train_test_split(
    pixels / 16, labels, test_size=0.2, stratify=labels, random_state=0
)
train = backend.loader((x, y), global_batch_size=64, shuffle=True)
valid = backend.loader((x_valid, y_valid), batch_size=256)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = backend.optimizers.create("adamw", model, lr=0.01)
runner = backend.runner(model, optimizer, loss="cross_entropy", metrics=["accuracy"])

runner.fit(train, epochs=10)
result = runner.evaluate(valid)
backend.print(f"loss {result.loss:.4f}, accuracy {result.metrics['accuracy']:.4f}")
