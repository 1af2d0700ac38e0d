"""The small model on a TensorFlow backend, against Keras's fit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from timing import Row, race, ratios, stopwatch


def rows(backend: Any, rounds: int) -> Iterator[Row]:
    import tensorflow as tf

    keras = tf.keras

    def mlp() -> Any:
        hidden = [keras.layers.Dense(128, activation="relu") for _ in range(2)]
        return keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])

    random = np.random.RandomState(0)
    x, y = random.randn(16384, 64).astype(np.float32), random.randint(10, size=16384)
    ours, theirs = mlp(), mlp()
    optimizer = backend.optimizers.create("adamw", ours, lr=1e-3)
    runner = backend.runner(ours, optimizer, loss="cross_entropy", progress=False)
    loader = backend.loader((x, y), batch_size=64, shuffle=True)
    adamw = getattr(keras.optimizers, "AdamW", keras.optimizers.Adam)  # Keras 2.6 has only Adam.
    theirs.compile(adamw(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    # Four epochs a call, since each call of fit spends some time setting up.
    rivals = {
        "xaccel": stopwatch(lambda: runner.fit(loader, epochs=runner.epoch + 4)),
        "fit": stopwatch(lambda: theirs.fit(x, y, batch_size=64, epochs=4, verbose=0)),
    }
    times = race(rivals, max(3, rounds // 3))
    work = f"Small model on {backend.name}"
    yield Row(work, "Keras `fit`", ratios(times["fit"], times["xaccel"]), at_least=1.25)
