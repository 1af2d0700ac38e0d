"""Sends each of several connections a message while it receives theirs, in the calling thread.

gloo passes every collective through two further threads, which takes far longer than a small
message itself. Nothing here blocks, so two ranks that send to each other at once cannot deadlock.
"""

from __future__ import annotations

import os
import select
from collections.abc import Iterator, Sequence

import numpy as np

from xaccel.contract.types import Array


def swap(descriptors: Sequence[int], messages: Sequence[Array], seconds: float) -> list[Array]:
    """What each non-blocking socket sends in return for its message. Both are arrays of bytes."""
    transfers = {each: _Transfer(each, message) for each, message in zip(descriptors, messages)}
    waiting, poller = set(transfers), select.poll()
    ready = list(transfers)
    while True:
        for descriptor in ready:
            events = transfers[descriptor].advance()
            poller.register(descriptor, events)
            if not events:
                poller.unregister(descriptor)
                waiting.remove(descriptor)
        if not waiting:
            return [each.received for each in transfers.values()]
        ready = [descriptor for descriptor, _ in poller.poll(min(1000 * seconds, 2**31 - 1))]
        if not ready:
            raise TimeoutError(f"Nothing came for {seconds:g} seconds.")


class _Transfer:
    """One message each way. Each begins with its length."""

    received: Array

    def __init__(self, descriptor: int, message: Array) -> None:
        self._descriptor = descriptor
        self._sending, self._receiving = self._send(message), self._receive()

    def advance(self) -> int:
        """Go on for as long as the socket allows. Return the events to wait for, if any."""
        return next(self._sending, 0) | next(self._receiving, 0)

    def _send(self, message: Array) -> Iterator[int]:
        header, sent = len(message).to_bytes(8, "little"), 0
        while sent < len(header) + len(message):
            try:
                rest = header[sent:], message.data[max(sent - len(header), 0) :]
                sent += os.writev(self._descriptor, rest)
            except BlockingIOError:
                yield select.POLLOUT

    def _receive(self) -> Iterator[int]:
        header = bytearray(8)
        yield from self._fill(memoryview(header))
        self.received = np.empty(int.from_bytes(header, "little"), np.uint8)
        yield from self._fill(self.received.data)

    def _fill(self, rest: memoryview) -> Iterator[int]:
        while rest:
            try:
                count = os.readv(self._descriptor, [rest])
            except BlockingIOError:
                yield select.POLLIN
                continue
            if not count:
                raise EOFError("The other end has closed the connection.")
            rest = rest[count:]
