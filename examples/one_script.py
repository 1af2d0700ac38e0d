"""One script for every backend: a Keras model, NumPy data, and no framework or device by name.

    xaccel run examples/one_script.py --model conv

Add `--backend NAME`, `--simulate NAME` or `-n PROCESSES` after `run`. The losses stay the same, up
to rounding (and with several processes, up to batch statistics).
"""

import argparse

import numpy as np

import xaccel

backend = xaccel.get_backend()

import keras  # noqa: E402  Keras 3 picks its framework on import, so get_backend comes first.

CLASSES = 4
WORDS = 50


def dense(random):
    inputs = random.normal(size=(640, 12))
    labels = (inputs @ random.normal(size=(12, CLASSES))).argmax(1)
    layers = [
        keras.Input((12,)),
        keras.layers.Dense(32, activation="tanh", kernel_regularizer=keras.regularizers.L2(1e-3)),
        keras.layers.Dense(CLASSES),
    ]
    return layers, inputs, labels


def conv(random):
    labels = random.randint(CLASSES, size=640)
    images = random.normal(size=(640, 8, 8, 3)) + random.normal(size=(CLASSES, 1, 1, 3))[labels]
    layers = [
        keras.Input((8, 8, 3)),
        keras.layers.Conv2D(8, 3, kernel_regularizer=keras.regularizers.L2(1e-3)),
        keras.layers.BatchNormalization(momentum=0.8),
        keras.layers.Activation("tanh"),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(CLASSES),
    ]
    return layers, images, labels


def embedding(random):
    labels = random.randint(CLASSES, size=640)
    words = random.randint(20, size=(640, 6)) + 10 * labels[:, None]
    layers = [
        keras.Input((6,), dtype="int32"),
        keras.layers.Embedding(WORDS, 8),
        keras.layers.Flatten(),
        keras.layers.Dense(CLASSES, kernel_regularizer=keras.regularizers.L2(1e-3)),
    ]
    return layers, words, labels


MODELS = {"dense": dense, "conv": conv, "embedding": embedding}


def build(name):
    """A model and its data. Frameworks draw different initial weights, so NumPy draws them."""
    random = np.random.RandomState(0)
    layers, inputs, labels = MODELS[name](random)
    model = keras.Sequential(layers)
    weights = model.get_weights()
    model.set_weights([random.normal(0, 0.3, w.shape) if w.ndim > 1 else w for w in weights])
    return model, (inputs, labels)


def train(name, updates=20):
    """The loss of each update, and then the evaluation."""
    backend.seed(0)
    model, data = build(name)
    optimizer = backend.optimizers.create("sgd", model, lr=0.1, momentum=0.9, weight_decay=1e-4)
    runner = backend.runner(model, optimizer, loss="cross_entropy", metrics=["accuracy"])
    loader = backend.loader(data, global_batch_size=32, shuffle=True)
    history = runner.fit(loader, updates=updates, evaluate_every=1)
    final = runner.evaluate(backend.loader(data, global_batch_size=160))
    return [result.loss for result in history], final


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--updates", type=int, default=20)
    arguments = parser.parse_args()
    losses, final = train(arguments.model, arguments.updates)
    for update, loss in enumerate(losses, 1):
        backend.print(f"update {update} loss {loss:.7f}")
    backend.print(f"accuracy {final.metrics['accuracy']:.4f}")


if __name__ == "__main__":
    main()
