"""The safetensors format, as a stream.

xaccel does not use the `safetensors` library. Before 0.8, its NumPy writer copies every tensor and
holds the GIL, which stalls training during a background save. Its NumPy interface has no bfloat16
or float8 of its own. Streaming also lets one pass both move the bytes and take their checksum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from xaccel.storage import strict_json
from xaccel.storage.strict_json import SIZES, expect
from xaccel.storage.tensors import DTYPES, HostTensor, chunks

METADATA = "__metadata__"
ReadInto = Callable[[memoryview], int]

_NAMES = {dtype.code: name for name, dtype in DTYPES.items() if dtype.code}
_ENTRY = {"dtype": str, "shape": SIZES, "data_offsets": SIZES}


class Entry(NamedTuple):
    start: int
    end: int
    key: str
    dtype: str
    shape: list[int]


def serialize(tensors: Mapping[str, HostTensor]) -> Iterator[memoryview]:
    """Yield the bytes of a safetensors file, in small pieces."""
    # With the widest elements first, every tensor is aligned for readers that map the file.
    stored = sorted(tensors, key=lambda key: -tensors[key].itemsize)
    offsets, end = {}, 0
    for key in stored:
        start, end = end, end + tensors[key].nbytes
        offsets[key] = [start, end]

    metadata = {"format": "pt"}  # transformers refuses a file without it
    header: dict[str, object] = {METADATA: metadata}
    for key, tensor in tensors.items():
        code, shape = DTYPES[tensor.dtype].code, list(tensor.shape)
        if code is None:
            metadata[f"dtype:{key}"] = tensor.dtype
            code, shape = "U8", [*shape, tensor.itemsize]
        header[key] = {"dtype": code, "shape": shape, "data_offsets": offsets[key]}
    text = strict_json.dump(header)
    text += b" " * (-len(text) % 8)

    yield memoryview(len(text).to_bytes(8, "little") + text)
    for key in stored:
        for chunk in tensors[key].pieces():
            yield chunk.astype(chunk.dtype.newbyteorder("<"), copy=False).view(np.uint8).data


def deserialize(read_into: ReadInto, size: int) -> dict[str, HostTensor]:
    """Read a safetensors file of `size` bytes into new arrays. Damage is a ValueError."""
    entries = read_header(read_into, size)
    tensors = {
        entry.key: HostTensor(entry.dtype, read_array(read_into, entry.dtype, entry.shape))
        for entry in sorted(entries)
    }
    return {entry.key: tensors[entry.key] for entry in entries}


def read_header(read_into: ReadInto, size: int) -> list[Entry]:
    """Read up to the first tensor, from which the entries' offsets count."""
    length = int.from_bytes(_fill(read_into, memoryview(bytearray(8))), "little")
    strict_json.check_size(length)
    text = bytes(_fill(read_into, memoryview(bytearray(length))))
    entries = _entries(strict_json.parse(text))
    _check_layout(entries, size - 8 - length)
    return entries


def read_array(read_into: ReadInto, dtype: str, shape: list[int]) -> Any:
    held_as = np.dtype(DTYPES[dtype].held_as)
    data = np.empty(math.prod(shape) * held_as.itemsize, np.uint8)
    for chunk in chunks(data):
        _fill(read_into, chunk.data)
    return data.view(held_as.newbyteorder("<")).astype(held_as, copy=False).reshape(shape)


def _fill(read_into: ReadInto, buffer: memoryview) -> memoryview:
    if read_into(buffer) != len(buffer):
        raise ValueError("it ends early")
    return buffer


def _entries(parsed: object) -> list[Entry]:
    header = expect(parsed, dict, "its header")
    metadata = expect(header.pop(METADATA, {}), dict, METADATA)
    entries = []
    for key, fields in expect(header, {str: _ENTRY}, "its header").items():
        dtype, shape, offsets = _NAMES.get(fields["dtype"]), fields["shape"], fields["data_offsets"]
        if f"dtype:{key}" in metadata:
            dtype, shape = expect(metadata[f"dtype:{key}"], str, f"dtype:{key}"), shape[:-1]
        if dtype is None or dtype not in DTYPES or len(offsets) != 2:
            raise ValueError(f"tensor {key!r} has an unknown dtype or wrong offsets")
        entries.append(Entry(offsets[0], offsets[1], key, dtype, shape))
    return entries


def _check_layout(entries: list[Entry], size: int) -> None:
    """Check that the tensors fill the file exactly, so that no header can ask for more memory."""
    position = 0
    for start, end, key, dtype, shape in sorted(entries):
        needed = math.prod(shape) * np.dtype(DTYPES[dtype].held_as).itemsize
        if start != position or end - start != needed:
            raise ValueError(f"the offsets of tensor {key!r} do not fit its shape and place")
        position = end
    if position != size:
        raise ValueError(f"its header lists {position} bytes of tensors, but {size} follow")
