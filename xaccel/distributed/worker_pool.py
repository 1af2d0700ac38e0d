"""The default loader workers: forked processes.

Threads would share NumPy's global generator with each other and with the script, so random
augmentation could be neither repeated nor resumed.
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

from xaccel.contract.types import Tree
from xaccel.errors import DataError

_function: Callable[[Tree], Tree]


def map_in_workers(
    function: Callable[[Tree], Tree],
    jobs: Iterator[Tree],
    workers: int,
    prefetch: int,
    prepare: Callable[[], None],
) -> Iterator[Tree]:
    """`map(function, jobs)`, with up to `prefetch` results ready in each worker.

    Each worker calls `prepare` first.
    """
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start, (function, prepare)
    )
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


def iterate_in_worker(
    start: Callable[[], Iterator[Tree]], prefetch: int, prepare: Callable[[], None]
) -> Iterator[Tree]:
    """The items of `start()`, which is called in the worker."""
    items = functools.cache(start)
    pieces = map_in_workers(
        lambda _: list(itertools.islice(items(), 1)), itertools.count(), 1, prefetch, prepare
    )
    return itertools.chain.from_iterable(itertools.takewhile(bool, pieces))


def _start(function: Callable[[Tree], Tree], prepare: Callable[[], None]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    prepare()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _work(job: Tree) -> Tree:
    return _function(job)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
