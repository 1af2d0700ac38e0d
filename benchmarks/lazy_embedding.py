"""Time and peak memory of updates to a large embedding table on TensorFlow, dense against lazy.

python benchmarks/lazy_embedding.py [--backend tf-cpu] [--rows 10000000] [--optimizer adam]
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import xaccel


def measure(arguments, lazy):
    """Milliseconds for each update, and the process's peak resident memory in GB."""
    backend = xaccel.get_backend(arguments.backend, framework="tensorflow")
    import tensorflow as tf

    class Table(tf.Module):
        def __init__(self):
            self.rows = tf.Variable(tf.zeros([arguments.rows, arguments.width]))

        def __call__(self, ids):
            return tf.reduce_sum(tf.gather(self.rows, ids), -1)

    model = Table()
    optimizer = backend.optimizers.create(arguments.optimizer, model, lr=0.01, lazy=lazy)
    runner = backend.runner(model, optimizer, loss="mse", progress=False)
    random, size = np.random.RandomState(0), arguments.batch_size * (arguments.updates + 3)
    data = random.randint(arguments.rows, size=size), random.normal(size=size)
    loader = backend.loader(data, batch_size=arguments.batch_size)
    runner.train_epoch(loader, max_updates=2)
    times = []
    for _ in range(arguments.updates):
        started = time.perf_counter()
        runner.train_epoch(loader, max_updates=1)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3, resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="tf-cpu")
    parser.add_argument("--optimizer", default="adam")
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--updates", type=int, default=10)
    arguments = parser.parse_args()
    for lazy in (False, True):
        # Peak memory never falls, so each mode gets a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            milliseconds, peak = pool.submit(measure, arguments, lazy).result()
        print(f"lazy={lazy}: {milliseconds:.1f} ms for each update, {peak:.2f} GiB at the peak")


if __name__ == "__main__":
    main()
