"""A tree of state as bytes, for sending between ranks."""

from __future__ import annotations

import io
from typing import Any

from xaccel.errors import CheckpointError
from xaccel.storage import codec, strict_json, tensor_files
from xaccel.storage.tensors import HostTensor


def pack(tree: Any) -> bytes:
    """Return `tree` as one line of JSON, followed by its arrays as safetensors."""
    tensors: dict[str, HostTensor] = {}
    try:
        text = strict_json.dump(codec.encode(tree, tensors))
        return b"".join([text, b"\n", *tensor_files.serialize(tensors)])
    except ValueError as error:
        raise CheckpointError(f"Cannot pack the state: {error}. Use arrays for bulk.") from error


def unpack(data: bytes) -> Any:
    """Return the tree that `pack` was given."""
    stream = io.BytesIO(data)
    text = stream.readline()
    try:
        tensors = tensor_files.deserialize(stream.readinto, len(data) - len(text))
        return codec.decode(strict_json.parse(text), tensors)
    except ValueError as error:
        raise CheckpointError(f"Cannot unpack the state: {error}.") from error
