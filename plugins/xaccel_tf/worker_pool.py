"""A loader's workers: forked processes, like those that Keras starts for its own datasets.

`tf.data` would run a Python dataset on threads. Those share NumPy's global generator with each
other and with the script, so random augmentation could be neither repeated nor resumed.
"""

from __future__ import annotations

import collections
import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from xaccel import ConfigError, DataError
from xaccel_tf.internals import watch_ops

_function: Callable[[Any], Any]


def map_in_workers(
    function: Callable[[Any], Any], jobs: Iterator[Any], workers: int, prefetch: int
) -> Iterator[Any]:
    """`map(function, jobs)`, with up to `prefetch` results ready in each worker."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function,))
    try:
        futures = (pool.submit(_work, job) for job in jobs)
        ahead = collections.deque(itertools.islice(futures, workers * max(prefetch, 1)))
        while ahead:
            result = ahead.popleft().result()
            ahead.extend(itertools.islice(futures, 1))
            yield result
    except BrokenProcessPool as error:
        raise DataError(
            "A loader's worker died, perhaps for lack of memory. Try workers=0 to see the cause."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def iterate_in_worker(start: Callable[[], Iterator[Any]], prefetch: int) -> Iterator[Any]:
    """The items of `start()`, which is called in the worker."""
    items = functools.cache(start)
    pieces = map_in_workers(
        lambda _: list(itertools.islice(items(), 1)), itertools.count(), 1, prefetch
    )
    return itertools.chain.from_iterable(itertools.takewhile(bool, pieces))


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    watch_ops(_refuse)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _work(job: Any) -> Any:
    return _function(job)


def _refuse(op_type: str, *_: Any, **__: Any) -> None:
    # A fork has none of TensorFlow's threads, so a larger op would wait for them for ever.
    raise ConfigError(
        f"The dataset ran the TensorFlow op {op_type} in a loader's worker, where only NumPy and "
        "Python work. Use workers=0; a tf.data.Dataset has parallel workers of its own."
    )


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
