import struct

import pytest

SPEC = """\
channel_spec:
  numerical: &dense [price, age]
  categorical: [user, item]
  label: [clicked]
feature_spec:
  age: {dtype: float16}
  clicked: {dtype: bool}
  item: {dtype: int8, cardinality: 100}
  price: {dtype: float16}
  user: {dtype: int32, cardinality: 100000}
metadata: {}
source_spec:
  train:
  - {type: split_binary, features: *dense, files: [train/numerical.bin]}
  - {type: split_binary, features: [item], files: [train/item.bin]}
  - {type: split_binary, features: [user], files: [train/user.bin]}
  - {type: split_binary, features: [clicked], files: [train/label.bin]}
"""


@pytest.fixture
def spec_file(tmp_path):
    """Save the spec above, with each `(old, new)` edit made, and return its path."""

    def save(*edits, encoding="utf-8"):
        text = SPEC
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        path = tmp_path / "spec.yaml"
        path.write_bytes(text.encode(encoding))
        return path

    return save


@pytest.fixture
def columns():
    """Four rows for that spec, as (numerical, categorical, label)."""
    return (
        [[0.5, 20], [1.5, 21], [2.5, 22], [-3.5, 23]],
        [[99_999, 0], [70_000, 7], [2, 99], [3, 5]],
        [1, 0, 0, 1],
    )


@pytest.fixture
def packed():
    """The same rows as the bytes of each file."""
    return {
        "numerical.bin": struct.pack("<8e", 0.5, 20, 1.5, 21, 2.5, 22, -3.5, 23),
        "user.bin": struct.pack("<4i", 99_999, 70_000, 2, 3),
        "item.bin": bytes([0, 7, 99, 5]),
        "label.bin": bytes([1, 0, 0, 1]),
    }


@pytest.fixture
def train(tmp_path, packed):
    """The folder that holds those files."""
    folder = tmp_path / "train"
    folder.mkdir()
    for name, content in packed.items():
        (folder / name).write_bytes(content)
    return folder
